// A libFuzzer target for the frame parser. The unit tests also feed it seeded inputs.
#include "frames_fuzzer.h"

#include <cstdlib>

#include "net/frames.h"

namespace {

// The frames in the bytes, written out again. Reading each stops at whatever it cannot give.
std::string reassemble(std::string_view bytes, std::size_t pieceBytes) {
  std::string again;
  try {
    tutti::net::FrameParser parser;
    for (std::size_t start = 0; start < bytes.size(); start += pieceBytes) {
      parser.feed(bytes.substr(start, pieceBytes));
      while (std::optional<tutti::net::Frame> frame = parser.next()) {
        frame->appendTo(again);
        try {
          frame->kind<int>() % 2 == 0 ? static_cast<void>(frame->takeError())
                                      : static_cast<void>(frame->takeRest<std::uint64_t>());
          frame->take<char>();
          std::abort();
        } catch (const tutti::Error&) {
        }
      }
    }
  } catch (const tutti::Error&) {
  }
  return again;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  const std::string whole = reassemble(bytes, size);
  if (!bytes.starts_with(whole) || reassemble(bytes, 1 + size % 13) != whole) std::abort();
  return 0;
}
