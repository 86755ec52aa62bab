#include "net/address_list.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <map>
#include <memory>
#include <optional>

#include "base/error.h"

namespace tutti::net {
namespace {

constexpr std::size_t kMostAddresses = 16;

std::size_t lengthOf(bool isV6) { return isV6 ? sizeof(in6_addr) : sizeof(in_addr); }

int wantedFamily(const Settings& settings) {
  const std::int64_t choice = settings.number("NCCL_SOCKET_FAMILY");
  return choice == Settings::kUnset ? AF_UNSPEC : choice == 0 ? AF_INET : AF_INET6;
}

std::optional<Address> addressIn(const sockaddr* raw, int family) {
  if (raw == nullptr || (family != AF_UNSPEC && raw->sa_family != family)) return std::nullopt;
  Address address{.isV6 = raw->sa_family == AF_INET6, .bytes = {}};
  if (raw->sa_family == AF_INET) {
    std::memcpy(address.bytes.data(), &reinterpret_cast<const sockaddr_in*>(raw)->sin_addr, sizeof(in_addr));
    return address;
  }
  if (!address.isV6) return std::nullopt;
  const in6_addr& v6 = reinterpret_cast<const sockaddr_in6*>(raw)->sin6_addr;
  // A link-local address needs an interface's number, which means nothing on another host.
  if (IN6_IS_ADDR_LINKLOCAL(&v6)) return std::nullopt;
  std::memcpy(address.bytes.data(), &v6, sizeof v6);
  return address;
}

// How likely an address is to work, best first. HighSpeed is InfiniBand or Slingshot. An address on the loopback
// interface may be the host's routed one, or one that many hosts share.
enum class Tier { HighSpeed, Ordinary, OnLoopbackInterface, Bridge, Loopback };

Tier tierOf(const ifaddrs& interface, const Address& address) {
  if (address.isV6 ? std::memcmp(address.bytes.data(), &in6addr_loopback, sizeof(in6_addr)) == 0
                   : address.bytes[0] == IN_LOOPBACKNET) {
    return Tier::Loopback;
  }
  if ((interface.ifa_flags & IFF_LOOPBACK) != 0) return Tier::OnLoopbackInterface;
  if (passesFilter(interface.ifa_name, "docker,virbr,br-,veth,cni,lxc,podman")) return Tier::Bridge;
  return passesFilter(interface.ifa_name, "ib,hsn") ? Tier::HighSpeed : Tier::Ordinary;
}

struct Candidate {
  using Kind = std::pair<Tier, bool>;
  Kind kind() const { return {tier, address.isV6}; }

  Address address;
  Tier tier;
  std::string interface;
};

using Interfaces = std::unique_ptr<ifaddrs, void (*)(ifaddrs*)>;

Interfaces listInterfaces() {
  ifaddrs* first = nullptr;
  checkSystem(getifaddrs(&first), "list the network interfaces");
  return {first, freeifaddrs};
}

// The likeliest to work come first.
std::vector<Candidate> ownCandidates(const Settings& settings) {
  const Interfaces list = listInterfaces();
  const std::string filter = settings.value("NCCL_SOCKET_IFNAME");
  const int family = wantedFamily(settings);
  std::vector<Candidate> found;
  std::string seen;
  for (const ifaddrs* interface = list.get(); interface != nullptr; interface = interface->ifa_next) {
    const std::optional<Address> any = addressIn(interface->ifa_addr, AF_UNSPEC);
    if (!any || (interface->ifa_flags & IFF_UP) == 0) continue;
    const std::string label = interface->ifa_name;  // An alias's is such as eth0:1.
    seen += text("{}{} {}", seen.empty() ? "" : ", ", label, any->text());
    if ((filter.empty() || passesFilter(label, filter)) && addressIn(interface->ifa_addr, family)) {
      found.push_back({*any, tierOf(*interface, *any), label.substr(0, label.find(':'))});
    }
  }
  if (found.empty()) {
    fail(Status::SystemError, "no network interface fits NCCL_SOCKET_IFNAME='{}' and NCCL_SOCKET_FAMILY='{}'; {}",
         filter, settings.value("NCCL_SOCKET_FAMILY"), seen.empty() ? "none is up" : "there are " + seen);
  }
  std::ranges::stable_sort(found, {}, &Candidate::kind);
  // A peer that can reach the loopback address is on this host, and so can reach any other address too.
  if (found[0].tier != Tier::Loopback) {
    std::erase_if(found, [](const Candidate& candidate) { return candidate.tier == Tier::Loopback; });
  }
  return found;
}

template <class Value>
std::vector<Value> distinct(const std::vector<Candidate>& candidates, Value Candidate::*member) {
  std::vector<Value> values;
  for (const Candidate& candidate : candidates) {
    if (std::ranges::count(values, candidate.*member) == 0) values.push_back(candidate.*member);
  }
  return values;
}

// Every kind gets a turn before any has a second, and every interface likewise.
std::vector<Candidate> roundRobin(const std::vector<Candidate>& candidates) {
  std::map<std::pair<Candidate::Kind, std::string>, int> earlierOnInterface;
  std::map<std::pair<Candidate::Kind, int>, int> earlierInRound;
  std::multimap<std::pair<int, int>, Candidate> byTurn;
  for (const Candidate& candidate : candidates) {
    const int round = earlierOnInterface[{candidate.kind(), candidate.interface}]++;
    byTurn.emplace(std::pair(round, earlierInRound[{candidate.kind(), round}]++), candidate);
  }
  std::vector<Candidate> ordered;
  ordered.reserve(byTurn.size());
  for (const auto& [turn, candidate] : byTurn) ordered.push_back(candidate);
  return ordered;
}

}  // namespace

bool passesFilter(std::string_view name, std::string_view filter) {
  const bool excludes = filter.starts_with('^');
  filter.remove_prefix(excludes ? 1 : 0);
  const bool exact = filter.starts_with('=');
  filter.remove_prefix(exact ? 1 : 0);
  const auto patterns = split(filter, ',');
  return excludes != std::any_of(patterns.begin(), patterns.end(), [&](std::string_view pattern) {
           return exact ? name == pattern : name.starts_with(pattern);
         });
}

std::string Address::text() const {
  std::array<char, INET6_ADDRSTRLEN> digits{};
  inet_ntop(isV6 ? AF_INET6 : AF_INET, bytes.data(), digits.data(), digits.size());
  return isV6 ? tutti::text("[{}]", digits.data()) : digits.data();
}

AddressList::AddressList(const std::vector<Address>& addresses, std::uint16_t port)
    : port_(port), v6_(0), count_(0), leftOut_(0), packed_{} {
  std::size_t used = 0;
  for (const Address& address : addresses) {
    if (count_ == kMostAddresses || used + lengthOf(address.isV6) > packed_.size()) continue;
    std::copy_n(address.bytes.begin(), lengthOf(address.isV6), &packed_[used]);
    used += lengthOf(address.isV6);
    v6_ |= (address.isV6 ? 1U : 0U) << count_++;
  }
  leftOut_ = static_cast<std::uint8_t>(std::min<std::size_t>(addresses.size() - count_, UINT8_MAX));
}

std::vector<Address> AddressList::addresses() const {
  std::vector<Address> unpacked;
  for (std::size_t used = 0; unpacked.size() < std::min<std::size_t>(count_, kMostAddresses);) {
    Address address{.isV6 = (v6_ >> unpacked.size() & 1) != 0, .bytes = {}};
    if (used + lengthOf(address.isV6) > packed_.size()) break;
    std::copy_n(&packed_[used], lengthOf(address.isV6), address.bytes.begin());
    used += lengthOf(address.isV6);
    unpacked.push_back(address);
  }
  return unpacked;
}

std::vector<Address> ownAddresses(const Settings& settings) {
  return distinct(ownCandidates(settings), &Candidate::address);
}

bool isOwn(const Address& address) {
  const Interfaces list = listInterfaces();
  for (const ifaddrs* interface = list.get(); interface != nullptr; interface = interface->ifa_next) {
    if (addressIn(interface->ifa_addr, AF_UNSPEC) == address) return true;
  }
  return false;
}

std::vector<std::string> ownInterfaces(const Settings& settings) {
  std::vector<Candidate> candidates = ownCandidates(settings);
  if (candidates[0].tier < Tier::Bridge) {
    std::erase_if(candidates, [](const Candidate& candidate) { return candidate.tier == Tier::Bridge; });
  }
  return distinct(candidates, &Candidate::interface);
}

AddressList ownAddressList(const Settings& settings, std::uint16_t port) {
  const std::vector<Candidate> candidates = ownCandidates(settings);
  const std::vector<Address> chosen =
      AddressList(distinct(roundRobin(candidates), &Candidate::address), port).addresses();
  std::vector<Address> addresses = distinct(candidates, &Candidate::address);
  std::stable_partition(addresses.begin(), addresses.end(),
                        [&](const Address& one) { return std::ranges::count(chosen, one) != 0; });
  return {addresses, port};
}

HostAndPort::HostAndPort(std::string_view setting, std::string_view value) {
  const std::size_t colon = value.rfind(':');
  const char* end = value.data() + value.size();
  if (colon == 0 || colon == std::string_view::npos || std::from_chars(&value[colon] + 1, end, port).ptr != end ||
      port == 0) {
    fail(Status::InvalidArgument, "{}={} is not host:port", setting, value);
  }
  const bool bracketed = value[0] == '[' && value[colon - 1] == ']';
  host = bracketed ? value.substr(1, colon - 2) : value.substr(0, colon);
}

AddressList HostAndPort::resolve(const Settings& settings) const {
  addrinfo hints{};
  hints.ai_family = wantedFamily(settings);
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first); error != 0) {
    fail(Status::SystemError, "cannot find the host {}: {}", host, gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> list(first, freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    if (const auto address = addressIn(entry->ai_addr, AF_UNSPEC)) addresses.push_back(*address);
  }
  return {addresses, port};
}

}  // namespace tutti::net
