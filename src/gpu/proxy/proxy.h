// The proxy thread, for work whose order depends on peers where no kernel may wait.
//
// The stream gets an op's worst-case number of rounds. A round is a handshake on the rank's proxy flag, then a kernel
// that does what the WorkDescriptor says. The stream writes Ready, with the op's id, and waits. The thread, which makes
// no call to the driver, fills the descriptor once something can be done, and writes Done. A last handshake holds the
// stream until the op has finished. The thread writes the descriptor only while the flag is Ready.
#pragma once

#include <map>
#include <mutex>

#include "gpu/stream/rank_context.h"
#include "link/links.h"

namespace tutti::gpu {

// One run of an op, from when the stream has reached it.
class ProxyOpState {
 public:
  ProxyOpState() = default;
  ProxyOpState(const ProxyOpState&) = delete;
  ProxyOpState& operator=(const ProxyOpState&) = delete;
  virtual ~ProxyOpState() = default;

  // Fills the next kernel's descriptor. False if there is nothing for a kernel to do yet.
  virtual bool takeWhatIsReady() = 0;
  // After that kernel has ended.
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
  struct PendingOp {
    std::shared_ptr<const ProxyOp> owned;  // Null if a graph owns the op.
    std::weak_ptr<const ProxyOp> op;
  };

  void prepare(const ProxyOp& op);
  std::vector<Call> callsNow(const ProxyOp& op) const;
  void holdAtGate();
  void run(const std::stop_token& stop);
  void runOp(const ProxyOp& op, const std::stop_token& stop);
  std::shared_ptr<const ProxyOp> takeOp(std::uint32_t id);
  bool expectsWork();

  RankContext& context_;
  std::uint32_t opId_ = 0;
  std::size_t roundsLeft_ = 0;
  int blocks_ = 0;

  ProxyOp byHand_;
  std::unique_ptr<ProxyOpState> state_;
  bool kernelRuns_ = false;

  std::mutex mutex_;
  std::map<std::uint32_t, PendingOp> pending_;
  std::size_t pendingKept_ = 0;
  std::jthread thread_;
};

}  // namespace tutti::gpu
