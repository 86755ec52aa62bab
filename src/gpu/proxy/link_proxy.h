// Proxy ops within a host: calls whose Schedule runs over links, and copies to or from the buffers that peers posted.
#pragma once

#include "gpu/proxy/proxy.h"

namespace tutti::gpu {

// A copy to or from the buffer of a peer that waits on `flag`.
struct PeerCopy {
  Copy copy;
  Flag* flag;
  bool opens;   // The first since the peer wrote Ready.
  bool closes;  // The last before it gets Done.
};

struct LinkJob {
  std::vector<Call> calls;                    // Through links.
  std::vector<std::vector<PeerCopy>> chains;  // Each in order.
};

class LinkProxy {
 public:
  LinkProxy(RankContext& context, const LinkControl& control, const LinkGeometry& geometry);

  void attach(int rank, std::byte* arena);

  // As those of a Proxy.
  void begin(LinkJob job) { proxy_.begin(opFor(std::move(job))); }
  bool enqueueSome() { return proxy_.enqueueSome(); }
  void beginByHand(LinkJob job) { proxy_.beginByHand(opFor(std::move(job))); }
  Progress advanceByHand() { return proxy_.advanceByHand({}); }

 private:
  class LinkOpState;

  ProxyOp opFor(LinkJob job);

  RankContext& context_;
  LinkGeometry geometry_;
  Links links_;
  WorkQueue workQueue_;
  std::vector<bool> attached_;
  Proxy proxy_;
};

}  // namespace tutti::gpu
