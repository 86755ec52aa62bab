#include "monitor/liveness.h"

#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>

#include "base/shared_by_key.h"

namespace tutti {
namespace {

// Each costs a descriptor, which all of a process's communicators share.
constexpr int kMostProcessHandles = 64;

// The answer to PIDFD_GET_INFO, which Debian 12's headers lack.
struct ProcessInfo {
  static constexpr std::uint64_t kExit = 1U << 3;

  std::uint64_t mask = kExit;
  std::array<std::uint32_t, 13> others{};
  std::int32_t waitStatus = 0;
};

// Known from Linux 6.15, once the process has been reaped.
std::optional<int> statusOfReaped(const FileDescriptor& process) {
  ProcessInfo info;
  const bool known = ioctl(process.get(), _IOWR(0xFF, 11, ProcessInfo), &info) == 0 && (info.mask & info.kExit) != 0;
  return known ? std::optional(info.waitStatus) : std::nullopt;
}

// The last field, until the process is reaped.
std::optional<int> statusOfExiting(int pid) {
  std::string line;
  std::getline(std::ifstream(text("/proc/{}/stat", pid)), line);
  return line.empty() ? std::nullopt : std::optional(line.ends_with(" 0") ? 0 : 1);
}

}  // namespace

Liveness::Liveness(const RankControl& control) : control_(control), processes_(control.rankCount()) {
  const PeerInfo& own = control.peerInfos[control.rank()];
  for (int distance = 1; distance < std::min(control.rankCount(), kMostProcessHandles + 1); ++distance) {
    const int peer = (control.rank() + distance) % control.rankCount();
    const PeerInfo& peerInfo = control.peerInfos[peer];
    if (control.isRemote(peer) || peerInfo.process == own.process || peerInfo.pidNamespace != own.pidNamespace)
      continue;
    processes_[peer] = sharedByKey<FileDescriptor>(peerInfo.process, [&] {
      return std::make_shared<FileDescriptor>(
          FileDescriptor(static_cast<int>(syscall(SYS_pidfd_open, peerInfo.pid, 0))));
    });
  }
}

bool Liveness::exitedCleanly(int peer) const {
  if (!processes_[peer]) return false;
  const std::optional<int> early = statusOfExiting(control_.peerInfos[peer].pid);
  const std::optional<int> late = statusOfReaped(*processes_[peer]);
  return (late ? late : early) == 0;
}

void Liveness::check(int peer) const {
  RankRecord& theirs = control_.ranks[peer];
  Presence presence = theirs.presence;
  const PeerInfo& peerInfo = control_.peerInfos[peer];
  if (presence == Presence::Joining || isGone(presence) ||
      peerInfo.process == control_.peerInfos[control_.rank()].process)
    return;
  if (control_.isRemote(peer) || control_.memory().lockedByAnother(peer)) return;
  // _exit(0) skips the exit handlers, through which a process says that it is leaving.
  const bool left = theirs.inCall == 0 && exitedCleanly(peer);
  if (left && peerInfo.onGpu && !isGone(theirs.presence)) theirs.leftUnannounced = true;
  theirs.presence.compare_exchange_strong(presence, left ? Presence::Left : Presence::Died);
}

}  // namespace tutti
