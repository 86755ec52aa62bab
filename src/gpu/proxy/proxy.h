// Runs work whose order depends on peers, without a kernel ever waiting. The stream gets enough kernels for the worst
// case, each behind a gate. A host thread, which makes no driver call, opens each gate once something can be done,
// and tells the kernel what.
#pragma once

#include <map>
#include <mutex>

#include "gpu/stream/rank_context.h"
#include "link/links.h"

namespace tutti::gpu {

// One run of some work, from when the stream has reached it.
class ProxyOpState {
 public:
  ProxyOpState() = default;
  ProxyOpState(const ProxyOpState&) = delete;
  ProxyOpState& operator=(const ProxyOpState&) = delete;
  virtual ~ProxyOpState() = default;

  // Writes the next kernel's order, and returns whether there is one.
  virtual bool takeWhatIsReady() = 0;
  virtual void completeTaken() = 0;
  virtual bool finished() const = 0;
  // What needs no kernel. Returns whether anything moved.
  virtual bool advanceOnHost(Duration /*stalled*/) { return false; }
};

void addMove(WorkDescriptor& descriptor, const Move& move, std::size_t bytes, DataType type, ReduceOp op);

struct ProxyOp {
  std::vector<Call> calls;
  std::size_t rounds = 0;
  std::size_t largestBytes = 0;
  // It gets a copy of the calls, with the factors that they have by then. A graph may run it many times.
  std::function<std::unique_ptr<ProxyOpState>(std::span<const Call>)> start{};
};

class Proxy {
 public:
  explicit Proxy(RankContext& context);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy();

  void begin(ProxyOp op);
  // Puts a few more rounds on the stream, and returns true after the last. Going by turns lets one thread feed several
  // ranks without filling the driver's queue for one of them.
  bool enqueueSome();

  // The same work with no gates: the calling thread launches each kernel once its data is there, and so is through only
  // when the work is. It is for ranks whose streams may share a hardware queue, where one's gate would stop another.
  void beginByHand(ProxyOp op);
  Progress advanceByHand(Duration stalled);
  void endByHand() noexcept;

 private:
  struct Ticket {
    std::shared_ptr<const ProxyOp> eager;  // Otherwise a graph owns the script.
    std::weak_ptr<const ProxyOp> op;
  };

  void prepare(const ProxyOp& op);
  std::vector<Call> callsNow(const ProxyOp& op) const;
  void holdAtGate();
  void serveGate(const std::stop_token& stop);
  void perform(const ProxyOp& op, const std::stop_token& stop);
  std::shared_ptr<const ProxyOp> redeem(std::uint32_t ticket);
  bool expectsWork();

  RankContext& context_;
  std::uint32_t ticket_ = 0;
  std::size_t roundsLeft_ = 0;
  int blocks_ = 0;

  ProxyOp byHand_;
  std::unique_ptr<ProxyOpState> state_;
  bool kernelRuns_ = false;

  std::mutex mutex_;
  std::map<std::uint32_t, Ticket> tickets_;
  std::size_t ticketsKept_ = 0;
  std::jthread thread_;
};

}  // namespace tutti::gpu
