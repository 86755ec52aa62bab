// A process with a Tutti communicator on host memory.
#pragma once

#include <sched.h>

#include "buffers.h"
#include "common/process.h"
#include "comparison.h"

namespace tutti::cli::bench {

inline cpu_set_t allowedCores() {
  cpu_set_t cores;
  checkSystem(sched_getaffinity(0, sizeof cores, &cores), "read the allowed cores");
  return cores;
}

// Ranks are spread over the cores in turn. Threads that a library has already started stay free to move.
inline void pinThisThread(int rank) {
  cpu_set_t cores = allowedCores();
  int toSkip = rank % CPU_COUNT(&cores);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && toSkip-- != 0) CPU_CLR(core, &cores);
  }
  checkSystem(sched_setaffinity(0, sizeof cores, &cores), "pin a rank");
}

class HostRank {
 public:
  HostRank(const Library& library, Member& member, const Plan& plan, std::size_t mostBytes)
      : member_(member),
        plan_(plan),
        communicator_(library, *device_, member.fromLeader([&] { return library.newId(); }), member.firstRank(),
                      plan.ranks),
        areaBytes_(std::max(mostBytes, Batching::kHostBytes)) {
    pinThisThread(member.firstRank());
  }

  const Communicator& communicator() const { return communicator_; }
  std::size_t areaBytes() const { return areaBytes_; }
  // From malloc. Variants share them, so that none gets luckier pages.
  Operands areas() const { return areas_.operands(); }

  Variant tutti(const std::string& name, const Call& call) const {
    return {name, call, areas(), oneByOne(communicator_)};
  }
  void add(const std::vector<Variant>& variants) { add(variants, Batching::onHost(variants.front().call)); }
  void add(const std::vector<Variant>& variants, const Batching& batching) {
    comparisons_.emplace_back(member_, *device_, variants, batching);
  }
  void measure() { measureAll(member_, comparisons_, plan_); }

 private:
  Member& member_;
  const Plan& plan_;
  std::unique_ptr<Device> device_ = openDevice(Memory::Host, 0);
  Communicator communicator_;
  std::size_t areaBytes_;
  Areas areas_ = ordinaryAreas(*device_, areaBytes_);
  std::vector<Comparison> comparisons_;
};

}  // namespace tutti::cli::bench
