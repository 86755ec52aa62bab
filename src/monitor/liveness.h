// Finds out whether the processes of this host's ranks are alive, and whether one that has ended failed. Each rank
// holds a lock on one byte of the shared memory's file, which the kernel drops when its process ends.
#pragma once

#include "state/rank_control.h"

namespace tutti {

class Liveness {
 public:
  explicit Liveness(const RankControl& control);

  // Notes in a peer's record if its process has ended. Any thread may call it.
  void check(int peer) const;

 private:
  bool exitedCleanly(int peer) const;

  const RankControl& control_;
  std::vector<std::shared_ptr<FileDescriptor>> processes_;
};

}  // namespace tutti
