// The addresses at which a process listens. A host cannot know which of its addresses other hosts can reach, so it
// publishes several, and the other end tries them all.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "base/settings/settings.h"

namespace tutti::net {

struct Address {
  std::string text() const;
  bool operator==(const Address&) const = default;

  bool isV6;
  std::array<std::uint8_t, 16> bytes;  // All zero for any address.
};

// Addresses with a common port, packed to fit in an ncclUniqueId.
class AddressList {
 public:
  AddressList() = default;
  // Keeps as many as fit, from the front.
  AddressList(const std::vector<Address>& addresses, std::uint16_t port);

  explicit operator bool() const { return port_ != 0; }
  std::vector<Address> addresses() const;
  std::uint16_t port() const { return port_; }
  // How many did not fit, up to 255.
  int leftOut() const { return leftOut_; }

 private:
  std::uint16_t port_;
  std::uint16_t v6_;  // A bit for each address.
  std::uint8_t count_;
  std::uint8_t leftOut_;
  std::array<std::uint8_t, 80> packed_;
};

// A filter is a comma list of prefixes. A leading ^ excludes, and a leading = asks for whole names.
bool passesFilter(std::string_view name, std::string_view filter);
// This host's addresses that NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY allow, with the likeliest to work first.
std::vector<Address> ownAddresses(const Settings& settings);
// Whether any interface of this host has the address.
bool isOwn(const Address& address);
// The names of the interfaces that have ownAddresses(). Container bridges count only if there is nothing better.
std::vector<std::string> ownInterfaces(const Settings& settings);
// If ownAddresses() do not all fit, each kind of interface, family and interface gets one before any gets a second.
AddressList ownAddressList(const Settings& settings, std::uint16_t port);

struct HostAndPort {
  // Takes `host:port` or `[IPv6 address]:port`.
  HostAndPort(std::string_view setting, std::string_view value);
  AddressList resolve(const Settings& settings) const;

  std::string host;
  std::uint16_t port = 0;
};

}  // namespace tutti::net
