// Every timeout that decides an outcome: an error, a verdict on a peer, or a choice of protocol. Those that users can
// set are in the table of settings. Poll intervals and tuning, which only affect speed, stay beside their code.
#pragma once

#include <algorithm>
#include <chrono>

namespace tutti::timeouts {

using namespace std::chrono_literals;

// ---- Network connections

// A client that has not finished the handshake by then is dropped, so that it cannot hold a descriptor.
inline constexpr auto kHandshake = 10s;
// The kernel repeats a SYN ever more rarely, and would miss the end of an outage. A new socket starts afresh.
inline constexpr auto kConnectAttempt = 2500ms;
// A link is lost if the packet that was sent after TUTTI_LINK_TIMEOUT is not acknowledged within this.
inline constexpr auto kLastProbe = 500ms;
// A listener that cannot accept, as for lack of descriptors, tries again this often.
inline constexpr auto kAcceptRetry = 50ms;
// The shortage may pass, so it becomes an error for those who wait for a connection only after this long.
inline constexpr auto kAcceptFailure = 20 * kAcceptRetry;
// Each failed try renews that error, so it lapses once a try has been missed.
inline constexpr auto kAcceptErrorLifetime = 2 * kAcceptRetry;

// ---- Bootstrap

// At a port that the user chose, an earlier job may still be closing. So another secret is an error only after this.
inline constexpr auto kWrongSecret = 2s;
// A dynamic relay that has not accepted a host by then is skipped. That only gives its parent one more connection.
inline constexpr auto kRelayAccept = 1s;
inline constexpr auto kRelayHeartbeat = 200ms;
// A relay with no heartbeat for this long is named in stall reports, since ranks may be held up behind it.
inline constexpr auto kRelaySilence = 5 * kRelayHeartbeat;
// How long a job on one host tries to tell the id's maker to stop listening. If it fails, the maker just goes on.
inline constexpr auto kNotifyIdMaker = 1s;
// If the bootstrap root has not said by then which ranks are missing, all those of other hosts are named.
inline constexpr auto kMissingRanksReply = 500ms;
// After a failure a root stays this long, so that ranks that are still starting get the error instead of a timeout.
inline constexpr auto kLateJoin = 1s;
// The local root can name the missing ranks, and its clients cannot. So their own stall report, and their own timeout,
// come this much later than the root's.
inline constexpr auto kLocalRootReport = 2 * kMissingRanksReply;
inline constexpr auto kLocalRootError = kLocalRootReport + kLateJoin;
// A rank that joined just before the init timeout still gets this long to attach to the shared memory.
inline constexpr auto kAttach = 1s;
// How long a bootstrap root that is being destroyed goes on sending the outcome to hosts that are slow to read it.
inline constexpr auto kRootFlush = 5s;

// ---- Monitoring

// Checking a peer takes system calls, and a job can have hundreds of communicators that it is not using. So once a rank
// has made no call for kIdleAfter, the watchdog checks its peers only every kIdleCheck.
constexpr auto kIdleAfter = 1s;
constexpr auto kIdleCheck = 200ms;
// The watchdog writes a heartbeat every 20 ms, even on a busy machine. Without one for this long a process is stopped.
constexpr auto kMissedHeartbeats = 400ms;
// A thread that waits in a call polls after every sleep, so one that has not for several of the longest is stuck.
constexpr auto kWithoutPoll = 400ms;
// A peer that has left may have given a stream all it needs just before. The stream gets this long to take it.
constexpr auto kStreamAwaitsGonePeer = 300ms;
// When a control connection closes, only the ranks on the peer's own host can tell a quiet exit from a death. They get
// time for a few checks to say which it was, and more when they are idle and check rarely.
constexpr auto kVerdictOfPeersHost = 100ms;
constexpr auto kVerdictOfPeersIdleHost = 2 * kIdleCheck + kVerdictOfPeersHost;
// A peer that refuses a later control connection may have left in good order. Gossip gets this long to say so.
constexpr auto kVerdictOfGossip = 500ms;
// A rank that dies or is stopped while it writes a mirror must not hold up the others, so they take the lock from it.
constexpr auto kMirrorLock = 200ms;

// Ctrl-C fails a call that had already waited this long, and that still waits this long afterwards.
constexpr auto kStalledAtInterrupt = 1s;

// How long a status request takes to be answered, and so how often one may be made. Every rank's answer goes to every
// other. In a large job, asking more often would itself cause the wait that prompts the next request.
constexpr std::chrono::milliseconds statusRound(int ranks) {
  return std::clamp<std::chrono::milliseconds>(ranks * 10ms, 100ms, 10s);
}
// A rank that a shrink leaves out counts as out of reach if it has not answered by then. It allows for a request that
// has to wait its turn, and for a lost packet.
constexpr std::chrono::milliseconds quorumAnswer(int ranks) { return 2 * statusRound(ranks) + 800ms; }

// ---- Transports

// Data and gossip take different connections. So a peer's last data may arrive this long after the gossip that it has
// left, and the gossip that explains a mismatched message this long after the message.
inline constexpr auto kLastData = 300ms;
// A data connection that has ended is an error of its own only if no gossip has said why by then. It must be well over
// the time that the RAS agent takes to declare a rank gone.
inline constexpr auto kUnexplainedClose = 4 * std::max(kVerdictOfGossip, kVerdictOfPeersIdleHost);
// The same for an error from UCX or a net plug-in, which usually means that the peer has died.
inline constexpr auto kUnexplainedRdmaError = 1s;
// UCX or a net plug-in is taken to be unusable if it has not reached its own rank by then.
inline constexpr auto kRdmaSelfTest = 10s;
// A rank stages its collectives if the trial of GPUDirect has not ended by then. A working NIC takes milliseconds, and
// the rest leaves time for a failing one's error to be reported.
inline constexpr auto kGpuDirectTrial = kUnexplainedRdmaError + 2s;
// A small send that a net plug-in has not completed by then is waiting for its receiver. Its call returns without it.
inline constexpr auto kEagerSend = 100us;
// How long a leaving rank waits for the plug-in to complete such sends. It then repeats them over TCP.
inline constexpr auto kPluginFlush = 100ms;
// The peer's kernel takes those at once if it has room. By this time an outage shows, which is waited out.
inline constexpr auto kPluginRepeat = 2s;
// A plug-in may call the GPU's driver as it closes a connection, and so wait for the very stream that is to be
// poisoned. After this the closing goes on in the background.
inline constexpr auto kPluginHalt = 200ms;
// The same when the communicator is destroyed. It is longer, since the process may exit next.
inline constexpr auto kPluginClose = 2s;
// How long a leaving rank waits for UCX to confirm its sends. A peer that is stopped or has left never confirms.
inline constexpr auto kUcxFlush = 500ms;
// It then sends a byte over TCP. A peer whose kernel has not acknowledged that by now is behind an outage.
inline constexpr auto kUcxOutageProbe = 100ms;
// How long UCX's requests get to end after a failure, before their endpoint is closed and again after it.
inline constexpr auto kUcxCancel = 100ms;

// ---- Ending and recovering a communicator

// Added to TUTTI_INIT_TIMEOUT for the barriers after bootstrap, since ranks that have all arrived still start devices.
constexpr auto kDeviceStartUp = 2s;
// How long a rank waits for peers to confirm its last calls, which is far longer than gossip takes between hosts. Ranks
// may destroy their communicators in different orders and then wait in vain for each, so Destroy waits less.
constexpr auto kFinalize = 1s;
constexpr auto kDestroy = 200ms;
// How long a rank that aborts, or leaves a failed communicator, tries to tell other hosts. An outage must not hold it.
constexpr auto kAnnounceFailure = 500ms;
// A call or a bootstrap can fail a moment before the death that caused it shows, and the death is the better
// explanation. A bootstrap spans hosts, so it also waits for gossip.
constexpr auto kDeathBehindFailedCall = 100ms;
constexpr auto kDeathBehindFailedBootstrap = 500ms;
// A leaving rank asks the driver whether its streams are idle. No answer by then suggests that a thread holds the
// driver's lock while it waits for one of them.
constexpr auto kDriverQuery = 300ms;
// The driver stops the kernels of a process that has died, and gives no notice of when it has.
constexpr auto kDeadProcessKernels = 250ms;
// How long a failed communicator's end waits for its streams. It covers kDeadProcessKernels and the poisoning.
constexpr auto kPoisonedStreams = kDeadProcessKernels + 350ms;
// How long ncclCommAbort, or exit() in a signal handler, waits for teardown that may be stuck on another thread's lock.
// After that the teardown goes on in the background. It must outlast the wait for a failed call's outputs to be
// poisoned, which is part of it.
constexpr auto kBlockedTeardown = kPoisonedStreams + 50ms;

// ---- Requests

// A wait for sends to the rank itself, or receives from it, is an error after this long. Until then another thread may
// still start the other end.
constexpr auto kUnmatchedSelfTransfer = 1s;
// Callbacks run one at a time. One that has not returned by then may be waiting for the next, so that begins beside it.
constexpr auto kBlockedCallback = 10ms;

// ---- GPU streams

// How long a call waits on the CPU for another thread of its process before its stream waits instead. It outlasts most
// delays of a busy thread, and a program that needs its calls to return loses little.
constexpr auto kSibling = 500ms;
// A late thread's plain cudaMemcpy waits for every blocking stream, so there a waiting stream is likelier to deadlock.
constexpr auto kSiblingOnBlockingStream = 10s;
// Timeouts in a row shorten those two down to this, which threads that run in step still meet.
constexpr auto kLeastForSibling = 1ms;
// A stream's wait for a late peer may be what holds that peer up. After this it is released, and the kernel spins.
constexpr auto kLaunchDelay = 250ms;
// Kernels then launch at once for this long, so a program that needs that loses under a hundredth of its time.
constexpr auto kWithoutLaunchDelay = 120 * kLaunchDelay;
// A spare stream that has not run one write by then is taken to share its hardware queue with a stuck stream.
constexpr auto kSpareStreamProbe = 10ms;
// A kernel of the program's that needs the whole GPU cannot start while the kernel that writes poison stands by.
constexpr auto kPoisonStandBy = 10s;

// --check-streams holds a stream no longer than this, since the program may need it to run before anything else can.
constexpr auto kHeldStream = 100ms;

// ---- Memory

// How long an allocation that has failed waits for peers to unmap freed memory. Their streams must drain first.
constexpr auto kPeersUnmap = 3s;
// A rank that maps much of its peers' memory unmaps it if a peer is this late, since that peer may be out of memory.
constexpr auto kLatePeer = 10ms;
// Unmapping needs an idle GPU, and the program may not let it become so until the call has returned.
constexpr auto kUnmapForLatePeer = 1s;
// A staging buffer that no call has used for this long is freed.
constexpr auto kUnusedStaging = 1s;

// A new IPC mapping fails while freed memory in its place is still mapped. The owner's deferred freer finds the free,
// and then the importer's closes the mapping. Each takes up to one period, and this is three. Then the call fails.
constexpr auto kStaleMapping = 150ms;
// The descriptor server takes one client at a time, so it refuses one that has not said what it wants by then. The
// client connects again.
constexpr auto kFdRequest = 1s;
// The first rank to report a failure may die while it writes the message. After this, another publishes the failure.
constexpr auto kFailureMessage = 200ms;

}  // namespace tutti::timeouts
