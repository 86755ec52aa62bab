#include "gpu/stream/rank_context.h"

namespace tutti::gpu {
namespace {

constinit std::atomic<bool> siblingsSeen = false;

bool sharesGpu(const Membership& world, bool withSibling) {
  const PeerInfo& own = world.layout[world.rank];
  for (int peer = 0; peer < world.layout.ranks(); ++peer) {
    const PeerInfo& other = world.layout[peer];
    if (peer == world.rank || !other.onGpu) continue;
    if (withSibling ? world.layout.sameProcess(peer, world.rank) && other.device == own.device : other.gpu == own.gpu)
      return true;
  }
  return false;
}

}  // namespace

const void* thisThread() {
  static constinit thread_local char token = 0;
  return &token;
}

RankContext::RankContext(const Membership& local, const Membership& world, const Flags& allFlags)
    : member(local),
      worldRank(world.rank),
      worldRanks(world.layout.ranks()),
      crowding(world.layout.crowdingOf(world.rank)),
      hasSiblings(world.layout.ranksInProcessOf(world.rank) > 1),
      sharesContext(sharesGpu(world, true)),
      poisonsInStream(!sharesGpu(world, false) || driver().hardwareQueues() == 1),
      flags(allFlags) {
  processResources->createEvents(rank);
  ownFlags().position.overrides = Flag::kHealthy;
  if (hasSiblings) siblingsSeen = true;
}

bool RankContext::anyHasHadSiblings() { return siblingsSeen; }

}  // namespace tutti::gpu
