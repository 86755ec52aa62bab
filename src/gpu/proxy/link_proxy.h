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

class LinkProxy {
 public:
  // An arena has a lane of `laneBytes` for transfers, and another for collectives if `withCollectives`.
  LinkProxy(StreamWriter& writer, const LinkControl& control, std::size_t laneBytes, bool withCollectives,
            bool inlineUnlessCaptured);

  void attach(int rank, std::byte* arena);

  // As in Proxy. The calls go through links, and each chain of copies runs in order.
  void begin(std::span<const Call> calls, std::vector<std::vector<PeerCopy>> chains = {});
  Progress advance() { return proxy_.advance({}); }

 private:
  class LinkOpState;

  const RankContext& context_;
  LinkGeometry geometry_;
  Links links_;
  WorkQueue workQueue_;
  std::vector<bool> attached_;
  Proxy proxy_;
};

}  // namespace tutti::gpu
