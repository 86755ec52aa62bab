// Parcels as UCX's tagged messages, which it sends without a copy once they are large. The tags are random and travel
// only over connections that have proved the job's secret.
#include <algorithm>
#include <deque>
#include <list>
#include <mutex>

#include "base/log.h"
#include "cluster/fabric_wire.h"
#include "cluster/ucx_worker.h"

namespace tutti::cluster {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeToFlush = 500ms;
constexpr Duration kTimeToEnd = 100ms;
constexpr std::size_t kMostInFlight = 64;
// From here on the sender is sure to wait for the receiver.
constexpr std::size_t kLargeMessageBytes = 64 * kKiB;

struct Flight {
  bool endsBy(Clock::time_point deadline, ucp_worker_h worker) const {
    return envelopeRequest.endsBy(deadline, worker) && dataRequest.endsBy(deadline, worker);
  }

  Envelope envelope;
  UcxRequest envelopeRequest{};
  UcxRequest dataRequest{};
};

class UcxWire final : public FabricWire {
 public:
  UcxWire(const UcxChoice& choice, Doorbell& bell)
      : bell_(bell), takesGpuMemory_(choice.takesGpuMemory), worker_(UcxWorker::borrow(choice)) {
    if (takesGpuMemory_ && !worker_.knowsGpus()) {
      static std::once_flag once;
      std::call_once(once, log::alert,
                     "TUTTI_GPU_DIRECT is set, but UCX has no transport for GPUs, so their memory is staged");
    }
    greeting_ = std::string(reinterpret_cast<const char*>(&tag_), sizeof tag_) + worker_.address();
    thread_ = startThread("tutti-ucx", [this, events = worker_.eventDescriptor()](const std::stop_token& stop) {
      keepProgressing(stop, events);
    });
  }
  ~UcxWire() override { shutDown(); }

  std::string greeting() const override { return greeting_; }
  bool knowsGpus() const override { return takesGpuMemory_ && worker_.knowsGpus(); }
  std::unique_ptr<Way> wayTo(std::string_view greeting, net::Socket lifeline, bool forTransfers) override;
  std::shared_ptr<void> enrol(std::span<std::byte> memory) override { return worker_.enrol(memory); }
  std::shared_ptr<void> enrolGpuBuffer(std::span<const std::byte> buffer, bool peerKnowsGpus) override {
    return takesGpuMemory_ ? worker_.enrolIfReachable(buffer, peerKnowsGpus && knowsGpus()) : nullptr;
  }
  void halt() noexcept override { shutDown(); }

  void flush() noexcept override {
    const std::lock_guard lock(mutex_);
    if (!halted_) worker_.flush(Clock::now() + kTimeToFlush);
  }

 private:
  friend class UcxWay;

  // What a way had under way when it was destroyed.
  struct Stranded {
    std::string address;
    std::deque<Flight> out;
    std::deque<Flight> in;
  };

  // A send cannot be called off. The worker is then never used again, and so never reads that buffer.
  void shutDown() noexcept {
    thread_ = {};
    const std::lock_guard lock(mutex_);
    if (std::exchange(halted_, true)) return;
    const Clock::time_point deadline = Clock::now() + kTimeToEnd;
    const auto allEnd = [&](const std::deque<Flight>& flights) {
      return std::all_of(flights.begin(), flights.end(),
                         [&](const Flight& flight) { return flight.endsBy(deadline, worker_.handle()); });
    };
    bool inOrder = true;
    for (const Stranded& stranded : stranded_) {
      if (!allEnd(stranded.in)) worker_.close(stranded.address, deadline + kTimeToEnd);
      inOrder = inOrder && allEnd(stranded.in) && allEnd(stranded.out);
    }
    stranded_.clear();
    if (inOrder) worker_.giveBack();
  }

  // A peer may need this rank to answer while its program is busy with other things.
  void keepProgressing(const std::stop_token& stop, int events) {
    const std::stop_callback wake(stop, [this] { buzzer_.press(); });
    std::array watched = {pollfd{buzzer_.descriptor(), POLLIN, 0}, pollfd{events, POLLIN, 0}};
    while (!stop.stop_requested()) {
      ignoresEvents_ = true;
      if (polled_.exchange(false) && !bell_.isArmed()) {
        if (poll(watched.data(), 1, 1) > 0) buzzer_.clear();
        continue;
      }
      ignoresEvents_ = false;
      std::unique_lock lock(mutex_);
      const bool moved = ucx().progress(worker_.handle()) != 0;
      const bool quiet = !moved && ucx().arm(worker_.handle()) == UCS_OK;
      lock.unlock();
      if (moved) bell_.ring();
      if (quiet && poll(watched.data(), watched.size(), 100) > 0 && watched[0].revents != 0) buzzer_.clear();
    }
  }

  Doorbell& bell_;
  const bool takesGpuMemory_;
  std::uint64_t tag_ = randomWord();
  std::string greeting_;
  std::mutex mutex_;
  UcxWorker& worker_;
  std::list<Stranded> stranded_;
  bool halted_ = false;
  std::atomic<bool> polled_ = false;
  std::atomic<bool> ignoresEvents_ = false;  // The thread does while the rank polls, and must hear when that ends.
  net::Buzzer buzzer_;
  std::jthread thread_;
};

// Unless told that it is the host's, UCX looks memory up, and asks the GPU's driver about any that was not enrolled.
ucp_request_param_t parametersFor(bool mayBeOnGpu) {
  ucp_request_param_t parameters{};
  if (!mayBeOnGpu) parameters.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  parameters.memory_type = UCS_MEMORY_TYPE_HOST;
  return parameters;
}

class UcxWay final : public Way {
 public:
  UcxWay(UcxWire& wire, std::string_view greeting, net::Socket lifeline, bool forTransfers)
      : wire_(wire), lifeline_(std::move(lifeline)) {
    std::uint64_t peersTag = 0;
    if (greeting.size() <= sizeof peersTag) fail(Status::RemoteError, "a peer sent no UCX address");
    greeting.copy(reinterpret_cast<char*>(&peersTag), sizeof peersTag);
    const auto tagFor = [&](std::uint64_t from, std::uint64_t to) {
      return (3 * from + to) << 2 | (forTransfers ? 2 : 0);
    };
    outTag_ = tagFor(wire.tag_, peersTag);
    inTag_ = tagFor(peersTag, wire.tag_);
    address_ = greeting.substr(sizeof peersTag);
  }

  ~UcxWay() override {
    const std::lock_guard lock(wire_.mutex_);
    for (const Flight& flight : in_) {
      flight.envelopeRequest.cancel(wire_.worker_.handle());
      flight.dataRequest.cancel(wire_.worker_.handle());
    }
    if (!in_.empty() || !out_.empty()) wire_.stranded_.push_back({address_, std::move(out_), std::move(in_)});
  }

  bool push(Parcels& parcels) override {
    return move(parcels, out_, [&](void* data, std::size_t bytes, ucp_tag_t part, const ucp_request_param_t& how) {
      if (endpoint().failed) return UCS_STATUS_PTR(UCS_ERR_UNREACHABLE);
      endpoint().hasUnflushed = true;
      return ucx().send(endpoint().handle, data, bytes, outTag_ | part, &how);
    });
  }

  bool pull(Parcels& parcels) override {
    return move(parcels, in_, [&](void* data, std::size_t bytes, ucp_tag_t part, const ucp_request_param_t& how) {
      // Only closing it can end a receive that has begun.
      if (bytes >= (wire_.takesGpuMemory_ ? kLeastUncopiedBytes : kLargeMessageBytes)) endpoint();
      return ucx().receive(wire_.worker_.handle(), data, bytes, inTag_ | part, ~ucp_tag_t{0}, &how);
    });
  }

  const net::Socket* endedSocket() override {
    char nothing = 0;
    lifeline_.read(&nothing, 1);
    if (fault_ != UCS_OK && !lifeline_.ended() && Clock::now() > faultTime_ + 1s) ucx().check(fault_, "reach a peer");
    return lifeline_.ended() ? &lifeline_ : nullptr;
  }

 private:
  UcxEndpoint& endpoint() {
    if (endpoint_ == nullptr) endpoint_ = &wire_.worker_.endpointFor(address_);
    return *endpoint_;
  }

  template <class Start>
  bool move(Parcels& parcels, std::deque<Flight>& flights, Start start) {
    const std::lock_guard lock(wire_.mutex_);
    wire_.polled_.store(true, std::memory_order_relaxed);
    if (wire_.bell_.isArmed() && wire_.ignoresEvents_.exchange(false)) wire_.buzzer_.press();
    while (flights.size() < std::min(kMostInFlight, parcels.pending().size())) {
      const Parcel& parcel = parcels.pending()[flights.size()];
      Flight& flight = flights.emplace_back(Flight{parcel.envelope});
      flight.envelopeRequest = UcxRequest(start(&flight.envelope, sizeof flight.envelope, 0, parametersFor(false)));
      if (parcel.bytes != 0)
        flight.dataRequest = UcxRequest(start(parcel.data, parcel.bytes, 1, parametersFor(parcel.mayBeOnGpu)));
    }
    bool moved = ucx().progress(wire_.worker_.handle()) != 0;
    for (; !flights.empty() && succeeded(flights.front().envelopeRequest); flights.pop_front()) {
      if (&flights == &in_) parcels.checkOldest(flights.front().envelope);
      if (!succeeded(flights.front().dataRequest)) break;
      parcels.finishOldest();
      moved = true;
    }
    return moved;
  }

  // A failure is usually a death, which the lifeline and the control plane explain better.
  bool succeeded(const UcxRequest& request) {
    const ucs_status_t status = request.status();
    if (UCS_STATUS_IS_ERR(status) && std::exchange(fault_, status) == UCS_OK) faultTime_ = Clock::now();
    return status == UCS_OK;
  }

  UcxWire& wire_;
  net::Socket lifeline_;

  ucp_tag_t outTag_;
  ucp_tag_t inTag_;
  std::string address_;
  UcxEndpoint* endpoint_ = nullptr;
  std::deque<Flight> out_;
  std::deque<Flight> in_;
  ucs_status_t fault_ = UCS_OK;
  Clock::time_point faultTime_;
};

std::unique_ptr<Way> UcxWire::wayTo(std::string_view greeting, net::Socket lifeline, bool forTransfers) {
  return std::make_unique<UcxWay>(*this, greeting, std::move(lifeline), forTransfers);
}

}  // namespace

std::unique_ptr<FabricWire> openUcx(const UcxChoice& choice, Doorbell& bell) {
  return std::make_unique<UcxWire>(choice, bell);
}

}  // namespace tutti::cluster
