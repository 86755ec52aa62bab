#include "cluster/executor.h"

#include "cluster/engine.h"

namespace tutti::cluster {
namespace {

class ClusterExecutor final : public Executor {
 public:
  ClusterExecutor(const Membership& member, const Rings& rings, const Liaison& liaison)
      : memory_(member.memory), engine_(member, rings, liaison) {
    if (liaison.switchboard != nullptr) engine_.runOneSidedBy(oneSided_.emplace(member, liaison));
  }

  void begin(std::span<Call> calls) override { engine_.loadOnHost(calls); }

  Progress advance(Duration stalled) override {
    const bool moved = engine_.advance();
    if (engine_.done()) return Progress::Done;
    if (!moved && stalled != Duration::zero()) engine_.whileBlocked();
    return moved ? Progress::Moved : Progress::Blocked;
  }

  std::function<Progress()> beginApart(const Call& transfer) override {
    const auto journey = std::make_shared<Journey>();
    engine_.startApart(*journey, transfer);
    return [this, journey] {
      if (engine_.advanceApart(*journey)) return journey->done() ? Progress::Done : Progress::Moved;
      engine_.whileBlocked();
      return Progress::Blocked;
    };
  }

  void abandon() noexcept override {
    engine_.abandon();
    if (oneSided_) oneSided_->abandon();
  }

  StreamPosition inspect() override { return oneSided_ ? oneSided_->position() : StreamPosition{}; }
  std::shared_ptr<void> openToPuts(std::span<std::byte> window) override {
    return oneSided_ ? oneSided_->porter().open(window) : nullptr;
  }
  void flush() noexcept override { engine_.flush(); }
  MemoryUse memoryUse() const override { return {.hostBytes = engine_.hostBytes()}; }

 private:
  std::shared_ptr<std::byte> memory_;
  Engine engine_;
  std::optional<OneSided> oneSided_;  // Only with several hosts.
};

}  // namespace

std::size_t sharedBytes(const Layout& layout, int rank) {
  Carver carver;
  carveRings(carver, layout, rank);
  return carver.used();
}

std::unique_ptr<Executor> makeExecutor(const Membership& member, const Liaison& liaison) {
  Carver carver(member.memory.get());
  return std::make_unique<ClusterExecutor>(member, carveRings(carver, member.layout, member.rank), liaison);
}

}  // namespace tutti::cluster
