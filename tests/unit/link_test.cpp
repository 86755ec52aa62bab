#include <gtest/gtest.h>

#include <deque>
#include <random>

#include "base/os/system.h"
#include "cpu/executor.h"
#include "link/links.h"

namespace tutti {
namespace {

struct LinkMemory {
  LinkMemory(BumpAllocator& allocator, const LinkGeometry& geometry, std::size_t headerDepth)
      : control(allocator, geometry.ranks, headerDepth),
        doorbells(allocator.take<Doorbell>(geometry.ranks)),
        arena(allocator.takePages(ArenaMap(geometry).bytes())) {}

  LinkControl control;
  std::span<Doorbell> doorbells;
  std::span<std::byte> arena;
};

// Rank 0 sends runs of one size and then another. Rank 1 reads only when it has to, so the queue is always full.
// Gives the most messages that were under way.
std::size_t sendToTheSlowestReader(const LinkGeometry& geometry, std::size_t headerDepth) {
  const auto pages = makePrivatePages(measure<LinkMemory>(geometry, headerDepth));
  BumpAllocator allocator(pages.get());
  const LinkMemory memory(allocator, geometry, headerDepth);
  const Layout layout(std::vector<PeerInfo>(2));
  Health health{};
  Links sender({0, layout, health, memory.doorbells, {}}, memory.control, geometry, true);
  Links reader({1, layout, health, memory.doorbells, {}}, memory.control, geometry, true);
  sender.attach(1, memory.arena.data());
  reader.attach(1, memory.arena.data());

  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::deque<std::pair<Call, std::string>> unread;
  std::size_t most = 0;
  std::size_t bytes = 0;
  for (int message = 0; message < 4000; ++message) {
    if (random() % 12 == 0)
      bytes = std::min((std::size_t{64} << random() % 10) + random() % 2, geometry.collectiveSlotBytes);
    const Placement placement = sender.placementOf(bytes);
    for (; !sender.hasFreeSlot(1, kCollectiveLane, placement); unread.pop_front()) {
      const auto& [call, sent] = unread.at(0);
      const std::byte* arrived = reader.peek(0, kCollectiveLane, call, reader.placementOf(sent.size())).payload;
      if (std::memcmp(arrived, sent.data(), sent.size()) != 0) {
        ADD_FAILURE() << "a message of " << sent.size() << " bytes was overwritten before number " << message;
        return most;
      }
      reader.release(0, kCollectiveLane);
    }
    const auto& [call, sent] = unread.emplace_back(Call{.shape = {.bytes = bytes, .collective = Collective::Broadcast}},
                                                   std::string(bytes, static_cast<char>(message)));
    std::memcpy(sender.nextSlot(1, kCollectiveLane, placement), sent.data(), bytes);
    sender.publish(1, kCollectiveLane, call, placement);
    most = std::max(most, unread.size());
  }
  return most;
}

TEST(Links, NeverOverwriteAnUnreadMessageWhenSizesChange) {
  LinkGeometry geometry = cpu::geometryFor(Layout(std::vector<PeerInfo>(2)));
  for (const std::size_t slotBytes : {4 * kKiB, 32 * kKiB, 128 * kKiB}) {
    geometry.collectiveSlotBytes = slotBytes;
    for (const std::size_t headerDepth : {16, 64}) {
      SCOPED_TRACE(testing::Message() << "slots of " << slotBytes << " bytes, " << headerDepth << " headers");
      EXPECT_GT(sendToTheSlowestReader(geometry, headerDepth), 2 * kLinkDepth);
    }
  }
}

}  // namespace
}  // namespace tutti
