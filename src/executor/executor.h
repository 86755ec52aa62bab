// What a communicator asks of a back end, and what it gives one.
#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <span>

#include "base/health.h"
#include "base/os/system.h"
#include "base/waiting.h"
#include "plan/call.h"
#include "plan/layout.h"

namespace tutti {

struct Membership {
  int rank;
  const Layout& layout;
  Health& health;
  std::span<Doorbell> doorbells;       // One for each rank.
  std::shared_ptr<std::byte> memory;   // Zeroed, page-aligned and shared by all ranks: the back end's to lay out.
  const SharedMemory* file = nullptr;  // That `memory` keeps open. It bears a mark for each rank whose process lives.
};

// Returns once every rank has called it. For use while an executor is being made.
using Barrier = std::function<void()>;

enum class Progress { Blocked, Moved, Done };

struct MemoryUse {
  std::size_t deviceBytes = 0;
  std::size_t hostBytes = 0;
  bool stagesThroughHost = false;
  bool hasPeerAtomics = false;  // Found between all the GPUs whose memory the path maps.
  bool heldByGraphs = false;
};

// Words of host memory for the program's own kernels, at the addresses that they use.
struct DevCommFlags {
  std::shared_ptr<void> owner;
  const void* failed = nullptr;  // Nonzero once the communicator has.
  void* awaited = nullptr;       // One more than the rank that a kernel is stuck on.
};

// The window that a buffer lies in, as kernels see it.
struct WindowLocation {
  std::uint64_t number = 0;  // The same on all ranks; 0 for no window.
  std::size_t offset = 0;
  const std::byte* firstRanksStart = nullptr;
  std::size_t bytesApart = 0;
};
using WindowFinder = std::function<WindowLocation(std::span<const std::byte> buffer)>;

// For a call on host memory that is about to run. An earlier call of its group may have written the factor.
inline void fetchFactor(Call& call) {
  if (call.factor.address == nullptr) return;
  std::memcpy(&call.factor.bits, call.factor.address, elementBytes(call.shape.type));
  call.factor.address = nullptr;
}

// One thread may drive several ranks, so an executor never waits for a peer: it returns Blocked instead.
class Executor {
 public:
  Executor() = default;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  // Fails if the calls cannot run together.
  virtual void check(std::span<const Call> /*calls*/) {}
  // `calls` stays valid until advance() returns Done or throws, or abandon() is called. Only a lone collective has its
  // number yet.
  virtual void begin(std::span<Call> calls) = 0;
  // `stalled` is how long everything that this thread drives has been blocked.
  virtual Progress advance(Duration stalled) = 0;
  // For calls that have failed, just before the communicator does. A GPU's executor also has their outputs poisoned.
  virtual void abandon() noexcept {}

  // For a host rank: runs a numbered transfer beside whatever else is under way, one at a time for each peer and
  // direction. The result is that transfer's advance().
  virtual std::function<Progress()> beginIndependent(const Call& /*transfer*/) { return {}; }
  // From any thread, before the rank leaves: gives what it has sent a little time to arrive.
  virtual void flush() noexcept {}

  // Whether work that advance() left to a stream has ended.
  virtual bool idle() { return true; }
  // Fails if a kernel has reported a fault. The control thread calls it, so it must not block.
  virtual StreamPosition inspect() { return {}; }
  // After a failure, spoils the outputs of unfinished calls and frees their streams. Any thread may call it, and the
  // control thread keeps doing so. It does not block.
  virtual void release() {}
  // Gives that a little time to end. Whatever is left of it goes on after the executor has been destroyed.
  virtual void awaitPoisoning() noexcept {}

  virtual MemoryUse memoryUse() const = 0;
  virtual DevCommFlags devCommFlags() const { return {}; }
  // Lets the puts of ranks that cannot map the window land in it, for as long as the result lives.
  virtual std::shared_ptr<void> openToPuts(std::span<std::byte> /*window*/) { return nullptr; }
  // All ranks call it between the same two collectives, once they all map each other's windows.
  virtual void useWindows(const WindowFinder& /*find*/) {}
};

}  // namespace tutti
