#include "comm/communicator.h"

#include <algorithm>

#include "base/log.h"

namespace tutti {
namespace {

// Between the built-in reductions and the bitwise ones.
constexpr int kFirstOperatorId = 16;
constexpr int kOperatorIds = 0x7f000000;

struct Ballot {
  std::int32_t color;
  std::int32_t key;
};

const char* pathName(const Layout& layout) {
  constexpr std::array kGpuPaths = {"one shared GPU", "peer GPU memory", "GPUs staging through host memory",
                                    "GPUs paced by the host"};
  return layout.onGpu() ? kGpuPaths.at(static_cast<std::size_t>(layout.gpuPath())) : "host shared memory";
}

}  // namespace

void Communicator::connect(const Seat& seat, const std::atomic<bool>& cancelled) {
  seat_ = seat;
  log::setDevice(device_.number());
  log::announceVersion();
  const Settings settings;
  const std::chrono::seconds timeout(settings.number("TUTTI_INIT_TIMEOUT"));
  auto connection = std::make_shared<Connection>(Invitation{seat.id, seat.rank, seat.ranks, timeout, cancelled},
                                                 [&] { return device_.locate(settings, config_.mostBlocks); });
  memoryUse_ = connection->executor().memoryUse();
  {
    const std::lock_guard lock(mutex_);
    connection_ = std::move(connection);
  }
  open_ = true;
  connected_ = true;
  if (log::enabled(log::Topic::Init) || log::enabled(log::Topic::Alloc)) logConnected();
}

void Communicator::logConnected() const {
  const void* self = this;
  log::info(log::Topic::Init, text("comm {} rank {} uses {}", self, rank(), pathName(connection_->layout())));
  log::info(log::Topic::Alloc, text("comm {} rank {} holds at most {} bytes of device and {} of host memory", self,
                                    rank(), memoryUse_.deviceBytes, memoryUse_.hostBytes));
  log::info(log::Topic::Init, text("comm {} rank {} nranks {} cudaDev {} nvmlDev {} commId {:#x} - Init COMPLETE", self,
                                   rank(), ranks(), device_.number(), device_.realNumber(), seat_.id.name));
}

std::optional<Seat> Communicator::split(int color, int key) {
  const auto words = connection_->commons().exchange(std::bit_cast<std::uint64_t>(Ballot{color, key}), cancelled_);
  Seat seat{.id = seat_.id.child(++descendants_, color), .rank = 0, .ranks = 0};
  if (color == kNoColor) return std::nullopt;
  for (int other = 0; other < ranks(); ++other) {
    const auto ballot = std::bit_cast<Ballot>(words[other]);
    if (ballot.color != color) continue;
    ++seat.ranks;
    if (std::pair(ballot.key, other) < std::pair(key, rank())) ++seat.rank;
  }
  return seat;
}

void Communicator::checkCanFinalize() const {
  requireSettled();
  if (finalized_) fail(Status::InvalidArgument, "the communicator has already been finalized");
}

void Communicator::finalize() {
  open_ = false;
  finalized_ = true;
  if (connection_) connection_->drain(cancelled_);
}

void Communicator::suspend() {
  connection_->drain(cancelled_);
  connection_->leave(Presence::Left, false);
  open_ = false;
  std::shared_ptr<Connection> destroyedOutsideTheLock;
  const std::lock_guard lock(mutex_);
  destroyedOutsideTheLock = std::move(connection_);
}

void Communicator::resume() { connect({seat_.id.child(++descendants_, 0), rank(), ranks()}, cancelled_); }

void Communicator::startInBackground(std::function<std::optional<Error>()> steps) {
  if (background_.joinable()) background_.join();
  state_ = Status::InProgress;
  background_ = startThread("tutti-step", [this, steps = std::move(steps)](const std::stop_token&) {
    const std::optional<Error> failure = steps();
    const std::lock_guard lock(mutex_);
    stepFailure_ = failure;
    state_ = failure ? failure->status() : Status::Success;
  });
}

std::shared_ptr<Connection> Communicator::sharedConnection() const {
  const std::lock_guard lock(mutex_);
  return connection_;
}

void Communicator::sayGoodbye(bool inCall) const {
  if (const auto connection = sharedConnection()) connection->leave(Presence::Left, inCall);
}

void Communicator::interrupt(Presence how, bool inCall) {
  cancelled_ = true;
  if (const auto connection = sharedConnection()) connection->leave(how, inCall);
}

void Communicator::settle() {
  if (background_.joinable()) background_.join();
  if (connection_) connection_->drain(cancelled_);
}

Status Communicator::status() const {
  if (const Status steps = state(); steps != Status::Success) return steps;
  const std::lock_guard lock(mutex_);
  return connection_ ? connection_->commons().health().status() : Status::Success;
}

std::optional<Error> Communicator::failure() const {
  const std::lock_guard lock(mutex_);
  if (connection_ && connection_->commons().health().failed()) return connection_->commons().health().failure();
  return stepFailure_;
}

void Communicator::failUnsettled() const {
  if (const std::optional<Error> error = failure()) throw Error(*error);
  fail(Status::InvalidArgument, "the communicator is not ready: poll ncclCommGetAsyncError until it gives ncclSuccess");
}

void Communicator::failClosed() const {
  fail(Status::InvalidUsage, "the communicator has been {}", finalized_ ? "finalized" : "suspended");
}

int Communicator::addOperator(const PreMulSum& definition) {
  // Numbers are not shared between communicators, so that using the wrong one is caught.
  static std::atomic<std::uint64_t> made = 0;
  const int id = kFirstOperatorId + static_cast<int>(made++ % kOperatorIds);
  operators_[id] = definition;
  return id;
}

const PreMulSum& Communicator::findOperator(int id) const {
  const auto found = operators_.find(id);
  if (found == operators_.end()) {
    fail(Status::InvalidArgument, "reduction op {} is neither built in nor one of this communicator's", id);
  }
  return found->second;
}

void Communicator::removeOperator(int id) {
  if (operators_.erase(id) == 0) fail(Status::InvalidArgument, "reduction op {} was not made on this communicator", id);
}

}  // namespace tutti
