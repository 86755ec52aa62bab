#include "net/listener.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <list>
#include <map>
#include <mutex>

#include "base/log.h"
#include "base/shared_by_key.h"
#include "net/handshake.h"

namespace tutti::net {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostUnproven = 64;
constexpr Duration kTimeToProve = 10s;
constexpr Duration kPauseWhenExhausted = 50ms;
constexpr int kFaultsBeforeReporting = 20;

struct PortRange {
  std::uint16_t first = 0;
  std::uint16_t last = 0;
};

PortRange allowedPorts(const Settings& settings) {
  const std::string value = settings.value("TUTTI_PORT_RANGE");
  PortRange range;
  if (value.empty()) return range;
  const char* const end = value.data() + value.size();
  const char* rest = std::from_chars(value.data(), end, range.first).ptr;
  range.last = rest == end ? range.first : 0;
  if (rest != end && *rest == '-') rest = std::from_chars(rest + 1, end, range.last).ptr;
  if (rest != end || range.first == 0 || range.last < range.first) {
    fail(Status::InvalidArgument, "TUTTI_PORT_RANGE={} is not FIRST-LAST, with ports from 1 to 65535", value);
  }
  return range;
}

// On the same port at every address, or else gives the reason in the last socket.
std::vector<Socket> listenAt(const std::vector<Address>& addresses, std::uint16_t port, LinkTimeout timeout) {
  std::vector<Socket> listeners;
  for (const Address& address : addresses) {
    Socket& listener = listeners.emplace_back(Socket::listen(address, port, timeout));
    if (listener.error() == EAFNOSUPPORT && address.bytes == Address{}.bytes)
      listener = Socket::listen({}, port, timeout);
    if (!listener.ended()) {
      port = listener.port();
    } else if (listener.error() == EADDRNOTAVAIL && listeners.size() > 1) {
      listeners.pop_back();  // Not this host's, or an IPv6 address that is too new to use.
    } else {
      break;
    }
  }
  return listeners;
}

std::vector<Socket> listenWithin(const std::vector<Address>& addresses, PortRange range, LinkTimeout timeout) {
  constexpr unsigned kTriesAtAnyPort = 8;
  const unsigned ports = range.last - range.first + 1U;
  int error = EADDRINUSE;
  for (unsigned tried = 0; error == EADDRINUSE && tried < (range.first == 0 ? kTriesAtAnyPort : ports); ++tried) {
    std::vector<Socket> listeners =
        listenAt(addresses, static_cast<std::uint16_t>(range.first + tried % ports), timeout);
    if (!listeners.back().ended()) return listeners;
    error = listeners.back().error();
  }
  const std::string where = range.first == 0 ? "any port"
                            : ports == 1     ? text("port {}", range.first)
                                         : text("any port from {} to {} (TUTTI_PORT_RANGE)", range.first, range.last);
  fail(Status::SystemError, "cannot listen on {}: {}", where, std::generic_category().message(error));
}

}  // namespace

class Service::Listener {
 public:
  Listener(const Settings& settings, const AddressList& fixed) {
    const std::uint16_t fixedPort = fixed.port();
    std::vector<Address> allowed = ownAddresses(settings);
    for (const Address& named : fixed.addresses()) {
      if (std::count(allowed.begin(), allowed.end(), named) == 0 && named.bytes != Address{}.bytes)
        allowed.push_back(named);
    }
    const bool confined = !settings.value("NCCL_SOCKET_IFNAME").empty();
    const Address any{.isV6 = settings.number("NCCL_SOCKET_FAMILY") != 0, .bytes = {}};
    listeners_ = listenWithin(confined ? allowed : std::vector{any},
                              fixedPort != 0 ? PortRange{fixedPort, fixedPort} : allowedPorts(settings),
                              LinkTimeout::from(settings));
    addressList_ = ownAddressList(settings, listeners_[0].port());
  }

  const AddressList& addressList() const { return addressList_; }

  void add(const Service& service) {
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) {
      thread_ = startThread("tutti-listener", [this](const std::stop_token& stop) { run(stop); });
      // Programs fork once they have an id. Under a sanitizer the child would hang if this thread were then allocating.
      settled_.wait(false);
    }
    services_.emplace(service.secretLabel_, &service);
  }

  void remove(const Service& service) {
    const std::lock_guard lock(mutex_);
    const auto [first, end] = services_.equal_range(service.secretLabel_);
    services_.erase(std::find_if(first, end, [&](const auto& entry) { return entry.second == &service; }));
  }

 private:
  struct Caller {
    FrameSocket line;
    Challenge challenge = Challenge::fresh();
    Clock::time_point deadline = Clock::now() + kTimeToProve;
    FixedSizeReader<Response> response{};
    std::optional<Response> proof{};
  };

  void run(const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { eventFd_.signal(); });
    Poller poller;
    while (!stop.stop_requested()) {
      try {
        poller.add(eventFd_.descriptor());
        for (const Socket& listener : listeners_) poller.add(listener.descriptor());
        for (const Caller& caller : callers_) caller.line.watch(poller);
        settle();
        poller.wait(callers_.empty() ? 1h : 1s);
        callers_.remove_if([&](Caller& caller) {
          return (poller.mayBeReady(caller.line.socket().descriptor()) && hear(caller)) ||
                 (!caller.proof && Clock::now() > caller.deadline);
        });
        for (const Socket& listener : listeners_) {
          if (poller.mayBeReady(listener.descriptor())) takeCaller(listener);
        }
      } catch (const std::exception&) {
        settle();
        reportFault(currentError());
      }
    }
  }

  void settle() {
    if (!settled_.exchange(true)) settled_.notify_one();
  }

  // One at a time, so that those already here are heard before a crowd pushes them out.
  void takeCaller(const Socket& listener) {
    const auto isUnproven = [](const Caller& caller) { return !caller.proof; };
    const auto oldest = std::find_if(callers_.begin(), callers_.end(), isUnproven);
    Socket socket = listener.accept();
    const bool exhausted = socket.error() == EMFILE || socket.error() == ENFILE;
    if (exhausted && oldest == callers_.end())
      fail(Status::SystemError, "cannot accept a connection: too many open files");
    const auto unproven = static_cast<std::size_t>(std::count_if(oldest, callers_.end(), isUnproven));
    if (exhausted || (socket && unproven == kMostUnproven)) callers_.erase(oldest);
    if (!socket) return;
    faults_ = 0;
    Caller& caller = callers_.emplace_back(Caller{FrameSocket(std::move(socket))});
    caller.line.socket().write(&caller.challenge, sizeof caller.challenge);
  }

  // Returns true when it is through with the caller.
  bool hear(Caller& caller) {
    if (!caller.proof) {
      const Response* response = caller.response.readFrom(caller.line.socket());
      return response != nullptr ? !check(caller, *response) : caller.line.socket().ended();
    }
    try {
      std::optional<Frame> frame = caller.line.receiveExactly();
      if (!frame) return caller.line.ended();
      const std::lock_guard lock(mutex_);
      if (const Service* service = roomFor(*caller.proof))
        service->hooks_.admit(std::move(caller.line), *std::move(frame));
    } catch (const std::exception&) {  // Hanging up tells the caller.
    }
    return true;
  }

  bool check(Caller& caller, const Response& response) {
    const std::lock_guard lock(mutex_);
    const auto found = services_.find(response.secretLabel);
    Signature confirmation{};
    if (found != services_.end() && response.proves(caller.challenge, found->second->secret_)) {
      if (roomFor(response) != nullptr) caller.proof = response;
      confirmation = response.confirmation(caller.challenge, found->second->secret_, caller.proof.has_value());
    }
    caller.line.socket().write(&confirmation, sizeof confirmation);
    return caller.proof.has_value();
  }

  const Service* roomFor(const Response& response) const {
    const auto [first, end] = services_.equal_range(response.secretLabel);
    const auto found =
        std::find_if(first, end, [&](const auto& entry) { return entry.second->number_ == response.service; });
    return found != end ? found->second : nullptr;
  }

  void reportFault(const Error& error) {
    std::this_thread::sleep_for(kPauseWhenExhausted);
    if (++faults_ < kFaultsBeforeReporting) return;
    // The rooms may have nobody to tell, since those concerned are the ones kept out.
    if (faults_ == kFaultsBeforeReporting) log::alert(text("port {}: {}", addressList_.port(), error.what()));
    const std::lock_guard lock(mutex_);
    for (const auto& [label, service] : services_) service->hooks_.onFault(error);
  }

  std::vector<Socket> listeners_;
  AddressList addressList_{};
  EventFd eventFd_;
  std::list<Caller> callers_;
  int faults_ = 0;  // Since a caller was last taken.
  std::mutex mutex_;
  std::multimap<std::uint64_t, const Service*> services_;  // By the label of the secret.
  std::atomic<bool> settled_ = false;
  std::jthread thread_;
};

Service::Service(const Settings& settings, const AddressList& fixed, const Secret& secret, std::uint64_t number,
                 Hooks hooks)
    : secret_(secret), secretLabel_(secret.label()), number_(number), hooks_(std::move(hooks)) {
  const std::string kind = text("{} {} {} {} {} {}", networkToken(), fixed.port(), settings.value("TUTTI_PORT_RANGE"),
                                settings.value("NCCL_SOCKET_IFNAME"), settings.value("NCCL_SOCKET_FAMILY"),
                                settings.value("TUTTI_LINK_TIMEOUT"));
  listener_ = sharedByKey<Listener>(hashText(kind), [&] { return std::make_shared<Listener>(settings, fixed); });
  listener_->add(*this);
}

Service::Service(const Service& neighbour, std::uint64_t number, Hooks hooks)
    : secret_(neighbour.secret_),
      secretLabel_(neighbour.secretLabel_),
      number_(number),
      hooks_(std::move(hooks)),
      listener_(neighbour.listener_) {
  listener_->add(*this);
}

Service::~Service() { listener_->remove(*this); }

const AddressList& Service::addressList() const { return listener_->addressList(); }

}  // namespace tutti::net
