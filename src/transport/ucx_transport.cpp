// Parcels as UCX's tagged messages, which it sends without a copy once they are large. The tags are random and travel
// only over connections that have proved the job's secret.
#include <algorithm>
#include <deque>
#include <list>
#include <mutex>
#include <set>

#include "base/log.h"
#include "net/reactor.h"
#include "transport/rdma_transport.h"
#include "transport/ucx_worker.h"

namespace tutti::cluster {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeToFlush = 500ms;
constexpr Duration kTimeToEnd = 100ms;
constexpr Duration kPauseWhilePolled = 1ms;
constexpr Duration kPauseOnceArmed = 100ms;
constexpr std::size_t kMostInFlight = 64;
// From here on the sender is sure to wait for the receiver.
constexpr std::size_t kLargeMessageBytes = 64 * kKiB;

bool hasEnded(net::Socket& lifeline) {
  char ignored = 0;
  lifeline.read(&ignored, 1);
  lifeline.checkSilence();
  return lifeline.ended();
}

struct UcxMessage {
  bool endsBy(Clock::time_point deadline, ucp_worker_h worker) const {
    return messageHeaderRequest.endsBy(deadline, worker) && dataRequest.endsBy(deadline, worker);
  }

  MessageHeader messageHeader;
  UcxRequest messageHeaderRequest{};
  UcxRequest dataRequest{};
};

class UcxTransport final : public RdmaTransport, private net::Task {
 public:
  UcxTransport(const UcxChoice& choice, Doorbell& bell)
      : bell_(bell),
        takesGpuMemory_(choice.takesGpuMemory),
        timeout_(choice.timeout),
        worker_(UcxWorker::borrow(choice)),
        events_(worker_.eventDescriptor()) {
    if (takesGpuMemory_ && !worker_.knowsGpus()) {
      static std::once_flag once;
      std::call_once(once, log::alert,
                     "TUTTI_GPU_DIRECT is set, but UCX has no transport for GPUs, so their memory is staged");
    }
    workerAddress_ = std::string(reinterpret_cast<const char*>(&tag_), sizeof tag_) + worker_.address();
    // UCX can block, as it does to connect, so it must not have the thread that carries the news.
    registration_.emplace("tutti-ucx", static_cast<net::Task&>(*this));
  }
  ~UcxTransport() override { shutDown(); }

  std::string workerAddress() const override { return workerAddress_; }
  bool knowsGpus() const override { return takesGpuMemory_ && worker_.knowsGpus(); }
  std::unique_ptr<Endpoint> endpointTo(std::string_view workerAddress, net::Socket lifeline,
                                       bool forTransfers) override;
  std::shared_ptr<void> registerMemory(std::span<std::byte> memory) override { return worker_.registerMemory(memory); }
  std::shared_ptr<void> registerGpuBuffer(std::span<const std::byte> buffer, bool peerKnowsGpus) override {
    return takesGpuMemory_ ? worker_.registerIfReachable(buffer, peerKnowsGpus && knowsGpus()) : nullptr;
  }
  void halt() noexcept override { shutDown(); }

  void flush() noexcept override try {
    const std::lock_guard lock(mutex_);
    if (halted_) return;
    const Clock::time_point start = Clock::now();
    if (worker_.flush([&] { return Clock::now() < start + kTimeToFlush; })) return;
    // A peer that is stopped or has left never confirms, and is not waited for. One behind an outage must be, since the
    // goodbye could overtake the data. The difference is whether its kernel answers.
    for (net::Socket* lifeline : lifelines_) lifeline->write("?", 1);
    if (worker_.flush([&] { return Clock::now() < start + kTimeToFlush + kTimeToEnd; })) return;
    std::set<net::Socket*> silent = lifelines_;
    std::erase_if(silent, [](const net::Socket* socket) { return socket->hasDeliveredAll(); });
    worker_.flush([&] {
      std::erase_if(silent, [](net::Socket* socket) { return hasEnded(*socket); });
      if (!silent.empty()) std::this_thread::sleep_for(1ms);
      return !silent.empty() && Clock::now() < start + timeout_.longestRecovery();
    });
  } catch (const std::exception&) {  // Out of memory. The data may arrive all the same.
  }

 private:
  friend class UcxEndpoint;

  // What a way had under way when it was destroyed.
  struct Stranded {
    std::string address;
    std::deque<UcxMessage> out;
    std::deque<UcxMessage> in;
  };

  // A send cannot be called off. The worker is then never used again, and so never reads that buffer.
  void shutDown() noexcept {
    registration_.reset();
    const std::lock_guard lock(mutex_);
    if (std::exchange(halted_, true)) return;
    const Clock::time_point deadline = Clock::now() + kTimeToEnd;
    const auto allEnd = [&](const std::deque<UcxMessage>& inFlight) {
      return std::all_of(inFlight.begin(), inFlight.end(),
                         [&](const UcxMessage& ucxMessage) { return ucxMessage.endsBy(deadline, worker_.handle()); });
    };
    bool inOrder = true;
    for (const Stranded& stranded : stranded_) {
      // A peer's adapter could otherwise read on from a buffer that is about to be poisoned.
      if (!allEnd(stranded.in) || !allEnd(stranded.out)) worker_.close(stranded.address, deadline + kTimeToEnd);
      inOrder = inOrder && allEnd(stranded.in) && allEnd(stranded.out);
    }
    stranded_.clear();
    if (inOrder) worker_.giveBack();
  }

  // A peer may need this rank to answer while its program is busy with other things.
  void advance(const net::Poller& poller) override {
    if (poller.mayBeReady(eventFd_.descriptor())) eventFd_.clear();
    pause_ = kPauseWhilePolled;
    ignoresEvents_ = true;
    if (polled_.exchange(false) && !bell_.isArmed()) return;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    ignoresEvents_ = false;
    const bool moved = ucx().progress(worker_.handle()) != 0;
    pause_ = !moved && ucx().arm(worker_.handle()) == UCS_OK ? kPauseOnceArmed : Duration();
    if (moved) bell_.notify();
  }

  Duration watch(net::Poller& poller) override {
    poller.add(eventFd_.descriptor());
    if (pause_ == kPauseOnceArmed) poller.add(events_);
    return pause_;
  }

  bool isBusy(Clock::time_point /*now*/) override { return pause_ != kPauseOnceArmed || polled_; }

  Doorbell& bell_;
  const bool takesGpuMemory_;
  const net::LinkTimeout timeout_;
  std::uint64_t tag_ = randomWord();
  std::string workerAddress_;
  std::mutex mutex_;
  UcxWorker& worker_;
  const int events_;
  std::set<net::Socket*> lifelines_;
  std::list<Stranded> stranded_;
  bool halted_ = false;
  std::atomic<bool> polled_ = false;
  std::atomic<bool> ignoresEvents_ = false;  // The thread does while the rank polls, and must hear when that ends.
  net::EventFd eventFd_;
  Duration pause_{};
  std::optional<net::Registration> registration_;
};

// Unless told that it is the host's, UCX looks memory up, and asks the GPU's driver about any that was not enrolled.
ucp_request_param_t parametersFor(bool mayBeOnGpu) {
  ucp_request_param_t parameters{};
  if (!mayBeOnGpu) parameters.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  parameters.memory_type = UCS_MEMORY_TYPE_HOST;
  return parameters;
}

class UcxEndpoint final : public Endpoint {
 public:
  UcxEndpoint(UcxTransport& wire, std::string_view workerAddress, net::Socket lifeline, bool forTransfers)
      : wire_(wire), lifeline_(std::move(lifeline)) {
    std::uint64_t peersTag = 0;
    if (workerAddress.size() <= sizeof peersTag) fail(Status::RemoteError, "a peer sent no UCX address");
    workerAddress.copy(reinterpret_cast<char*>(&peersTag), sizeof peersTag);
    const auto tagFor = [&](std::uint64_t from, std::uint64_t to) {
      return (3 * from + to) << 2 | (forTransfers ? 2 : 0);
    };
    outTag_ = tagFor(wire.tag_, peersTag);
    inTag_ = tagFor(peersTag, wire.tag_);
    address_ = workerAddress.substr(sizeof peersTag);
    const std::lock_guard lock(wire_.mutex_);
    wire_.lifelines_.insert(&lifeline_);
  }

  ~UcxEndpoint() override {
    const std::lock_guard lock(wire_.mutex_);
    wire_.lifelines_.erase(&lifeline_);
    for (const UcxMessage& ucxMessage : in_) {
      ucxMessage.messageHeaderRequest.cancel(wire_.worker_.handle());
      ucxMessage.dataRequest.cancel(wire_.worker_.handle());
    }
    if (!in_.empty() || !out_.empty()) wire_.stranded_.push_back({address_, std::move(out_), std::move(in_)});
  }

  bool push(MessageQueue& messages) override {
    return move(messages, out_, [&](void* data, std::size_t bytes, ucp_tag_t part, const ucp_request_param_t& how) {
      if (ucpEndpoint().failed) return UCS_STATUS_PTR(UCS_ERR_UNREACHABLE);
      ucpEndpoint().hasUnflushed = true;
      return ucx().send(ucpEndpoint().handle, data, bytes, outTag_ | part, &how);
    });
  }

  bool pull(MessageQueue& messages) override {
    return move(messages, in_, [&](void* data, std::size_t bytes, ucp_tag_t part, const ucp_request_param_t& how) {
      // Only closing it can end a receive that has begun.
      if (bytes >= (wire_.takesGpuMemory_ ? kLeastUncopiedBytes : kLargeMessageBytes)) ucpEndpoint();
      return ucx().receive(wire_.worker_.handle(), data, bytes, inTag_ | part, ~ucp_tag_t{0}, &how);
    });
  }

  const net::Socket* endedSocket() override {
    const std::lock_guard lock(wire_.mutex_);
    if (!hasEnded(lifeline_) && fault_ != UCS_OK && Clock::now() > faultTime_ + 1s) ucx().check(fault_, "reach a peer");
    return lifeline_.ended() ? &lifeline_ : nullptr;
  }

 private:
  UcpEndpoint& ucpEndpoint() {
    if (ucpEndpoint_ == nullptr) ucpEndpoint_ = &wire_.worker_.endpointFor(address_);
    return *ucpEndpoint_;
  }

  template <class Start>
  bool move(MessageQueue& messages, std::deque<UcxMessage>& inFlight, Start start) {
    std::unique_lock lock(wire_.mutex_);
    wire_.polled_.store(true, std::memory_order_relaxed);
    while (inFlight.size() < std::min(kMostInFlight, messages.pending().size())) {
      const Message& message = messages.pending()[inFlight.size()];
      UcxMessage& ucxMessage = inFlight.emplace_back(UcxMessage{message.messageHeader});
      ucxMessage.messageHeaderRequest =
          UcxRequest(start(&ucxMessage.messageHeader, sizeof ucxMessage.messageHeader, 0, parametersFor(false)));
      if (message.bytes != 0)
        ucxMessage.dataRequest = UcxRequest(start(message.data, message.bytes, 1, parametersFor(message.mayBeOnGpu)));
    }
    bool moved = ucx().progress(wire_.worker_.handle()) != 0;
    for (; !inFlight.empty() && succeeded(inFlight.front().messageHeaderRequest); inFlight.pop_front()) {
      if (&inFlight == &in_) messages.checkOldest(inFlight.front().messageHeader);
      if (!succeeded(inFlight.front().dataRequest)) break;
      messages.finishOldest();
      moved = true;
    }
    lock.unlock();  // The thread is shared, so it does not wait for the lock.
    if (wire_.bell_.isArmed() && wire_.ignoresEvents_.exchange(false)) wire_.eventFd_.signal();
    return moved;
  }

  // A failure is usually a death, which the lifeline and the control plane explain better.
  bool succeeded(const UcxRequest& request) {
    const ucs_status_t status = request.status();
    if (UCS_STATUS_IS_ERR(status) && std::exchange(fault_, status) == UCS_OK) faultTime_ = Clock::now();
    return status == UCS_OK;
  }

  UcxTransport& wire_;
  net::Socket lifeline_;

  ucp_tag_t outTag_;
  ucp_tag_t inTag_;
  std::string address_;
  UcpEndpoint* ucpEndpoint_ = nullptr;
  std::deque<UcxMessage> out_;
  std::deque<UcxMessage> in_;
  ucs_status_t fault_ = UCS_OK;
  Clock::time_point faultTime_;
};

std::unique_ptr<Endpoint> UcxTransport::endpointTo(std::string_view workerAddress, net::Socket lifeline,
                                                   bool forTransfers) {
  return std::make_unique<UcxEndpoint>(*this, workerAddress, std::move(lifeline), forTransfers);
}

}  // namespace

std::unique_ptr<RdmaTransport> openUcx(const UcxChoice& choice, Doorbell& bell) {
  return std::make_unique<UcxTransport>(choice, bell);
}

}  // namespace tutti::cluster
