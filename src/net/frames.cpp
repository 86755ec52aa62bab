#include "net/frames.h"

namespace tutti::net {
namespace {

struct FrameHeader {
  std::uint32_t kind;
  std::uint32_t bytes;
};

FrameHeader headerOf(std::string_view buffer) {
  FrameHeader header{};
  std::memcpy(&header, buffer.data(), sizeof header);
  if (header.bytes > kMostFrameBytes) {
    fail(Status::RemoteError, "a peer sent a frame of {} bytes, and the limit is {}", header.bytes, kMostFrameBytes);
  }
  return header;
}

}  // namespace

std::string_view Frame::takeBytes(std::size_t count) {
  if (count > body_.size() - taken_) fail(Status::RemoteError, "a peer sent a frame that is too short for its kind");
  return std::string_view(body_).substr(std::exchange(taken_, taken_ + count), count);
}

Error Frame::takeError() {
  const auto status = take<Status>();
  // The error is the sender's, and so must not be blamed on the rank that reads it.
  return Error::namingRank(status > Status::Success && status < Status::InProgress ? status : Status::RemoteError,
                           takeText());
}

void Frame::appendTo(std::string& buffer) const {
  const FrameHeader header{kind_, static_cast<std::uint32_t>(body_.size())};
  buffer.reserve(buffer.size() + sizeof header + body_.size());  // So that no failure leaves half a frame.
  buffer.append(reinterpret_cast<const char*>(&header), sizeof header).append(body_);
}

std::size_t FrameParser::missing() const {
  const std::string_view rest = std::string_view(buffer_).substr(parsed_);
  const std::size_t whole = sizeof(FrameHeader) + (rest.size() < sizeof(FrameHeader) ? 0 : headerOf(rest).bytes);
  return whole - std::min(whole, rest.size());
}

void FrameParser::feed(std::string_view bytes) { buffer_.erase(0, std::exchange(parsed_, 0)).append(bytes); }

std::optional<Frame> FrameParser::next() {
  if (missing() != 0) return std::nullopt;
  const FrameHeader header = headerOf(std::string_view(buffer_).substr(parsed_));
  Frame frame(header.kind);
  frame.body_ = buffer_.substr(parsed_ + sizeof header, header.bytes);
  parsed_ += sizeof header + header.bytes;
  return frame;
}

}  // namespace tutti::net
