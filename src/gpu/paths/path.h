// The ways to run calls on GPUs. Each lays out its own part of the shared memory.
#pragma once

#include "gpu/stream/rank_context.h"
#include "transport/control_callbacks.h"

namespace tutti::gpu {

// A way to run calls. It gets a collective, or some transfers that must progress together.
class Path {
 public:
  Path() = default;
  Path(const Path&) = delete;
  Path& operator=(const Path&) = delete;
  virtual ~Path() = default;

  // Runs before the calls of a group, while this thread holds up no freeing.
  virtual void prepare() {}
  // Whether it would rather get all the collectives that follow each other in a group at once.
  virtual bool takesSeries() const { return false; }
  virtual void begin(std::span<const Call> batch) = 0;
  virtual Progress advance(Duration stalled) = 0;
  // Whether advance() is sure to be blocked. It makes no call to the driver.
  virtual bool waitsForThreads(Duration /*stalled*/) const { return false; }
  // Once advance() is done: an event that the batch ended by recording or awaiting, if there is one.
  virtual const Event* ending() const { return nullptr; }
  virtual void abandon() noexcept {}
  virtual void flush() noexcept {}
  virtual MemoryUse memoryUse() const = 0;
  virtual void useWindows(const WindowFinder& /*find*/) {}
};

struct PathMaker {
  void (*reserve)(BumpAllocator& allocator, const Layout& layout);
  std::unique_ptr<Path> (*make)(BumpAllocator& allocator, RankContext& context, const Barrier& barrier);
};

PathMaker sharedPath();
PathMaker residentPath();
PathMaker pacedPath();
// Its station has this rank alone, and `world` has them all.
std::unique_ptr<Path> makeClusterPath(RankContext& context, const Membership& world,
                                      cluster::ControlCallbacks controlCallbacks);

template <class Implementation>
PathMaker makerOf() {
  using Region = typename Implementation::Region;
  return {[](BumpAllocator& allocator, const Layout& layout) { static_cast<void>(Region(allocator, layout)); },
          [](BumpAllocator& allocator, RankContext& context, const Barrier& barrier) -> std::unique_ptr<Path> {
            return std::make_unique<Implementation>(context, Region(allocator, context.layout), barrier);
          }};
}

}  // namespace tutti::gpu
