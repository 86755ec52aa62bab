// Makes a rank's CallPlans, and keeps them, since programs repeat their calls.
#pragma once

#include <memory>
#include <unordered_map>

#include "cluster/engine.h"

namespace tutti::cluster {

class Planner {
 public:
  Planner(const Layout& layout, int rank, const Engine& engine)
      : endpoints_(engine.endpoints()),
        tree_(layout.hostOfRank()),
        context_{.tree = tree_,
                 .rank = rank,
                 .anyOnGpu = layout.anyOnGpu(),
                 .collectiveSlotBytes = engine.geometry().collectiveSlotBytes,
                 .transferSlotBytes = engine.geometry().transferSlotBytes,
                 .mostRanksOnOneGpu = layout.mostRanksOnOneGpu()} {}
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;

  std::shared_ptr<const CallPlan> planFor(const Shape& shape, Reach reach, std::size_t messagesInTransferPass);
  std::size_t mostStagingBytes() const { return tutti::mostStagingBytes(context_); }

 private:
  struct Key {
    bool operator==(const Key&) const = default;

    Shape shape;
    Reach reach;
    std::size_t messagesInTransferPass;
  };
  struct Hash {
    std::size_t operator()(const Key& key) const;
  };

  const EndpointTable& endpoints_;
  HostTree tree_;
  PlanContext context_;
  std::unordered_map<Key, std::shared_ptr<const CallPlan>, Hash> plans_;
  std::size_t entriesKept_ = 0;  // Their stages, moves and messages.
};

}  // namespace tutti::cluster
