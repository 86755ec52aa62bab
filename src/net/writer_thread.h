// A thread that writes to a StripedStream while the stream's owner reads from it.
//
// A fast link takes more copying, and encrypting, than one core can do in both directions. Once a stream is striped,
// its two directions share no socket, so each can have a thread.
#pragma once

#include <exception>
#include <thread>

#include "net/striped_stream.h"

namespace tutti::net {

// Only the stream's owner calls it. Nothing here waits for the network.
class WriterThread {
 public:
  // Less is not worth waking the thread for.
  static constexpr std::size_t kLeastBytes = 512 * kKiB;

  // `bell` is notified whenever write() has something new to give.
  WriterThread(StripedStream& stream, Doorbell& bell);
  ~WriterThread();

  // As StripedStream::write(). The thread goes on with parts that were offered earlier, so they must stay where they
  // are until they have been taken. Only parts of a few bytes, such as headers, may move.
  std::size_t write(std::span<iovec> parts);
  // Meanwhile the stream's outgoing direction is the thread's. It is false once write() has taken all that was offered.
  bool isBusy() const { return offered_ != 0; }
  // Returns once the thread has let go of the parts.
  void stop() noexcept;

 private:
  using ShortPart = std::array<std::byte, 64>;

  void start(std::span<const iovec> parts, std::size_t bytes);
  std::size_t collect();
  void run(const std::stop_token& stop);
  void writeParts(const std::stop_token& stop);
  std::size_t writeAtMost(std::span<iovec> parts, std::size_t bytes);

  StripedStream& stream_;
  Doorbell& ownersBell_;
  std::size_t offered_ = 0;
  std::size_t collected_ = 0;
  bool hadNoRoom_ = false;

  // These are the thread's while `runs_` is set.
  std::vector<iovec> parts_;
  std::vector<iovec> piece_;  // A write may change the parts that it is given.
  std::vector<ShortPart> shortParts_;
  std::exception_ptr error_;

  std::atomic<bool> runs_ = false;
  std::atomic<std::size_t> written_ = 0;
  Doorbell bell_{};
  std::jthread thread_;
};

}  // namespace tutti::net
