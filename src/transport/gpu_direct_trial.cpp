#include "transport/gpu_direct_trial.h"

#include <algorithm>
#include <future>
#include <map>
#include <mutex>

#include "base/immortal.h"
#include "base/log.h"
#include "base/os/system.h"
#include "base/scope_exit.h"
#include "base/timeouts.h"

namespace tutti::cluster {
namespace {

// Large enough that no transport copies it through a buffer of its own.
constexpr std::size_t kTrialBytes = 256 * kKiB;

struct TrialVerdict {
  std::string whyNot{};      // Empty if the rank may use GPUDirect.
  bool showsDefect = false;  // The NIC accepted GPU memory, so the machine is meant to have GPUDirect.
};

struct KeptVerdict {
  std::mutex mutex;  // Ranks that share the GPU and the NIC wait for one trial. Others run theirs at the same time.
  std::optional<TrialVerdict> verdict;
};

KeptVerdict& keptVerdictFor(const RdmaCandidate& candidate, const Locality& locality) {
  struct Kept {
    std::mutex mutex;
    std::map<std::tuple<std::uint64_t, int, std::string>, KeptVerdict> verdicts;
  };
  auto& kept = immortal<Kept>();
  const std::lock_guard lock(kept.mutex);
  return kept.verdicts[{processToken(), locality.device, candidate.name}];
}

// Sends the first half of `memory` to the second.
TrialVerdict tryTransfer(const RdmaCandidate& candidate, std::span<std::byte> memory,
                         std::unique_ptr<RdmaTransport>& transport) {
  bool isRegistered = false;
  try {
    transport = candidate.open(GpuDirect::Auto);
    if (!transport->isGpuAware()) return {"the transport has no support for GPUs"};
    const std::shared_ptr<void> registration = transport->registerGpuBuffer(memory, true);
    if (!registration) return {"the NIC cannot register GPU memory"};
    isRegistered = true;
    const ScopeExit halt([&] { transport->halt(); });
    // The proxy thread has no GPU current, so a transport that needs one must fail here too.
    std::packaged_task<void()> transfer(
        [&] { transferToSelf(*transport, memory.first(kTrialBytes), memory.last(kTrialBytes)); });
    startThread("tutti-step", [&](const std::stop_token&) { transfer(); }).join();
    transfer.get_future().get();
    return {};
  } catch (const Error& error) {
    return {error.what(), isRegistered};
  }
}

// It throws only the GPU's own errors.
TrialVerdict runTrial(const RdmaCandidate& candidate, const Locality& locality,
                      std::unique_ptr<RdmaTransport>& transport) {
  // The destination starts as the pattern's complement, so that any byte that does not arrive shows.
  std::vector<std::byte> before(2 * kTrialBytes);
  for (std::size_t index = 0; index < kTrialBytes; ++index) {
    before[index] = static_cast<std::byte>(index % 251);
    before[kTrialBytes + index] = ~before[index];
  }
  const std::shared_ptr<void> deviceScope = locality.enterDevice();
  const std::shared_ptr<std::byte> memory = locality.allocateOnGpu(before.size());
  locality.copyByGpu(memory.get(), before);
  if (TrialVerdict verdict = tryTransfer(candidate, {memory.get(), before.size()}, transport); !verdict.whyNot.empty())
    return verdict;

  std::vector<std::byte> arrived(kTrialBytes);
  locality.copyByGpu(arrived.data(), {memory.get() + kTrialBytes, kTrialBytes});
  if (std::ranges::equal(arrived, std::span(before).first(kTrialBytes))) return {};
  return {"a trial transfer delivered wrong bytes", true};
}

// An error of the GPU, such as a lack of memory, says nothing of the NIC. So the next communicator tries again.
TrialVerdict verdictOn(const RdmaCandidate& candidate, const Locality& locality,
                       std::unique_ptr<RdmaTransport>& transport) try {
  if (!candidate.obstacle.empty()) return {candidate.obstacle};
  if (!locality.isNearGpu(candidate.nic)) return {"the NIC is further from the GPU than NCCL_NET_GDR_LEVEL allows"};
  KeptVerdict& kept = keptVerdictFor(candidate, locality);
  const std::lock_guard lock(kept.mutex);
  if (!kept.verdict) kept.verdict = runTrial(candidate, locality, transport);
  return *kept.verdict;
} catch (const Error& error) {
  return {error.what()};
}

}  // namespace

void transferToSelf(RdmaTransport& transport, std::span<std::byte> from, std::span<std::byte> to) {
  const auto endpointOver = [&](net::Socket& socket, bool isOutgoing) {
    if (!socket) fail(Status::SystemError, "cannot make a socket: {}", std::generic_category().message(socket.error()));
    return transport.endpointTo({.peer = 0,
                                 .use = net::Use::Collectives,
                                 .isOutgoing = isOutgoing,
                                 .socket = std::move(socket),
                                 .workerAddress = transport.workerAddress()});
  };
  auto [sendersSocket, receiversSocket] = net::Socket::pair();
  const std::unique_ptr<Endpoint> sender = endpointOver(sendersSocket, true);
  const std::unique_ptr<Endpoint> receiver = endpointOver(receiversSocket, false);

  const Call call{.shape = {from.size(), Collective::Broadcast}};
  int outstanding = 0;
  MessageQueue out(0, 0);
  MessageQueue in(0, 0);
  out.add({&call, MessageHeader::of(call), from.data(), from.size(), true, &outstanding});
  in.add({&call, MessageHeader::of(call), to.data(), to.size(), true, &outstanding});
  for (const Clock::time_point deadline = Clock::now() + timeouts::kGpuDirectTrial; outstanding != 0;) {
    const bool received = !in.empty() && receiver->pull(in);
    const bool sent = !out.empty() && sender->push(out);
    if (received || sent) continue;
    // These throw the transport's own error, if it has had one.
    if (receiver->endedSocket() != nullptr || sender->endedSocket() != nullptr || Clock::now() > deadline)
      fail(Status::SystemError, "a trial transfer did not end within {} s", timeouts::kGpuDirectTrial.count());
    yieldOrSleepBriefly();
  }
}

std::unique_ptr<RdmaTransport> openAfterTrial(const RdmaCandidate& candidate, GpuDirect asked,
                                              const Locality& locality) {
  if (asked != GpuDirect::Auto) return candidate.open(asked);
  std::unique_ptr<RdmaTransport> ofTrial;
  const TrialVerdict verdict = verdictOn(candidate, locality, ofTrial);
  if (!verdict.whyNot.empty()) {
    const std::string message =
        text("GPUDirect is off for GPU {} and {}: {}", locality.device, candidate.name, verdict.whyNot);
    verdict.showsDefect ? log::alertOnce(message) : log::info(log::Topic::Init, message);
  }
  std::unique_ptr<RdmaTransport> transport = candidate.open(verdict.whyNot.empty() ? GpuDirect::Auto : GpuDirect::Off);
  // A plug-in may free GPU memory as it closes. That waits for the program's streams, which may be waiting for a peer
  // that is in this init. So the trial's transport is closed only with the communicator.
  transport->closeLater(std::move(ofTrial));
  return transport;
}

}  // namespace tutti::cluster
