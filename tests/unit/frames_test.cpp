#include "net/frames.h"

#include <gtest/gtest.h>

#include <random>

#include "frames_fuzzer.h"

namespace tutti::net {
namespace {

TEST(Frames, OverTheLimitAreRefusedByTheirHeader) {
  for (const std::uint32_t excess : {0, 1}) {
    const std::array<std::uint32_t, 2> header = {1, static_cast<std::uint32_t>(kMostFrameBytes + excess)};
    FrameParser parser;
    parser.feed({reinterpret_cast<const char*>(header.data()), sizeof header});
    if (excess == 0) {
      EXPECT_EQ(parser.missing(), kMostFrameBytes);
    } else {
      EXPECT_THROW(parser.next(), Error);
    }
  }
}

TEST(Frames, AreParsedAlikeHoweverTheyAreCutOrDamaged) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string bytes;
    for (int frame = 0; frame < 4; ++frame) Frame(random() % 8).putAll(std::string(random() % 40, 'x')).appendTo(bytes);
    for (unsigned damage = random() % 4; damage > 0; --damage)
      bytes[random() % bytes.size()] = static_cast<char>(random());
    bytes.resize(random() % (bytes.size() + 20));
    EXPECT_EQ(LLVMFuzzerTestOneInput(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()), 0);
  }
}

}  // namespace
}  // namespace tutti::net
