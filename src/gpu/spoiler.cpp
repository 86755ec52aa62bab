#include "gpu/spoiler.h"

#include "base/log.h"

namespace tutti::gpu {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPatience = 500ms;
constexpr int kFillBlocks = 16;

}  // namespace

void Spoiler::keepGoing() {
  const std::lock_guard lock(mutex_);
  if (!thread_.joinable() && !gaveUp_) {
    thread_ = startThread("tutti-spoiler", [this](const std::stop_token& stop) { run(stop); });
  }
  if (gaveUp_ || Clock::now() < deadline_.load()) return;
  log::alert(
      text("rank {}: the GPU would not fill the outputs of the failed calls, so they hold garbage", station_.rank));
  giveUp();
}

void Spoiler::finish() noexcept {
  const Clock::time_point deadline = Clock::now() + kPatience + 100ms;
  while (!gaveUp_ && !station_.journal.allPassed() && Clock::now() < deadline) std::this_thread::sleep_for(100us);
}

void Spoiler::giveUp() noexcept {
  gaveUp_ = true;
  station_.ownSignals().position.release();
  station_.ownSignals().replayPosition.release();
}

void Spoiler::run(const std::stop_token& stop) {
  // A stream that got through just before its gate closed has yet to say so.
  std::this_thread::sleep_for(1ms);
  Doorbell unused{};
  try {
    for (Waiter waiter(unused, true); !stop.stop_requested() && !gaveUp_; waiter.pause(1ms)) {
      for (Flag* position : {&station_.ownSignals().position, &station_.ownSignals().replayPosition}) {
        const std::uint32_t state = position->state;
        if ((state & (Flag::kReady | Flag::kDone)) != Flag::kReady) continue;
        deadline_ = Clock::now() + kPatience;
        fill(*position, state);
        deadline_ = Clock::time_point::max();
        std::uint32_t seen = state | Flag::kSeen;
        std::uint32_t unseen = state & ~Flag::kSeen;
        if (!position->state.compare_exchange_strong(unseen, state | Flag::kDone)) {
          position->state.compare_exchange_strong(seen, state | Flag::kDone);
        }
        waiter.reset();
      }
    }
  } catch (...) {
    deadline_ = Clock::time_point::min();
  }
}

// A new stream may share its hardware queue with the one that is stuck, so take one that shows it can run.
void Spoiler::chooseStream() {
  std::array<Flag, kSpareStreams>& probes = station_.ownSignals().probes;
  for (Flag& probe : probes) {
    const FlagAction action{FlagAction::Write, reinterpret_cast<std::byte*>(station_.onDevice(&probe)), Flag::kReady};
    driver().apply(streams_.emplace_back(driver().createStream()).get(), {&action, 1});
  }
  event_ = driver().createEvent();
  waitUntil([&] {
    for (std::size_t index = 0; index < probes.size(); ++index) {
      if (probes[index].isReady()) stream_ = streams_[index].get();
    }
    return stream_ != nullptr;
  });
}

void Spoiler::fill(const Flag& position, std::uint32_t state) {
  const std::vector<std::span<std::byte>> outputs = station_.journal.outputsAt(position, state);
  if (outputs.empty()) return;
  const DeviceScope scope(station_.device());
  if (stream_ == nullptr) chooseStream();
  for (const std::span<std::byte> output : outputs) {
    const FillWork work{output.data(), output.size(),
                        reinterpret_cast<const std::uint64_t*>(station_.onDevice(&position)), (state & ~Flag::kSeen),
                        Flag::kSeen};
    driver().launch(stream_, Kernel::Fill, {std::min(kFillBlocks, station_.blocksFor(output.size(), 1))}, &work);
  }
  driver().record(stream_, event_, false);
  waitUntil([&] { return driver().finished(event_); });
}

void Spoiler::waitUntil(const std::function<bool()>& condition) const {
  Doorbell unused{};
  for (Waiter waiter(unused, true); !condition(); waiter.pause(200us)) {
    if (gaveUp_) fail(Status::DeviceError, "gave up");
  }
}

}  // namespace tutti::gpu
