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

class LinkProxy {
 public:
  LinkProxy(RankContext& context, const LinkControl& control, const LinkGeometry& geometry);

  void attach(int rank, std::byte* arena);

  // As those of a Proxy.
  void begin(PacedJob job) { proxy_.begin(opFor(std::move(job))); }
  bool enqueueSome() { return proxy_.enqueueSome(); }
  void beginByHand(PacedJob job) { proxy_.beginByHand(opFor(std::move(job))); }
  Progress advanceByHand() { return proxy_.advanceByHand({}); }

 private:
  class LinkOpState;

  ProxyOp opFor(PacedJob job);

  RankContext& context_;
  LinkGeometry geometry_;
  Links links_;
  WorkQueue workQueue_;
  std::vector<bool> attached_;
  Proxy proxy_;
};

}  // namespace tutti::gpu
