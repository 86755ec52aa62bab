// Tells whether the peers' processes live, and how those that do not ended.
#pragma once

#include "state/rank_control.h"

namespace tutti {

class Liveness {
 public:
  explicit Liveness(const Commons& commons);

  // Notes in a peer's record if its process has ended. Any thread may call it.
  void check(int peer) const;

 private:
  bool exitedCleanly(int peer) const;

  const Commons& commons_;
  std::vector<std::shared_ptr<FileDescriptor>> processes_;
};

}  // namespace tutti
