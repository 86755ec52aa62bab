// Control messages on a byte stream: a kind, a size, and a body of plain values. Nothing here touches a socket.
#pragma once

#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"

namespace tutti::net {

inline constexpr std::size_t kMostFrameBytes = 8 * kMiB;

// Values are taken in the order in which they were put. Taking more than it holds fails.
class Frame {
 public:
  template <class Kind>
  explicit Frame(Kind kind) : kind_(static_cast<std::uint32_t>(kind)) {}

  template <class Kind>
  Kind kind() const {
    return static_cast<Kind>(kind_);
  }

  template <class T>
  Frame& put(const T& value) {
    return putAll(std::span(&value, 1));
  }
  template <class Range>
  Frame& putAll(const Range& values) {
    static_assert(std::is_trivially_copyable_v<std::remove_reference_t<decltype(*std::data(values))>>);
    body_.append(reinterpret_cast<const char*>(std::data(values)), std::span(values).size_bytes());
    return *this;
  }
  Frame& putError(const Error& error) { return put(error.status()).putAll(std::string_view(error.what())); }

  template <class T>
  T take() {
    T value{};
    std::memcpy(static_cast<void*>(&value), takeBytes(sizeof value).data(), sizeof value);
    return value;
  }
  template <class T>
  std::vector<T> takeRest() {
    std::vector<T> values(divideUp(body_.size() - taken_, sizeof(T)));
    for (T& value : values) value = take<T>();
    return values;
  }
  std::string takeText() { return std::string(takeBytes(body_.size() - taken_)); }
  Error takeError();

  void appendTo(std::string& buffer) const;

 private:
  friend class FrameParser;
  std::string_view takeBytes(std::size_t count);

  std::uint32_t kind_;
  std::string body_;
  std::size_t taken_ = 0;
};

// It allocates only for bytes that have arrived, whatever size a header claims.
class FrameParser {
 public:
  // How many more bytes belong to the next frame, or to its header.
  std::size_t missing() const;
  void feed(std::string_view bytes);
  // Fails on a frame over the limit.
  std::optional<Frame> next();

 private:
  std::string buffer_;
  std::size_t parsed_ = 0;
};

}  // namespace tutti::net
