#include "gpu/station.h"

#include <algorithm>

namespace tutti::gpu {
namespace {

size_t tune(const char* name, size_t value) {
  const char* e = getenv(name);
  return e ? atol(e) : value;
}

}  // namespace

Station::Station(const Membership& member, const Signals& allSignals)
    : Membership(member),
      signals(allSignals),
      site(Site::of(member.memory, ranks(), device())),
      signalsOnDevice_(site->pin(signals.pages)) {
  site->createEvents(rank);
}

void Station::flush() {
  if (!actions_.empty()) driver().apply(stream, actions_);
  actions_.clear();
}

void Station::launch(Kernel kernel, Grid grid, const void* work) {
  flush();
  driver().launch(stream, kernel, grid, work);
}

int Station::blocksFor(std::size_t bytes, int rows, bool checksFailure) const {
  // Many short blocks end together, but each that checks for failure first waits for a read across the bus.
  static const size_t checked = tune("T_CHECKED", 8), plain = tune("T_PLAIN", 32), per = tune("T_PER", 1);
  const std::size_t waves = checksFailure ? checked : plain;
  const std::size_t most = waves * kBlocksPerMultiprocessor * layout[rank].multiprocessors / rows;
  return static_cast<int>(
      std::max<std::size_t>(1, std::min(most, divideUp(bytes, per * kBlockThreads * kVectorBytes))));
}

void Station::launchServe(const ServeWork& work) {
  if (work.shape.bytes == 0) return;
  const int rows = crossingCount(work.shape, work.ranks);
  launch(Kernel::Serve, {blocksFor(work.shape.bytes, rows, work.failed != nullptr), rows}, &work);
}

void Station::launchCopies(std::span<const Copy> copies) {
  CopyWork work{.failed = failedWord(), .copies = {}};
  while (!copies.empty()) {
    int rows = 0;
    std::size_t largest = 0;
    for (; !copies.empty() && rows < std::ssize(work.copies); copies = copies.subspan(1)) {
      if (copies[0].bytes == 0) continue;
      work.copies[rows++] = copies[0];
      largest = std::max(largest, copies[0].bytes);
    }
    if (rows > 0) launch(Kernel::Copy, {blocksFor(largest, rows, true), rows}, &work);
  }
}

void Station::publishFactor(const Call& call) {
  flush();
  driver().copy(stream, &ownSignals().factor, call.factor.address, elementBytes(call.shape.type));
}

}  // namespace tutti::gpu
