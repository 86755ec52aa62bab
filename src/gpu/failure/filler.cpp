#include "gpu/failure/filler.h"

#include <algorithm>

#include "base/error.h"
#include "base/timeouts.h"

namespace tutti::gpu {
namespace {

using namespace std::chrono_literals;

// One more than a context's default of 8 hardware queues, so that every queue is tried.
constexpr std::size_t kSpareStreams = 9;

}  // namespace

Filler::Filler(Resources resources)
    : resources_(std::move(resources)),
      thread_(startThread("tutti-filler", [this](const std::stop_token& stop) { run(stop); })) {}

Filler::~Filler() {
  thread_.request_stop();
  standBy(false);
  bell_.notify();
}

void Filler::standBy(bool wanted) {
  std::atomic_ref(resources_.requests->standsBy) = wanted ? 1 : 0;
  if (wanted) bell_.notify();
}

void Filler::request(std::span<std::byte> output) {
  resources_.requests->output = {output.data(), output.size()};
  ++std::atomic_ref(resources_.requests->asked);
  bell_.notify();
}

bool Filler::idle() const {
  return std::atomic_ref(resources_.requests->done) == std::atomic_ref(resources_.requests->asked);
}

void Filler::run(const std::stop_token& stop) {
  const std::atomic_ref running(resources_.requests->running);
  // The kernel reads pinned memory that this object keeps alive, so the thread runs until the kernel has ended.
  for (Waiter waiter(bell_, true); !contextIsBroken_ && (!stop.stop_requested() || running != 0);) {
    const bool isNeeded = !idle() || std::atomic_ref(resources_.requests->standsBy) != 0;
    try {
      if (watchesContext_ || running != 0) checkContext();
      if (isNeeded && running == 0) startFilling();
    } catch (const std::exception&) {  // Out of memory, say. The next round may do better.
    }
    isNeeded || running != 0 ? waiter.pause(1ms) : waiter.pause();
  }
}

void Filler::checkContext() {
  try {
    const DeviceScope scope(resources_.device);
    static_cast<void>(resources_.processResources->idle(resources_.rank));
  } catch (const Error&) {
    contextIsBroken_ = true;
  }
}

void Filler::startFilling() {
  const DeviceScope scope(resources_.device);
  FillRequests& requests = *resources_.requests;
  if (Stream stream = findRunningStream()) {
    const FillWork work{resources_.requestsOnDevice};
    std::atomic_ref(requests.running) = 1;
    try {
      driver().launch(stream, Kernel::Fill, {1}, &work);
    } catch (...) {
      std::atomic_ref(requests.running) = 0;
      throw;
    }
  } else if (!idle() && requests.output.bytes > 1) {  // A copy engine needs two rows, of at least a byte each.
    fillByEngine({requests.output.start, requests.output.bytes});
    ++std::atomic_ref(requests.done);
  }
}

// A spare stream may share its hardware queue with one that is stuck, so each has to show that it can run.
Stream Filler::findRunningStream() {
  const FlagAction probe{FlagAction::Write, reinterpret_cast<std::byte*>(&resources_.requestsOnDevice->probe)};
  const auto isIdle = [](const OwnedStream& stream) { return driver().idle(stream.get()); };
  for (std::size_t index = 0; index < kSpareStreams; ++index) {
    if (index == streams_.size()) streams_.push_back(driver().createStream());
    if (!isIdle(streams_[index])) continue;
    driver().apply(streams_[index].get(), {&probe, 1});
    const std::span probed = std::span(streams_).first(index + 1);
    for (Waiter waiter(bell_, true); waiter.waited() < timeouts::kSpareStreamProbe; waiter.pause(200us)) {
      if (const auto ran = std::ranges::find_if(probed, isIdle); ran != probed.end()) return ran->get();
    }
  }
  return nullptr;
}

// For when every hardware queue for kernels is stuck. Copy engines have queues of their own.
void Filler::fillByEngine(std::span<std::byte> output) {
  if (!engineStream_) engineStream_ = driver().createStream();
  for (std::byte& byte : resources_.ones) std::atomic_ref(byte).store(kPoison, std::memory_order_relaxed);
  const std::size_t mostHalfBytes = resources_.ones.size() / 2 - kFalseSharingBytes;
  for (std::size_t done = 0; done < output.size();) {
    const std::size_t halfBytes = std::clamp<std::size_t>((output.size() - done) / 2, 1, mostHalfBytes);
    done = std::min(done + 2 * halfBytes, output.size());
    driver().copyByEngine(engineStream_.get(), &output[done - 2 * halfBytes], halfBytes, resources_.ones);
  }
  for (Waiter waiter(bell_, true); !driver().idle(engineStream_.get());) waiter.pause(200us);
}

}  // namespace tutti::gpu
