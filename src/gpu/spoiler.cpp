#include "gpu/spoiler.h"

#include <algorithm>

#include "base/log.h"

namespace tutti::gpu {
namespace {

using namespace std::chrono_literals;

// The driver can take a second to answer while other processes start or die on the same GPU.
constexpr Duration kPatience = 3s;
constexpr Duration kPatienceWithPeers = 250ms;
constexpr Duration kPatienceWithQueue = 10ms;
constexpr Duration kPatienceAtTheEnd = 600ms;
constexpr int kFillBlocks = 16;

}  // namespace

void Spoiler::keepGoing() {
  const std::lock_guard lock(mutex_);
  if (!thread_.joinable() && !gaveUp_) {
    thread_ = startThread("tutti-spoiler", [this](const std::stop_token& stop) { run(stop); });
  }
  if (gaveUp_ || Clock::now() < deadline_.load()) return;
  log::alert(text("rank {}: the GPU would not fill the outputs of the failed calls, so they hold garbage: {}",
                  station_.worldRank, reason_));
  giveUp();
}

void Spoiler::finish(bool destroying) noexcept {
  const Clock::time_point deadline = Clock::now() + kPatienceAtTheEnd;
  while (!gaveUp_ && !station_.journal.allPassed() && Clock::now() < deadline) std::this_thread::sleep_for(100us);
  if (destroying) giveUp();
}

void Spoiler::giveUp() noexcept {
  gaveUp_ = true;
  if (station_.ownSignals().sawFailure) station_.ownSignals().gate.release();
  for (Flag* position : station_.ownSignals().positions()) position->overrides |= Flag::kAbandoned;
}

void Spoiler::run(const std::stop_token& stop) {
  Doorbell unused{};
  try {
    awaitWire();
    awaitPeersKernels();
    for (Waiter waiter(unused, true); !stop.stop_requested() && !gaveUp_; waiter.pause(1ms)) {
      for (Flag* position : station_.ownSignals().positions()) {
        const std::uint32_t state = position->state & ~Flag::kSeen;
        if ((state & Flag::kAtGate) == 0) continue;
        deadline_ = Clock::now() + kPatience;
        fill(*position, state);
        deadline_ = Clock::time_point::max();
        const std::uint32_t through = (state & ~(Flag::kReady | Flag::kAtGate)) | Flag::kDone | Flag::kPassed;
        for (std::uint32_t now = position->state; (now & ~Flag::kSeen) == state;) {
          if (position->state.compare_exchange_weak(now, through)) break;
        }
        waiter.reset();
      }
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    reason_ = currentError().what();
    deadline_ = Clock::time_point::min();
  }
}

// The wire may be stuck in the driver, and the stream has to be freed all the same.
void Spoiler::awaitWire() {
  deadline_ = Clock::now() + kPatience;
  waitUntil([&] { return !station_.ownSignals().wireHasBuffers; });
  deadline_ = Clock::time_point::max();
}

// A peer's kernel that began before the failure may still be writing to this rank's outputs. A dead peer never says
// that it has ended, but one that has seen the failure will, however slow its kernel is.
void Spoiler::awaitPeersKernels() const {
  // A stream that got through just before its gate closed has yet to say so.
  std::this_thread::sleep_for(1ms);
  const Clock::time_point start = Clock::now();
  for (const RankSignals& theirs : station_.signals.ranks) {
    const std::uint32_t state = theirs.position.state & ~Flag::kSeen;
    if (!Journal::isInside(state) || (state & Flag::kAtGate) != 0) continue;
    waitUntil([&] {
      const Duration patience = theirs.sawFailure ? kPatience : kPatienceWithPeers;
      return (theirs.position.state & ~Flag::kSeen) != state || Clock::now() - start > patience;
    });
  }
}

// A new stream may share its hardware queue with the one that is stuck, so take one that shows it can run. If none
// does, a copy engine has to do.
void Spoiler::chooseStream() {
  const std::span<Flag> probes = station_.ownSignals().probes;
  for (Flag& probe : probes) {
    const FlagAction action{FlagAction::Write, reinterpret_cast<std::byte*>(station_.onDevice(&probe)), Flag::kReady};
    driver().apply(streams_.emplace_back(driver().createStream()).get(), {&action, 1});
    const Clock::time_point deadline = Clock::now() + kPatienceWithQueue;
    waitUntil([&] {
      const auto ran = std::find_if(probes.begin(), probes.end(), [](const Flag& tried) { return tried.isReady(); });
      if (ran != probes.end()) stream_ = streams_[ran - probes.begin()].get();
      return stream_ != nullptr || Clock::now() > deadline;
    });
    if (stream_ != nullptr) return;
  }
  byEngine_ = true;
  stream_ = streams_.emplace_back(driver().createStream()).get();
  for (std::byte& byte : station_.signals.ones) std::atomic_ref(byte).store(std::byte{0xff}, std::memory_order_relaxed);
  // A copy cannot be called off, so first see that one is not held up.
  driver().copyByEngine(stream_, station_.scratch(), 1, station_.signals.ones);
  waitUntil([&] { return driver().idle(stream_); });
}

void Spoiler::fill(const Flag& position, std::uint32_t state) {
  const std::vector<std::span<std::byte>> outputs = station_.journal.outputsAt(state);
  if (outputs.empty()) return;
  const DeviceScope scope(station_.device());
  if (stream_ == nullptr) chooseStream();
  for (const std::span<std::byte> output : outputs) {
    if (byEngine_) {
      fillByEngine(output);
      continue;
    }
    const FillWork work{output.data(), output.size(),
                        reinterpret_cast<const std::uint64_t*>(station_.onDevice(&position)),
                        state | std::uint64_t{position.overrides & ~Flag::kAbandoned} << 32, Flag::kSeen};
    driver().launch(stream_, Kernel::Fill, {std::min(kFillBlocks, station_.blocksFor(output.size(), 1))}, &work);
  }
  waitUntil([&] { return driver().idle(stream_); });
}

void Spoiler::fillByEngine(std::span<std::byte> output) {
  if (output.size() == 1) fail(Status::DeviceError, "a copy engine takes two rows");
  constexpr std::size_t kMostHalfBytes = Signals::kOnesBytes / 2 - kFalseSharingBytes;
  for (std::size_t done = 0; done < output.size() && !gaveUp_;) {
    const std::size_t halfBytes = std::clamp<std::size_t>((output.size() - done) / 2, 1, kMostHalfBytes);
    done = std::min(done + 2 * halfBytes, output.size());
    driver().copyByEngine(stream_, &output[done - 2 * halfBytes], halfBytes, station_.signals.ones);
    deadline_ = Clock::now() + kPatience;
  }
}

void Spoiler::waitUntil(const std::function<bool()>& condition) const {
  Doorbell unused{};
  for (Waiter waiter(unused, true); !condition(); waiter.pause(200us)) {
    if (gaveUp_) fail(Status::DeviceError, "gave up");
  }
}

}  // namespace tutti::gpu
