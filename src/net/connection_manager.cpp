#include "net/connection_manager.h"

#include <sys/epoll.h>

#include "base/log.h"
#include "base/timeouts.h"

namespace tutti::net {
namespace {

// A Request holds a ConnectRequest and the rank's RDMA worker address. A Reply holds whether the connection stays
// encrypted, and the other worker address.
enum class ConnectMessage { Request, Reply };

struct ConnectRequest {
  std::uint64_t loopbackNetwork;  // The networkToken() if the connection seems not to leave it, and otherwise 0.
  int rank;
  std::uint16_t stripe;
  Use use;
  Encryption encryption;
};

// A rank that is sending to more peers than this already has a flow to each.
constexpr int kMostStripedPeers = 8;
// About what one rank can encrypt and send. A slower link only has more in flight than it needs.
constexpr double kFastestLinkBytesPerSecond = 1.25e9;
constexpr std::size_t kMostBytesInFlight = 64 * kMiB;

}  // namespace

ConnectionManager::ConnectionManager(const Settings& settings, const Secret& secret, int rank,
                                     std::span<ConnectHandle> directory, Doorbell& bell,
                                     std::function<std::string(int)> hostOf)
    : credentials_(Credentials::pinned(secret)),
      encryption_(askedEncryption(settings)),
      stripes_(static_cast<int>(settings.number("TUTTI_TCP_CONNECTIONS"))),
      rank_(rank),
      directory_(directory),
      bell_(bell),
      hostOf_(std::move(hostOf)),
      timeout_(LinkTimeout::from(settings)),
      awaited_(checkSystem(epoll_create1(EPOLL_CLOEXEC), "create an epoll set")),
      service_(settings, {}, credentials_, directory[rank].service = randomWord(),
               {[this](FrameSocket frames, Frame first) { accept(std::move(frames), std::move(first)); },
                [this](const Error& error) {
                  const std::lock_guard lock(mutex_);
                  fault_ = error;
                  faultTime_ = Clock::now();
                }}) {
  directory[rank].addressList = service_.addressList();
  directory[rank].encryption = encryption_;
  directory[rank].network = network_;
  log::info(log::Topic::Init, encryption_ == Encryption::Off ? "Data over TCP is not encrypted, since TUTTI_ENCRYPT=0"
                              : encryption_ == Encryption::Auto
                                  ? "Data over TCP is encrypted with TLS 1.3, except on the loopback interface"
                                  : "Data over TCP is encrypted with TLS 1.3");
  raiseDescriptorLimit();  // An all-to-all takes one for each peer.
}

void ConnectionManager::offerRdma(std::string_view name, int nic, std::string workerAddress, bool isGpuAware) {
  log::info(log::Topic::Init, "Data over UCX or a net plug-in is not encrypted");
  name.copy(directory_[rank_].rdmaName.data(), directory_[rank_].rdmaName.size() - 1);
  directory_[rank_].nic = nic;
  directory_[rank_].offersRdma = true;
  directory_[rank_].rdmaIsGpuAware = isGpuAware;
  const std::lock_guard lock(mutex_);
  workerAddress_ = std::move(workerAddress);
}

void ConnectionManager::checkDirectory() {
  const auto isOff = [](const ConnectHandle& handle) { return handle.encryption == Encryption::Off; };
  const auto off = std::ranges::find_if(directory_, isOff) - directory_.begin();
  const auto on = std::ranges::find_if_not(directory_, isOff) - directory_.begin();
  if (std::max(off, on) != std::ssize(directory_)) {
    throw Error::namingRank(
        Status::InvalidUsage,
        text("rank {} has TUTTI_ENCRYPT=0, but rank {} encrypts; set it on all ranks or on none", off, on));
  }
  // Ranks pass on each other's data, so one rank's demand holds for all.
  const auto demands = std::ranges::find(directory_, Encryption::Required, &ConnectHandle::encryption);
  const auto overRdma = std::ranges::find_if(directory_, &ConnectHandle::offersRdma);
  if (demands != directory_.end() && overRdma != directory_.end()) {
    throw Error::namingRank(
        Status::InvalidUsage,
        text("encryption is required by rank {} (ncclSetEncryption or TUTTI_ENCRYPT=1), but rank {} uses {}, "
             "which is not encrypted; set NCCL_NET=Socket on all ranks",
             demands - directory_.begin(), overRdma - directory_.begin(), overRdma->rdmaName.data()));
  }
  const std::chrono::microseconds roundTrip(
      std::ranges::max(directory_, {}, &ConnectHandle::roundTripMicroseconds).roundTripMicroseconds);
  bytesInFlight_ =
      std::min(kMostBytesInFlight, static_cast<std::size_t>(Seconds(roundTrip).count() * kFastestLinkBytesPerSecond));
  isLoopback_ = std::ranges::count(directory_, network_, &ConnectHandle::network) == std::ssize(directory_);
}

void ConnectionManager::accept(FrameSocket frames, Frame first) {
  const auto request = first.take<ConnectRequest>();
  if (request.rank < 0 || request.rank >= std::ssize(directory_) || request.use > Use::Puts) return;
  // Through a tunnel or a proxy, both ends can see a loopback connection although they are on different machines.
  const bool isLoopback = request.loopbackNetwork == network_ && frames.socket().isLoopback();
  Connected connected{request.rank, request.use, false, request.stripe, isLoopback};
  connected.workerAddress = first.takeText();
  const auto wantsTls = [&](Encryption asked) {
    return asked == Encryption::Required || (asked == Encryption::Auto && !isLoopback);
  };
  const bool keepsTls = request.use == Use::Control || wantsTls(encryption_) || wantsTls(request.encryption);
  std::unique_lock lock(mutex_);
  frames.send(Frame(ConnectMessage::Reply).put(keepsTls).put(isLoopback).putAll(workerAddress_));
  lock.unlock();
  connected.socket = std::move(frames.socket());
  if (!keepsTls) connected.socket.stopTls();
  deliver(std::move(connected));
}

void ConnectionManager::deliver(Connected connected) {
  connected.socket.nameEnds(text("rank {}", rank_), text("rank {} on {}", connected.peer, hostOf_(connected.peer)));
  const std::lock_guard lock(mutex_);
  if (connected.use == Use::Control) {
    control_.push_back(std::move(connected));
    return wake();
  }
  if (connected.use == Use::Puts && !connected.isOutgoing) {
    if (takePuts_) takePuts_(std::move(connected));
    return;
  }
  const std::tuple key(connected.peer, connected.use, connected.isOutgoing, connected.stripe);
  const bool isIncomingStripe = connected.stripe != 0 && !connected.isOutgoing;
  ready_.insert_or_assign(key, std::move(connected));
  if (isIncomingStripe) ++stripesAccepted_;
  bell_.notify();
}

void ConnectionManager::connect(int peer, Use use, int stripe) {
  const std::lock_guard lock(mutex_);
  requested_.push_back({{peer, use, true, stripe},
                        Connector(directory_[peer].addressList, credentials_, directory_[peer].service, timeout_)});
  wake();
}

int ConnectionManager::connectStripes(int peer, Use use) {
  if (stripes_ == 1 || stripedPeers_[use == Use::Collectives ? 0 : 1]++ >= kMostStripedPeers) return 0;
  for (int stripe = 1; stripe <= stripes_; ++stripe) connect(peer, use, stripe);
  return stripes_;
}

std::optional<Connected> ConnectionManager::takeConnection(int peer, Use use, bool isOutgoing, int stripe) {
  std::unique_lock lock(mutex_);
  if (auto found = ready_.extract({peer, use, isOutgoing, stripe})) return std::move(found.mapped());
  lock.unlock();
  if (!isOutgoing && stripe == 0) checkAccepts();
  return std::nullopt;
}

void ConnectionManager::checkAccepts() {
  const std::lock_guard lock(mutex_);
  if (fault_ && Clock::now() < faultTime_ + timeouts::kAcceptErrorLifetime) throw Error(*fault_);
}

void ConnectionManager::forwardPuts(std::function<void(Connected)> take) {
  const std::lock_guard lock(mutex_);
  takePuts_ = std::move(take);
}

void ConnectionManager::notifyWhenReady(const Socket& socket, bool forReading, bool forWriting) const {
  epoll_event event{.events = EPOLLONESHOT | (forReading ? EPOLLIN : 0U) | (forWriting ? EPOLLOUT : 0U), .data = {}};
  // If both fail, the rank polls the socket again after its sleep.
  if (epoll_ctl(awaited_.get(), EPOLL_CTL_MOD, socket.descriptor(), &event) < 0) {
    epoll_ctl(awaited_.get(), EPOLL_CTL_ADD, socket.descriptor(), &event);
  }
}

void ConnectionManager::watch(Poller& poller) const {
  poller.add(eventFd_.descriptor());
  poller.add(awaited_.get());
  for (const PendingConnect& pending : connecting_)
    pending.frames ? pending.frames.watch(poller) : pending.connector.watch(poller);
}

std::vector<Connected> ConnectionManager::advance(const Poller& poller) {
  if (poller.mayBeReady(eventFd_.descriptor())) eventFd_.clear();
  std::array<epoll_event, 16> events{};
  if (poller.mayBeReady(awaited_.get()) && epoll_wait(awaited_.get(), events.data(), events.size(), 0) > 0)
    bell_.notify();
  std::unique_lock lock(mutex_);
  connecting_.splice(connecting_.end(), requested_);
  lock.unlock();
  connecting_.remove_if([&](PendingConnect& pending) {
    if (!advance(pending)) return false;
    deliver(std::move(pending.result));
    return true;
  });
  lock.lock();
  return std::exchange(control_, {});
}

bool ConnectionManager::advance(PendingConnect& pending) {
  Connected& result = pending.result;
  if (!pending.frames) {
    pending.frames = FrameSocket(pending.connector.advance());
    if (!pending.frames) {
      result.failure = pending.connector.failure();
      if (result.failure) result.details = pending.connector.details();
      return result.failure.has_value();
    }
    const ConnectRequest request{pending.frames.socket().isLoopback() ? network_ : 0, rank_,
                                 static_cast<std::uint16_t>(result.stripe), result.use, encryption_};
    const std::lock_guard lock(mutex_);
    pending.frames.queue(Frame(ConnectMessage::Request).put(request).putAll(workerAddress_));
  }
  pending.frames.flush();
  if (std::optional<Frame> reply = pending.frames.receiveExactly()) {
    if (!reply->take<bool>()) pending.frames.socket().stopTls();
    result.isLoopback = reply->take<bool>();
    result.workerAddress = reply->takeText();
    result.socket = std::move(pending.frames.socket());
    return true;
  }
  pending.frames.socket().checkSilence();
  if (!pending.frames.socket().ended()) return false;
  result.failure = pending.frames.socket().isCutOff() ? Connector::Failure::Unreachable : Connector::Failure::Refused;
  result.details = "the connection ended as soon as it was made";
  return true;
}

}  // namespace tutti::net
