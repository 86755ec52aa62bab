// The bootstrap within a host.
//
// Every rank tries to listen on one Unix socket, whose name comes from the id. The one that succeeds is the local root,
// and the others connect to it as its clients:
//
//   client -> root   Hello
//   root -> client   HelloReply
//   root -> client   LocalResult, once all ranks of all hosts have joined or one has failed; then the shared memory
//   client -> root   ErrorRecord: whether it could attach to that memory
//
// Invariant: a rank's death is always visible, through its socket until it has attached, and from then on through its
// lock on the shared memory. A rank that fails early still sends a Hello, so that the others get its error.
#pragma once

#include <cstring>

#include "base/os/local_socket.h"
#include "bootstrap/local_bootstrap.h"
#include "bootstrap/relays.h"

namespace tutti {

inline constexpr Duration kLocalPollInterval = std::chrono::milliseconds(10);

// An Error, or none, in a form that can be sent.
struct ErrorRecord {
  ErrorRecord() = default;
  explicit ErrorRecord(const Error& error) : status(error.status()) {
    std::string_view(error.what()).copy(message.data(), message.size() - 1);
  }
  bool failed() const { return status != Status::Success; }
  Error error() const { return {status, std::string(message.data(), strnlen(message.data(), message.size()))}; }

  Status status = Status::Success;
  std::array<char, 500> message{};
};

struct Hello {
  JobId id;
  std::array<JobId, kMostRelays> relays{};
  std::size_t relayCount;
  bool madeTheId;
  int rank;
  int ranks;
  PeerInfo peerInfo{};
  ErrorRecord outcome{};
  ErrorRecord deferredError{};
};

struct HelloReply {
  int rootRank;
};

struct LocalResult {
  ErrorRecord outcome;
  std::uint64_t memoryKey = 0;  // Lets the ranks of one process share one mapping.
  bool isFinal = true;          // If false, it only says that the root has made the stall report.
};

BootstrapResult runLocalRoot(const InitArgs& initArgs, LocalSocket listener, const Hello& own,
                             const SizeForExecutors& executorBytes);
// Gives nothing if the root closed its listener without replying, in which case the rank should try again.
std::optional<RankControl> runLocalClient(const InitArgs& initArgs, const LocalSocket& root, const Hello& own);
RankControl attachRank(std::shared_ptr<SharedMemory> memory, const InitArgs& initArgs);

}  // namespace tutti
