// The calls of a group, as schedules under way.
#pragma once

#include <span>
#include <vector>

#include "executor/executor.h"
#include "link/dependencies.h"
#include "plan/algorithms.h"

namespace tutti {

// A call and how far it has come.
struct ActiveCall {
  ActiveCall(const Call& toRun, int rank, const LinkGeometry& geometry)
      : call(&toRun),
        schedule(scheduleFor(toRun.shape, rank, geometry)),
        pipeline(schedule.stageCount, schedule.passes) {}

  const Stage& stage() const { return schedule.stages[pipeline.stage()]; }

  template <class Visit>
  void forEachStep(Visit&& visit) const {
    forEachOwner(schedule, stage(), [&](int owner) { visit(schedule.step(stage(), pipeline.pass(), owner)); });
  }

  const Call* call;
  Schedule schedule;
  Pipeline pipeline;
};

// Calls that use the same links run in order: the collectives, and the transfers of each peer and direction. So do
// local copies. These chains all progress together.
class Chains {
 public:
  static constexpr int kEnd = -1;

  static int countFor(int ranks) { return 2 * ranks + 2; }
  static int chainOf(const Shape& shape) {
    if (shape.isTransfer()) return 2 + 2 * shape.peer + (shape.collective == Collective::Send ? 1 : 0);
    return isLocalCopy(shape) ? 1 : 0;
  }

  explicit Chains(int ranks) : lastOfChain_(countFor(ranks), kEnd) {}

  void link(std::span<const Call> calls);
  const std::vector<int>& heads() const { return heads_; }
  int after(int call) const { return following_[call]; }

 private:
  std::vector<int> heads_;
  std::vector<int> following_;
  std::vector<int> lastOfChain_;
};

class WorkQueue {
 public:
  WorkQueue(int rank, const LinkGeometry& geometry)
      : rank_(rank), geometry_(geometry), chains_(geometry.ranks), dependencies_(rank, geometry.ranks) {}

  bool haveDependencies(std::span<const Call> calls) { return dependencies_.find(calls); }
  void load(std::span<const Call> calls);
  ActiveCall runOf(const Call& call) const { return {call, rank_, geometry_}; }
  std::span<ActiveCall> runs() { return runs_; }
  // Replaces each finished run with the next of its chain, once that may start. Returns false once none is left.
  bool renew();

 private:
  void startWhatMay();

  int rank_;
  LinkGeometry geometry_;
  Chains chains_;
  Dependencies dependencies_;
  std::span<const Call> calls_;
  std::vector<ActiveCall> runs_;
  std::vector<int> waiting_;  // Next in their chains, but in need of an earlier call of another.
};

}  // namespace tutti
