#include "rank.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <stdexcept>
#include <thread>
#include <utility>

namespace faults {

using conformance::MemoryKind;

Options& options() {
  static Options chosen;
  return chosen;
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
void sleepFor(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

void fail(const std::string& message) { throw std::runtime_error(message); }
bool contains(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }
std::string rankName(int rank) { return "rank " + std::to_string(rank); }

void checkTrue(bool holds, const char* check) {
  if (!holds) fail(check + std::string(" does not hold"));
}

void checkEqual(int64_t got, int64_t expected, const char* check) {
  if (got != expected) fail(check + (" is " + std::to_string(got)) + ", not " + std::to_string(expected));
}

void checkAtMost(double got, double limit, const char* check) {
  if (got > limit) fail(check + (" is " + std::to_string(got)) + ", above " + std::to_string(limit));
}

void checkContains(const std::string& text, const std::string& part, const char* check) {
  if (!contains(text, part)) fail(check + (" lacks '" + part) + "': " + text);
}

void checkSuccess(ncclResult_t got, const char* check) {
  if (got != ncclSuccess) fail(check + (" gave error " + std::to_string(got)) + ": " + ncclGetLastError(nullptr));
}

Outcome outcomeOf(ncclResult_t result, ncclComm_t comm) {
  Outcome outcome{.result = result};
  if (outcome.failed()) outcome.setText(ncclGetLastError(comm));
  return outcome;
}

Outcome figureOf(double figure) { return {.figure = figure}; }

ncclResult_t stateOf(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = ncclCommGetAsyncError(comm, &state);
  return asked != ncclSuccess ? asked : state;
}

Rank::Rank(conformance::Backend& itsBackend) : backend(itsBackend), stream(backend.createStream()) { reserve(1 << 17); }

Rank::~Rank() {
  reset();
  releaseBuffers();
  backend.destroyStream(stream);
}

void Rank::set(const char* name, const char* value) {
  setenv(name, value, 1);
  variables_.push_back(name);
}

void Rank::reset() {
  ncclCommAbort(std::exchange(second, nullptr));
  abort();
  backend.synchronize(stream);
  for (const char* name : std::exchange(variables_, {})) unsetenv(name);
}

Outcome Rank::join(const ncclUniqueId& id, int ranks, int number) {
  ncclComm_t made = nullptr;
  const ncclResult_t result = ncclCommInitRank(&made, ranks, id, number);
  return adopt(result, made);
}

void Rank::startJoining(const ncclUniqueId& id, int ranks, int number) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const ncclResult_t result = ncclCommInitRankConfig(&comm, ranks, id, number, &config);
  if (result != ncclInProgress) MUST(result);
  index = number;
  size = ranks;
}

Outcome Rank::adopt(ncclResult_t result, ncclComm_t made) {
  if (result != ncclSuccess) return outcomeOf(result);
  destroy();
  comm = made;
  MUST(ncclCommUserRank(comm, &index));
  MUST(ncclCommCount(comm, &size));
  return {};
}

Outcome Rank::shrinkToSurvivors() {
  ncclComm_t made = nullptr;
  const ncclResult_t result = tuttiCommShrinkToSurvivors(comm, &made, nullptr);
  return adopt(result, made);
}

void Rank::destroy() { MUST(ncclCommDestroy(std::exchange(comm, nullptr))); }
void Rank::abort() { MUST(ncclCommAbort(std::exchange(comm, nullptr))); }

void Rank::releaseBuffers() {
  if (send == nullptr) return;
  for (int32_t* buffer : {send, recv}) backend.release(MemoryKind::Device, buffer, staging_.size() * sizeof(int32_t));
}

void Rank::reserve(size_t count) {
  if (count <= staging_.size()) return;
  releaseBuffers();
  staging_.resize(count);
  send = static_cast<int32_t*>(backend.allocate(MemoryKind::Device, count * sizeof(int32_t)));
  recv = static_cast<int32_t*>(backend.allocate(MemoryKind::Device, count * sizeof(int32_t)));
}

void Rank::prepare(size_t count, int salt) {
  reserve(count);
  const int factor = index + 1;
  for (size_t i = 0; i < count; ++i) staging_[i] = factor * pattern(i, salt);
  backend.upload(send, staging_.data(), count * sizeof(int32_t), stream);
  std::fill_n(staging_.begin(), count, kUnwritten);
  backend.upload(recv, staging_.data(), count * sizeof(int32_t), stream);
}

std::span<const int32_t> Rank::read(const int32_t* buffer, size_t count) {
  backend.download(staging_.data(), buffer, count * sizeof(int32_t), stream);
  return {staging_.data(), count};
}

bool Rank::holdsOnly(const int32_t* buffer, size_t count, int32_t value) {
  return std::ranges::all_of(read(buffer, count), [value](int32_t element) { return element == value; });
}

bool Rank::holdsPattern(const int32_t* buffer, size_t count, int factor, int salt) {
  const std::span<const int32_t> got = read(buffer, count);
  int32_t differences = 0;
  for (size_t i = 0; i < count; ++i) differences |= got[i] ^ (factor * pattern(i, salt));
  return differences == 0;
}

void Rank::checkPoisoned(const int32_t* buffer, size_t count, const char* check) {
  const std::span<const int32_t> got = read(buffer, count);
  const auto first = std::ranges::find_if(got, [](int32_t element) { return element != kPoison; });
  if (first == got.end()) return;
  fail(check + (" has poison in only " + std::to_string(std::ranges::count(got, kPoison))) + " of " +
       std::to_string(count) + " elements; element " + std::to_string(first - got.begin()) + " is " +
       (*first == kUnwritten ? "unwritten" : std::to_string(*first)));
}

ncclResult_t Rank::enqueueSum(size_t count, ncclComm_t on) const {
  return ncclAllReduce(send, recv, count, ncclInt32, ncclSum, on, stream);
}

Outcome Rank::finish(ncclResult_t called, ncclComm_t on) const {
  backend.synchronize(stream);
  return outcomeOf(called != ncclSuccess ? called : stateOf(on), on);
}

Outcome Rank::sum(size_t count) {
  prepare(count);
  const Outcome outcome = finish(enqueueSum(count, comm));
  if (!outcome.failed()) CHECK(holdsPattern(recv, count, triangle()));
  return outcome;
}

Outcome Rank::awaitError() const {
  checkTrue(comesTrue([this] { return stateOf(comm) != ncclSuccess; }, kHangSeconds / 2), "that an error comes");
  return outcomeOf(stateOf(comm), comm);
}

std::vector<int> Rank::failedRanks() const {
  std::vector<int> ranks(size);
  int count = -1;
  MUST(tuttiCommGetFailedRanks(comm, ranks.data(), &count));
  ranks.resize(count);
  return ranks;
}

}  // namespace faults
