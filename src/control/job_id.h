// What is inside an ncclUniqueId. Making one opens nothing, so an id may be dropped, or inherited across a fork.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tutti {

struct JobId {
  static JobId random();
  // The same in every process of this user that passes the same `host:port`.
  static JobId fromAddress(std::string_view address);

  // Fails unless a compatible Tutti made it on this host.
  void check() const;
  // The id of a communicator that descends from this one.
  JobId child(std::string_view occasion) const;

  bool operator==(const JobId&) const = default;

  std::uint32_t magic;
  std::uint32_t protocol;
  std::uint64_t host;
  std::uint64_t name;  // Of the rendezvous socket, which other users can list.
  std::array<std::uint64_t, 2> secret;
};

}  // namespace tutti
