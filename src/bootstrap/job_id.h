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
  // Who convenes the hosts of its ranks.
  enum class Kind : std::uint8_t {
    Local,         // Nobody: they are all on one.
    Issued,        // The process that made it, from that moment.
    Fixed,         // Rank 0, at a port that the user chose, once it has come.
    Derived,       // A rank of the parent communicator, once it has come.
    Unheard,       // Nobody: the process that made it could not listen.
    Keyless,       // Nobody: rank 0 was to, but there is no secret for other hosts to prove.
    DynamicRelay,  // A host that came earlier, in place of another bootstrap root. It is never in an ncclUniqueId.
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
  // The id under which ranks go on once they have met. Two jobs can meet under the same id one after the other, and so
  // can two communicators of one job. Since the ids of splits are derived from this one, it takes in a random number
  // that only these ranks share. A fixed id also exchanges the user's secret for one of the job's own.
  JobId afterBootstrap(std::uint64_t nonce) const;
  JobId renamed(std::string_view purpose) const;
  // The id of a communicator that descends from this one, for ranks on one host.
  JobId child(std::string_view purpose) const;
  JobId withRootAt(Kind how, const net::AddressList& where) const;
  // `why` is Unheard or Keyless.
  JobId confined(Kind why, std::string_view cause) const;
  bool isLocal() const { return kind == Kind::Local || kind == Kind::Unheard || kind == Kind::Keyless; }
  // Why ranks on other hosts cannot use it, if it was meant for them.
  std::optional<Error> deferredError() const;
  // Looks up again a name that was unknown when the id was made. Fails if it still is.
  void findAddresses();
  bool isSameJob(const JobId& other) const { return name == other.name && secret == other.secret; }

  std::uint32_t magic;
  std::uint32_t protocol;
  std::uint64_t host;  // Where it was made. For a fixed one, the name that the user gave rank 0's host.
  std::uint64_t name;  // It names sockets, which other users can list.
  net::Secret secret;
  net::AddressList addressList;
  Kind kind;
};

}  // namespace tutti
