// The transport over UCX. A message is two tagged messages, the header and the data, which UCX sends without a copy
// once they are large. The tags are random, and travel only over connections that have proved the job's secret.
//
// UCX moves data only while its worker is polled. The rank polls it during a call. At other times the `tutti-ucx`
// thread does, since a peer's rendezvous may need this end to reply. A mutex keeps the two apart.
#include <algorithm>
#include <deque>
#include <list>
#include <mutex>
#include <set>

#include "base/log.h"
#include "base/timeouts.h"
#include "net/reactor.h"
#include "transport/rdma_transport.h"
#include "transport/ucx_worker.h"

namespace tutti::cluster {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPauseWhilePolled = 1ms;
constexpr Duration kPauseOnceArmed = 100ms;
constexpr std::size_t kMostInFlight = 64;
// From this size UCX is sure to use a rendezvous.
constexpr std::size_t kLargeMessageBytes = 64 * kKiB;

bool hasEnded(net::Socket& livenessSocket) {
  char ignored = 0;
  livenessSocket.read(&ignored, 1);
  livenessSocket.checkSilence();
  return livenessSocket.ended();
}

struct UcxMessage {
  bool endsBy(Clock::time_point deadline, ucp_worker_h worker) const {
    return headerRequest.endsBy(deadline, worker) && dataRequest.endsBy(deadline, worker);
  }

  MessageHeader header;
  UcxMapping mapping{};  // Of data that may be on a GPU.
  UcxRequest headerRequest{};
  UcxRequest dataRequest{};
};

class UcxTransport final : public RdmaTransport, private net::Task {
 public:
  UcxTransport(const UcxChoice& choice, Doorbell& bell)
      : bell_(bell),
        nic_(choice.nic),
        gpuDirect_(choice.gpuDirect),
        timeout_(choice.timeout),
        worker_(UcxWorker::acquire(choice)),
        events_(worker_.eventDescriptor()) {
    if (gpuDirect_ == GpuDirect::On && !worker_.isGpuAware()) {
      log::alertOnce("TUTTI_GPU_DIRECT is set, but UCX has no transport for GPUs, so their memory is staged");
    }
    workerAddress_ = std::string(reinterpret_cast<const char*>(&tag_), sizeof tag_) + worker_.address();
    // UCX can block, as it does to connect, so it must not share the RAS agent's thread.
    registration_.emplace("tutti-ucx", static_cast<net::Task&>(*this));
  }
  ~UcxTransport() override { halt(); }

  std::string name() const override { return "UCX"; }
  int nic() const override { return nic_; }
  std::string workerAddress() const override { return workerAddress_; }
  bool isGpuAware() const override { return gpuDirect_ != GpuDirect::Off && worker_.isGpuAware(); }
  bool flushesGpuWrites() const override { return false; }
  std::unique_ptr<Endpoint> endpointTo(net::Connected connected) override;
  std::shared_ptr<void> registerMemory(std::span<std::byte> memory) override { return worker_.registerMemory(memory); }
  std::shared_ptr<void> registerGpuBuffer(std::span<const std::byte> buffer, bool peerIsGpuAware) override {
    if (gpuDirect_ == GpuDirect::Off) return nullptr;
    UcxMapping mapping = worker_.registerIfReachable(buffer, peerIsGpuAware && isGpuAware());
    if (!mapping || (gpuDirect_ == GpuDirect::Auto && !worker_.isRegisteredWithNic(mapping))) return nullptr;
    const std::lock_guard lock(mutex_);
    std::erase_if(gpuBuffers_, [](const GpuBuffer& known) { return known.mapping.expired(); });
    gpuBuffers_.push_back({buffer, mapping});
    return mapping;
  }

  void flush() noexcept override try {
    const std::lock_guard lock(mutex_);
    if (halted_ || !std::exchange(hasSent_, false)) return;
    const Clock::time_point start = Clock::now();
    if (worker_.flush([&] { return Clock::now() < start + timeouts::kUcxFlush; })) return;
    // A peer that is stopped or has left never confirms, and is not waited for. One behind an outage must be, or it
    // could learn that this rank has left before it has the data. A byte on the liveness socket tells them apart: only
    // in an outage is it not acknowledged.
    for (net::Socket* livenessSocket : livenessSockets_) livenessSocket->write("?", 1);
    if (worker_.flush([&] { return Clock::now() < start + timeouts::kUcxFlush + timeouts::kUcxOutageProbe; })) return;
    std::set<net::Socket*> silent = livenessSockets_;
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

  // The requests that an endpoint had in flight when it was destroyed.
  struct Unfinished {
    std::string address;
    std::deque<UcxMessage> out;
    std::deque<UcxMessage> in;
  };

  struct GpuBuffer {
    std::span<const std::byte> memory;
    std::weak_ptr<ucp_mem> mapping;
  };

  // The newest is preferred, since the memory of an older one may have been freed.
  UcxMapping mappingOf(const Message& message) const {
    for (std::size_t index = gpuBuffers_.size(); index-- > 0;) {
      const auto& [memory, known] = gpuBuffers_[index];
      if (message.data < memory.data() || message.data + message.bytes > memory.data() + memory.size()) continue;
      if (UcxMapping mapping = known.lock()) return mapping;
    }
    return nullptr;
  }

  // UCX cannot cancel a send. If one will not end, the worker is not released: it is never polled again, and so never
  // reads that buffer.
  void halt() noexcept override {
    registration_.reset();
    const std::lock_guard lock(mutex_);
    if (std::exchange(halted_, true)) return;
    const Clock::time_point deadline = Clock::now() + timeouts::kUcxCancel;
    const auto allEnd = [&](const std::deque<UcxMessage>& inFlight) {
      return std::ranges::all_of(inFlight,
                                 [&](const UcxMessage& pending) { return pending.endsBy(deadline, worker_.handle()); });
    };
    bool isReusable = true;
    for (const Unfinished& unfinished : unfinished_) {
      // A peer's adapter could otherwise read on from a buffer that is about to be poisoned.
      if (!allEnd(unfinished.in) || !allEnd(unfinished.out))
        worker_.close(unfinished.address, deadline + timeouts::kUcxCancel);
      isReusable = isReusable && allEnd(unfinished.in) && allEnd(unfinished.out);
    }
    unfinished_.clear();
    if (isReusable) worker_.release();
  }

  // On the `tutti-ucx` thread. It leaves the worker alone while the rank itself is polling.
  void advance(const net::Poller& poller) override {
    if (poller.mayBeReady(eventFd_.descriptor())) eventFd_.clear();
    mode_ = Mode::RankPolls;
    ignoresEvents_ = true;
    if (polled_.exchange(false) && !bell_.isArmed()) return;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    ignoresEvents_ = false;
    const bool moved = ucx().progress(worker_.handle()) != 0;
    mode_ = !moved && ucx().arm(worker_.handle()) == UCS_OK ? Mode::Armed : Mode::ThreadPolls;
    if (moved) bell_.notify();
  }

  Duration watch(net::Poller& poller) override {
    poller.add(eventFd_.descriptor());
    if (mode_ == Mode::Armed) poller.add(events_);
    return mode_ == Mode::Armed ? kPauseOnceArmed : mode_ == Mode::RankPolls ? kPauseWhilePolled : Duration();
  }

  bool isBusy(Clock::time_point /*now*/) override { return mode_ != Mode::Armed || polled_; }

  Doorbell& bell_;
  const int nic_;
  const GpuDirect gpuDirect_;
  const net::LinkTimeout timeout_;
  std::uint64_t tag_ = randomWord();
  std::string workerAddress_;
  std::mutex mutex_;
  UcxWorker& worker_;
  const int events_;
  std::set<net::Socket*> livenessSockets_;
  std::list<Unfinished> unfinished_;
  std::vector<GpuBuffer> gpuBuffers_;  // Oldest first.
  bool halted_ = false;
  bool hasSent_ = false;  // Since the last flush(), so that a peer that never confirms is waited for only once.
  std::atomic<bool> polled_ = false;
  std::atomic<bool> ignoresEvents_ = false;  // While set, a rank that goes to sleep must wake the thread.
  net::EventFd eventFd_;
  enum class Mode { RankPolls, ThreadPolls, Armed } mode_ = Mode::ThreadPolls;  // Armed: UCX will signal `events_`.
  std::optional<net::Registration> registration_;
};

// Unless it is told that it is host memory or is given its mapping, UCX looks memory up in caches that its variables
// can turn off. It then asks the GPU's driver, which the proxy thread must not.
ucp_request_param_t parametersFor(bool mayBeOnGpu, [[maybe_unused]] ucp_mem_h mapping = nullptr) {
  ucp_request_param_t parameters{};
  if (!mayBeOnGpu) parameters.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  parameters.memory_type = UCS_MEMORY_TYPE_HOST;
#if UCP_API_VERSION >= UCP_VERSION(1, 13)
  if (mapping != nullptr) parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
  parameters.memh = mapping;
#endif
  return parameters;
}

class UcxEndpoint final : public Endpoint {
 public:
  UcxEndpoint(UcxTransport& transport, std::string_view workerAddress, net::Socket livenessSocket, bool forTransfers)
      : transport_(transport), livenessSocket_(std::move(livenessSocket)) {
    std::uint64_t peersTag = 0;
    if (workerAddress.size() <= sizeof peersTag) fail(Status::RemoteError, "a peer sent no UCX address");
    workerAddress.copy(reinterpret_cast<char*>(&peersTag), sizeof peersTag);
    const auto tagFor = [&](std::uint64_t from, std::uint64_t to) {
      return (3 * from + to) << 2 | (forTransfers ? 2 : 0);
    };
    outTag_ = tagFor(transport.tag_, peersTag);
    inTag_ = tagFor(peersTag, transport.tag_);
    address_ = workerAddress.substr(sizeof peersTag);
    const std::lock_guard lock(transport_.mutex_);
    transport_.livenessSockets_.insert(&livenessSocket_);
  }

  ~UcxEndpoint() override {
    const std::lock_guard lock(transport_.mutex_);
    transport_.livenessSockets_.erase(&livenessSocket_);
    for (const UcxMessage& pending : in_) {
      pending.headerRequest.cancel(transport_.worker_.handle());
      pending.dataRequest.cancel(transport_.worker_.handle());
    }
    if (!in_.empty() || !out_.empty()) transport_.unfinished_.push_back({address_, std::move(out_), std::move(in_)});
  }

  bool push(MessageQueue& messages) override {
    return move(messages, out_, [&](void* data, std::size_t bytes, ucp_tag_t part, const ucp_request_param_t& how) {
      if (ucpEndpoint().failed) return UCS_STATUS_PTR(UCS_ERR_UNREACHABLE);
      ucpEndpoint().hasUnflushed = transport_.hasSent_ = true;
      return ucx().send(ucpEndpoint().handle, data, bytes, outTag_ | part, &how);
    });
  }

  bool pull(MessageQueue& messages) override {
    return move(messages, in_, [&](void* data, std::size_t bytes, ucp_tag_t part, const ucp_request_param_t& how) {
      // A rendezvous that has begun can be ended only by closing the UCP endpoint, so there must be one.
      if (bytes >= (transport_.gpuDirect_ != GpuDirect::Off ? kLeastZeroCopyBytes : kLargeMessageBytes)) ucpEndpoint();
      return ucx().receive(transport_.worker_.handle(), data, bytes, inTag_ | part, ~ucp_tag_t{0}, &how);
    });
  }

  const net::Socket* endedSocket() override {
    const std::lock_guard lock(transport_.mutex_);
    if (!hasEnded(livenessSocket_) && fault_ != UCS_OK && Clock::now() > faultTime_ + timeouts::kUnexplainedRdmaError)
      ucx().check(fault_, "reach a peer");
    return livenessSocket_.ended() ? &livenessSocket_ : nullptr;
  }

 private:
  UcpEndpoint& ucpEndpoint() {
    if (ucpEndpoint_ == nullptr) ucpEndpoint_ = &transport_.worker_.endpointFor(address_);
    return *ucpEndpoint_;
  }

  template <class Start>
  bool move(MessageQueue& messages, std::deque<UcxMessage>& inFlight, Start start) {
    std::unique_lock lock(transport_.mutex_);
    transport_.polled_.store(true, std::memory_order_relaxed);
    while (inFlight.size() < std::min(kMostInFlight, messages.pending().size())) {
      const Message& message = messages.pending()[inFlight.size()];
      UcxMessage& pending = inFlight.emplace_back(UcxMessage{message.header});
      pending.headerRequest = UcxRequest(start(&pending.header, sizeof pending.header, 0, parametersFor(false)));
      if (message.bytes == 0) continue;
      if (message.mayBeOnGpu) pending.mapping = transport_.mappingOf(message);
      pending.dataRequest =
          UcxRequest(start(message.data, message.bytes, 1, parametersFor(message.mayBeOnGpu, pending.mapping.get())));
    }
    bool moved = ucx().progress(transport_.worker_.handle()) != 0;
    for (; !inFlight.empty() && succeeded(inFlight.front().headerRequest); inFlight.pop_front()) {
      if (&inFlight == &in_) messages.checkOldest(inFlight.front().header);
      if (!succeeded(inFlight.front().dataRequest)) break;
      messages.finishOldest();
      moved = true;
    }
    lock.unlock();  // The thread serves other communicators too, so it only tries the lock.
    if (transport_.bell_.isArmed() && transport_.ignoresEvents_.exchange(false)) transport_.eventFd_.signal();
    return moved;
  }

  // An error usually means that the peer died, which the liveness socket and the watchdog explain better. So it is only
  // recorded here, and endedSocket() reports it if they do not.
  bool succeeded(const UcxRequest& request) {
    const ucs_status_t status = request.status();
    if (UCS_STATUS_IS_ERR(status) && std::exchange(fault_, status) == UCS_OK) faultTime_ = Clock::now();
    return status == UCS_OK;
  }

  UcxTransport& transport_;
  net::Socket livenessSocket_;

  ucp_tag_t outTag_;
  ucp_tag_t inTag_;
  std::string address_;
  UcpEndpoint* ucpEndpoint_ = nullptr;
  std::deque<UcxMessage> out_;
  std::deque<UcxMessage> in_;
  ucs_status_t fault_ = UCS_OK;
  Clock::time_point faultTime_;
};

std::unique_ptr<Endpoint> UcxTransport::endpointTo(net::Connected connected) {
  return std::make_unique<UcxEndpoint>(*this, connected.workerAddress, std::move(connected.socket),
                                       connected.use != net::Use::Collectives);
}

}  // namespace

std::unique_ptr<RdmaTransport> openUcx(const UcxChoice& choice, Doorbell& bell) {
  return std::make_unique<UcxTransport>(choice, bell);
}

}  // namespace tutti::cluster
