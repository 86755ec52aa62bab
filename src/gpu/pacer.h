// Runs work whose order depends on peers, without a kernel ever waiting. The stream gets enough kernels for the worst
// case, each behind a gate. A host thread, which makes no driver call, opens each gate once something can be done,
// and tells the kernel what.
#pragma once

#include <map>
#include <mutex>

#include "gpu/station.h"
#include "link/links.h"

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
  Pacer(const Pacer&) = delete;
  Pacer& operator=(const Pacer&) = delete;
  ~Pacer();

  void attach(int rank, std::byte* arena);

  void begin(PacedJob job);
  // Puts a few more rounds on the stream, and returns true after the last. Going by turns lets one thread feed several
  // ranks without filling the driver's queue for one of them.
  bool enqueueSome();

  // The same work with no gates: the calling thread launches each kernel once its data is there, and so is through only
  // when the work is. It is for ranks whose streams may share a hardware queue, where one's gate would stop another.
  void beginByHand(PacedJob job);
  Progress advanceByHand();

 private:
  struct Plan {
    PacedJob job;
    std::size_t rounds;
    std::size_t copiesPerTurn;
    std::size_t largestBytes;
  };
  struct Ticket {
    std::shared_ptr<const Plan> eager;  // Otherwise a graph owns the plan.
    std::weak_ptr<const Plan> plan;
  };
  class Performance;

  Plan planFor(PacedJob job) const;
  void holdAtGate();
  void serveGate(const std::stop_token& stop);
  std::shared_ptr<const Plan> redeem(std::uint32_t ticket);
  bool expectsWork();

  Station& station_;
  Fabric fabric_;
  Links links_;
  Agenda agenda_;
  std::vector<bool> attached_;

  std::uint32_t ticket_ = 0;
  std::size_t roundsLeft_ = 0;
  int blocks_ = 0;

  Plan byHand_{};
  std::unique_ptr<Performance> performance_;

  std::mutex mutex_;
  std::map<std::uint32_t, Ticket> tickets_;
  std::size_t ticketsKept_ = 0;
  std::jthread thread_;
};

}  // namespace tutti::gpu
