// Fills the outputs of failed calls with 0xFF before their streams move on.
//
// A waiting rank may have no kernel of its own on the stream, since one would cost a switch between processes. So each
// group that waits ends at a gate. The gates stand open until the communicator fails. Then a thread fills the outputs
// of the group at the gate, from another stream, and lets it through.
#pragma once

#include "gpu/station.h"

namespace tutti::gpu {

class Spoiler {
 public:
  explicit Spoiler(Station& station) : station_(station) {}
  Spoiler(const Spoiler&) = delete;
  Spoiler& operator=(const Spoiler&) = delete;
  ~Spoiler() { giveUp(); }

  // Starts the thread, or gives up on it if the driver has held it up for too long.
  void keepGoing();
  // Waits a little for the streams to get through.
  void finish(bool destroying) noexcept;

 private:
  void run(const std::stop_token& stop);
  void awaitWire();
  void awaitPeersKernels() const;
  void chooseStream();
  void fillByEngine(std::span<std::byte> output);
  void fill(const Flag& position, std::uint32_t state);
  void waitUntil(const std::function<bool()>& condition) const;
  void giveUp() noexcept;

  Station& station_;
  std::atomic<Clock::time_point> deadline_ = Clock::time_point::max();
  std::atomic<bool> gaveUp_ = false;
  std::vector<OwnedStream> streams_;
  Stream stream_ = nullptr;
  bool byEngine_ = false;
  std::mutex mutex_;
  std::string reason_ = "it took too long";
  std::jthread thread_;
};

}  // namespace tutti::gpu
