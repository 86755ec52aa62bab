#include "net/writer_thread.h"

#include "net/parts.h"

namespace tutti::net {

WriterThread::WriterThread(StripedStream& stream, Doorbell& bell)
    : stream_(stream),
      ownersBell_(bell),
      thread_(startThread("tutti-writer", [this](const std::stop_token& stop) { run(stop); })) {}

WriterThread::~WriterThread() { stop(); }

void WriterThread::stop() noexcept {
  thread_.request_stop();
  bell_.notify();
  if (thread_.joinable()) thread_.join();
}

std::size_t WriterThread::write(std::span<iovec> parts) {
  if (isBusy()) return collect();
  const std::size_t bytes = bytesIn(parts);
  if (bytes >= kLeastBytes && !hadNoRoom_) {
    start(parts, bytes);
    return 0;
  }
  // The owner finds out for itself when there is room again, so that both threads can sleep until then.
  const std::size_t written = writeAtMost(parts, hadNoRoom_ ? StripedStream::kStripeBytes : bytes);
  hadNoRoom_ = written == 0;
  return written;
}

void WriterThread::start(std::span<const iovec> parts, std::size_t bytes) {
  parts_.assign(parts.begin(), parts.end());
  shortParts_.resize(std::max(shortParts_.size(), parts.size()));
  for (std::size_t index = 0; index < parts.size(); ++index) {
    iovec& part = parts_[index];
    if (part.iov_len <= sizeof(ShortPart))
      part.iov_base = std::memcpy(shortParts_[index].data(), part.iov_base, part.iov_len);
  }
  offered_ = bytes;
  written_ = collected_ = 0;
  runs_ = true;
  bell_.notify();
}

// An owner whose parts have all been taken may use the stream itself. So the last byte counts only once the thread has
// finished.
std::size_t WriterThread::collect() {
  const bool runs = runs_;
  const std::size_t written = std::min<std::size_t>(written_, offered_ - (runs ? 1 : 0));
  if (!runs) hadNoRoom_ = written < std::exchange(offered_, 0);
  if (!runs && error_) std::rethrow_exception(std::exchange(error_, nullptr));
  return written - std::exchange(collected_, written);
}

void WriterThread::run(const std::stop_token& stop) {
  for (Waiter waiter(bell_, true); !stop.stop_requested();) {
    if (!runs_) {
      waiter.pause();
      continue;
    }
    try {
      writeParts(stop);
    } catch (...) {
      error_ = std::current_exception();
    }
    runs_ = false;
    ownersBell_.notify();
    waiter.reset();
  }
}

// Until there is no room. It goes a piece at a time, so that the owner can reuse the memory of what has been written.
void WriterThread::writeParts(const std::stop_token& stop) {
  for (std::span<iovec> left = parts_; !left.empty() && !stop.stop_requested();) {
    piece_.assign(left.begin(), left.end());
    const std::size_t written = writeAtMost(piece_, kLeastBytes);
    if (written == 0) return;
    left = skip(left, written);
    written_ += written;
    ownersBell_.notify();
  }
}

std::size_t WriterThread::writeAtMost(std::span<iovec> parts, std::size_t bytes) {
  return transferAtMost(parts, bytes, [&](std::span<iovec> some) { return stream_.write(some); });
}

}  // namespace tutti::net
