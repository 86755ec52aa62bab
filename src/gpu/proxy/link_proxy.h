// Paced work over links, and copies that are served to peers.
#pragma once

#include "gpu/proxy/proxy.h"

namespace tutti::gpu {

// A copy to or from the buffer of a peer that waits on `flag`.
struct ServedCopy {
  Copy copy;
  Flag* flag;
  bool opens;   // The first since the peer said Ready.
  bool closes;  // The last before it is told Done.
};

struct PacedJob {
  std::vector<Call> calls;                      // Through links.
  std::vector<std::vector<ServedCopy>> chains;  // Each in order.
};

class Pacer {
 public:
  Pacer(Station& station, const LinkControl& control, const Fabric& fabric);

  void attach(int rank, std::byte* arena);

  // As those of a Gatekeeper.
  void begin(PacedJob job) { gatekeeper_.begin(scriptFor(std::move(job))); }
  bool enqueueSome() { return gatekeeper_.enqueueSome(); }
  void beginByHand(PacedJob job) { gatekeeper_.beginByHand(scriptFor(std::move(job))); }
  Progress advanceByHand() { return gatekeeper_.advanceByHand({}); }

 private:
  class Performance;

  Script scriptFor(PacedJob job);

  Station& station_;
  Fabric fabric_;
  Links links_;
  Agenda agenda_;
  std::vector<bool> attached_;
  Gatekeeper gatekeeper_;
};

}  // namespace tutti::gpu
