#include "net/frame_socket.h"

namespace tutti::net {

SharedFrame::SharedFrame(const Frame& frame) {
  std::string bytes;
  frame.appendTo(bytes);
  bytes_ = std::make_shared<const std::string>(std::move(bytes));
}

void FrameSocket::send(const SharedFrame& sharedFrame) {
  if (!unsent_.empty()) ahead_.push_back(std::make_shared<const std::string>(unsent_));
  unsent_.clear();
  ahead_.push_back(sharedFrame.bytes_);
  flush();
}

std::size_t FrameSocket::backlog() const {
  std::size_t bytes = unsent_.size();
  for (const auto& piece : ahead_) bytes += piece->size();
  return bytes - sentOfFirstAhead_;
}

void FrameSocket::flush() {
  while (!ahead_.empty()) {
    const std::string_view rest = std::string_view(*ahead_.front()).substr(sentOfFirstAhead_);
    const std::size_t sent = socket_.write(rest.data(), rest.size());
    sentOfFirstAhead_ += sent;
    if (sent < rest.size() && !socket_.ended()) return;
    ahead_.erase(ahead_.begin());
    sentOfFirstAhead_ = 0;
  }
  if (!unsent_.empty()) unsent_.erase(0, socket_.write(unsent_.data(), unsent_.size()));
  if (socket_.ended()) unsent_.clear();
}

std::optional<Frame> FrameSocket::receiveFrame(bool exactly) {
  std::array<char, 16 * kKiB> bytes;
  while (parser_.missing() != 0) {
    const std::size_t count =
        socket_.read(bytes.data(), std::min(bytes.size(), exactly ? parser_.missing() : SIZE_MAX));
    if (count == 0) {
      drained_ = socket_.ended();
      return std::nullopt;
    }
    parser_.feed({bytes.data(), count});
  }
  return parser_.next();
}

}  // namespace tutti::net
