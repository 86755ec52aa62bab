// What is inside an ncclUniqueId.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/error.h"
#include "net/address_list.h"
#include "net/secret.h"

namespace tutti {

struct JobId {
  // Who runs the bootstrap root.
  enum class Kind : std::uint8_t {
    Local,         // Nobody: all ranks are on one host.
    Issued,        // The process that called ncclGetUniqueId, from that moment.
    Fixed,         // Rank 0, from its init, at the address in NCCL_COMM_ID or from a launcher.
    Derived,       // A rank of the parent communicator, once it enters the split or shrink.
    NoListener,    // Nobody: the process that made it could not listen.
    NoSecret,      // Nobody: it would be Fixed, but there is no secret for other hosts to prove.
    DynamicRelay,  // A host that joined earlier. Such an id is never in an ncclUniqueId.
  };

  // For ranks that are all on this host. It opens nothing.
  static JobId random();
  // The same in every process that passes the same `host:port` and has the same TUTTI_SECRET or key file. With neither,
  // it is good only on this host, or fails if that is known not to be enough.
  static JobId fromAddress(std::string_view address, bool spansHosts = false);

  // The secret of a fixed id is the user's, and outlives the job. So a program, which may pass an id in the clear, gets
  // it without.
  JobId forProgram() const;
  JobId fromProgram() const;  // Fails unless a compatible Tutti made it.
  // The id that a communicator keeps after its bootstrap, and from which those of its splits are derived. Two jobs can
  // use the same id one after the other, and so can two communicators of one job, so this mixes in a random number that
  // only these ranks share. A fixed id also exchanges the user's secret for one of the job's own.
  JobId afterBootstrap(std::uint64_t nonce) const;
  JobId renamed(std::string_view purpose) const;
  // The id of a communicator that descends from this one, for ranks on one host.
  JobId child(std::string_view purpose) const;
  JobId withRootAt(Kind how, const net::AddressList& where) const;
  // An id that was meant for several hosts but works on only one. `why` is NoListener or NoSecret.
  JobId localOnly(Kind why, std::string_view cause) const;
  bool isLocal() const { return kind == Kind::Local || kind == Kind::NoListener || kind == Kind::NoSecret; }
  // Why ranks on other hosts cannot use it, if it was meant for them.
  std::optional<Error> deferredError() const;
  // Looks up again a name that was unknown when the id was made. Fails if it still is.
  void findAddresses();
  bool isSameJob(const JobId& other) const { return name == other.name && secret == other.secret; }

  std::uint32_t magic;
  std::uint32_t protocol;
  std::uint64_t host;  // A hash that identifies the root's host, or 0 for none. A fixed id hashes its name.
  std::uint64_t name;  // Public: it is the service number, and goes into the names of Unix sockets.
  net::Secret secret;
  net::AddressList addressList;
  Kind kind;
};

}  // namespace tutti
