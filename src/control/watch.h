// The process's one control thread. It finds the faults that no waiting rank can see for itself: a peer that died, one
// that left while others still needed it, and calls so different that their messages never meet.
#pragma once

#include <functional>
#include <memory>

#include "control/commons.h"

namespace tutti {

class Watch;

// Keeps one rank under watch for as long as it lives.
class Watched {
 public:
  // `afterLook` runs on the control thread after each look. It must not block or throw.
  Watched(const Commons& commons, std::function<void()> afterLook);
  Watched(const Watched&) = delete;
  Watched& operator=(const Watched&) = delete;
  ~Watched();

 private:
  friend class Watch;

  void look();
  int nextPresent(int after) const;
  void checkAlive(int peer) const;
  void checkNotNeeded(int peer) const;
  void compareCalls(int peer);

  const Commons& commons_;
  std::function<void()> afterLook_;
  std::shared_ptr<Watch> watch_;
  int roaming_ = 0;
  std::uint64_t compared_ = 0;
};

}  // namespace tutti
