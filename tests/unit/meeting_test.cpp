// What hosts and conveners say to each other, over the loopback address.
#include <gtest/gtest.h>

#include <future>

#include "control/convener.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;
using net::Frame;

constexpr Duration kPatience = 60s;

bool showsSecret(const Frame& frame, const net::Secret& secret) {
  std::string bytes;
  frame.appendTo(bytes);
  return std::ranges::any_of(secret.words, [&](const std::uint64_t& word) {
    return bytes.find(std::string_view(reinterpret_cast<const char*>(&word), sizeof word)) != std::string::npos;
  });
}

TEST(Meeting, PutsNoSecretOnTheWire) {
  const JobId nearest = JobId::random();
  const JobId another = JobId::random();
  std::promise<Frame> first;
  const net::Room room(Settings(), {}, nearest.secret, nearest.name,
                       {[&](net::Line, Frame frame) { first.set_value(std::move(frame)); }});
  Uplink uplink({nearest.convenedAt(JobId::Kind::Derived, room.contact()), nearest.renamed("its parent"), another}, 1);
  std::future<Frame> heard = first.get_future();
  for (const auto deadline = Clock::now() + kPatience; heard.wait_for(1ms) != std::future_status::ready;) {
    ASSERT_LT(Clock::now(), deadline);
    uplink.advance();
  }
  const Frame frame = heard.get();
  EXPECT_FALSE(showsSecret(frame, nearest.secret));
  EXPECT_FALSE(showsSecret(frame, another.secret));
}

}  // namespace
}  // namespace tutti
