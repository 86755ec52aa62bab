#include "transport/tcp_endpoint.h"

#include "base/log.h"
#include "net/parts.h"
#include "net/writer_thread.h"
#include "transport/byte_stream.h"

namespace tutti::cluster {
namespace {

class TcpEndpoint final : public Endpoint {
 public:
  TcpEndpoint(net::ConnectionManager& connectionManager, net::Connected connected, Doorbell* writersBell)
      : stream_(connectionManager, std::move(connected)), writersBell_(writersBell) {}

  // A process may exit as soon as its call returns, and the kernel soon drops what a closed socket has not sent. So a
  // call must not finish while its data waits in this host's send buffer. To that end its last byte, though written, is
  // held back from the count until the kernel has sent everything.
  bool push(MessageQueue& messages) override {
    bool& heldBack = wait_.forSending;
    const bool moved = moveMessages(messages, false, [&](std::span<iovec> parts) -> std::size_t {
      if (heldBack && parts.size() == 1 && parts[0].iov_len == 1 && !stream_.hasSentAll()) return 0;
      if (std::exchange(heldBack, false)) return 1;
      const std::size_t whole = net::bytesIn(parts);
      const std::size_t written = write(parts, whole);
      heldBack = written == whole && messages.pending().back().endsCall && !stream_.hasSentAll();
      return written - (heldBack ? 1 : 0);
    });
    wait_.isWriting = writer_ && writer_->isBusy();
    wait_.forRoom = !messages.empty() && !heldBack && !wait_.isWriting;
    return moved;
  }

  bool pull(MessageQueue& messages) override {
    const bool moved = moveMessages(messages, true, [&](std::span<iovec> parts) { return stream_.read(parts); });
    wait_.forData = !messages.empty();
    return moved;
  }

  void notifyWhenReady() override { stream_.notifyWhenReady(wait_); }
  const net::Socket* endedSocket() override { return stream_.endedSocket(wait_); }
  void abandon() noexcept override {
    if (writer_) writer_->stop();
  }

 private:
  std::size_t write(std::span<iovec> parts, std::size_t bytes) {
    if (writersBell_ != nullptr && bytes >= 2 * net::WriterThread::kLeastBytes) {
      stream_.widen();
      if (stream_.writesStripes()) startWriter();
    }
    return writer_ ? writer_->write(parts) : stream_.write(parts);
  }

  void startWriter() try {
    writer_.emplace(stream_, *std::exchange(writersBell_, nullptr));
  } catch (const std::exception& error) {  // The thread only adds speed.
    log::info(log::Topic::Init, text("one thread both sends and receives: {}", error.what()));
  }

  net::StripedStream stream_;
  net::StripedStream::Wait wait_;
  Doorbell* writersBell_;  // Null unless a writer may yet be started.
  std::optional<net::WriterThread> writer_;
};

}  // namespace

std::unique_ptr<Endpoint> endpointOverTcp(net::ConnectionManager& connectionManager, net::Connected connected,
                                          Doorbell* writersBell) {
  return std::make_unique<TcpEndpoint>(connectionManager, std::move(connected), writersBell);
}

}  // namespace tutti::cluster
