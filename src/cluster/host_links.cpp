#include "cluster/host_links.h"

namespace tutti::cluster {
namespace {

LinkMemory sharedMemoryKind(const Layout& layout, int rank, Traffic traffic) {
  // Only CPU ranks have tagged messages.
  const bool hasGpus = traffic == Traffic::Calls && !Team::ranksOf(layout, rank, Team::Of::GpuRanks).empty();
  return hasGpus ? LinkMemory::Pinned : LinkMemory::Cpu;
}

}  // namespace

// Each tick costs a GPU rank a round trip to its proxy thread, so its slots are as large as its memory allows. Pinning
// is slow, so there it allows less.
LinkGeometry linkGeometryFor(int ranks, LinkMemory memory) {
  if (memory == LinkMemory::Cpu) return cpuGeometry(ranks);
  const auto slotBytes = [&](std::size_t budget) {
    return roundDown(slotBytesWithin(budget, ranks - 1, 4 * kMiB), 4 * kKiB);
  };
  LinkGeometry geometry{};
  geometry.ranks = ranks;
  geometry.collectiveSlotBytes = slotBytes(memory == LinkMemory::Device ? 48 * kMiB : 8 * kMiB);
  geometry.transferSlotBytes = slotBytes(4 * kMiB);
  return geometry;
}

LinkRegion::LinkRegion(BumpAllocator& allocator, const Layout& layout, int rank, Traffic traffic)
    : ranks(static_cast<int>(Team::ranksOf(layout, rank, Team::Of::AllRanks).size())),
      memory(sharedMemoryKind(layout, rank, traffic)),
      control(allocator, ranks, cpuHeaderDepth(ranks)),
      arenaBytes(ranks == 1 ? 0 : roundUp(ArenaMap(linkGeometryFor(ranks, memory)).bytes(), kPageBytes)),
      arenas(allocator.takePages(ranks * arenaBytes)) {}

HostLinks::HostLinks(const Membership& world, const LinkRegion& region, LinkMemory memory,
                     const std::function<std::byte*(int)>& arenaOf)
    : geometry_(linkGeometryFor(region.ranks, memory)),
      links_(Team(world, Team::Of::AllRanks).member(), region.control, geometry_, memory == LinkMemory::Cpu),
      open_(std::size_t{4} * region.ranks) {
  for (int index = 0; region.ranks > 1 && index < region.ranks; ++index) links_.attach(index, arenaOf(index));
}

const HostLinks::Open* HostLinks::open(std::uint64_t step, const Call& call, std::size_t bytes, int peer, bool sends,
                                       std::vector<Use>& uses) {
  const Lane lane = laneOf(call.shape, Route::Direct);
  Open& message = open_[4 * peer + 2 * lane + (sends ? 1 : 0)];
  if (message.step == step) return &message;
  const Placement placement = links_.placementOf(bytes);
  if (!(sends ? links_.hasFreeSlot(peer, lane, placement) : links_.hasMessage(peer, lane))) return nullptr;
  if (sends) {
    message = {step, links_.nextSlot(peer, lane, placement)};
  } else {
    const Links::Message arrived = links_.peek(peer, lane, call, placement);
    message = {step, const_cast<std::byte*>(arrived.payload), arrived.factor};
  }
  uses.push_back({peer, sends, sends ? links_.claim(peer, lane, placement) : links_.take(peer, lane)});
  return &message;
}

void HostLinks::close(const Call& call, std::span<const Use> uses) {
  const Lane lane = laneOf(call.shape, Route::Direct);
  for (const Use& use : uses) {
    use.sends ? links_.publishClaimed(use.peer, lane, use.message, call)
              : links_.releaseTaken(use.peer, lane, use.message);
  }
}

}  // namespace tutti::cluster
