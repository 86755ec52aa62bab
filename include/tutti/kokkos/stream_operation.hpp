// The Tutti space's calls on a CUDA stream. Each goes there at once, but those of an exchange go as one group.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <tutti/communicator.hpp>
#include <tutti/kokkos/request.hpp>

namespace tutti::kokkos::detail {

inline void checkCuda(cudaError_t result) {
  if (result != cudaSuccess) throw Error(ncclUnhandledCudaError, cudaGetErrorString(result));
}

using Event = std::shared_ptr<CUevent_st>;

// An entry in the process's list of calls that are on streams. A stuck call blocks all those behind it, whatever their
// communicator or thread, so abandoning a request uses the list to find which communicators to revoke.
class StreamListing {
 public:
  StreamListing(ncclComm_t comm, cudaStream_t stream, cudaEvent_t end) : comm_(comm), stream_(stream), end_(end) {
    const std::lock_guard<std::mutex> lock(all().mutex);
    all().listings.push_back(this);
  }
  StreamListing(const StreamListing&) = delete;
  StreamListing& operator=(const StreamListing&) = delete;
  ~StreamListing() {
    const std::lock_guard<std::mutex> lock(all().mutex);
    std::erase(all().listings, this);
  }

  // Whether revokeToFree ended the call. Nothing else shows that, since a revoked communicator reports no error.
  bool cutShort() const { return cutShort_; }

  // Revokes the communicator, and every other that holds up the stream.
  static void revokeToFree(ncclComm_t comm, cudaStream_t stream) {
    const std::lock_guard<std::mutex> lock(all().mutex);
    for (const StreamListing* call : all().listings) {
      if (call->stream_ == stream && !call->cutShort_ && call->unfinished()) markCallsOf(call->comm_);
    }
    markCallsOf(comm);
    for (const StreamListing* call : all().listings) {
      if (call->cutShort_) ncclCommRevoke(call->comm_, NCCL_REVOKE_DEFAULT);
    }
    ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT);
  }

 private:
  bool unfinished() const { return cudaEventQuery(end_) == cudaErrorNotReady; }

  static void markCallsOf(ncclComm_t comm) {
    for (StreamListing* call : all().listings) {
      if (call->comm_ == comm && call->unfinished()) call->cutShort_ = true;
    }
  }

  struct All {
    std::mutex mutex;
    std::vector<StreamListing*> listings;
  };

  static All& all() {
    static All* const kept = new All;  // A static Request may be destroyed late.
    return *kept;
  }

  ncclComm_t comm_;
  cudaStream_t stream_;
  cudaEvent_t end_;
  std::atomic<bool> cutShort_ = false;
};

struct StreamCall {
  tuttiCall_t call;
  cudaStream_t stream;
  std::unique_ptr<Payload> payload;
  Event end{};                   // Once it is on the stream.
  std::exception_ptr failure{};  // If it could not be put there.
  std::optional<StreamListing> listing{};
};

class StreamQueue {
 public:
  explicit StreamQueue(const Communicator& comm) : comm_(comm) {}

  const Communicator& comm() const { return comm_; }

  void add(StreamCall& added) {
    held_.push_back(&added);
    if (openExchanges_ == 0) release();
  }

  void beginExchange() { ++openExchanges_; }

  void endExchange() noexcept {
    if (--openExchanges_ == 0) release();
  }

  void withdraw(const StreamCall& call) { std::erase(held_, &call); }

  // Puts the held calls on their streams. A failure goes to their requests.
  void release() noexcept {
    if (held_.empty()) return;
    try {
      issueHeld();
      for (StreamCall* call : held_) call->payload->unpack();
      for (std::size_t index = 0; index < held_.size(); ++index) {
        StreamCall& call = *held_[index];
        const bool sharesStream = index > 0 && held_[index - 1]->stream == call.stream;
        call.end = sharesStream ? held_[index - 1]->end : record(call.stream);
        call.listing.emplace(comm_.get(), call.stream, call.end.get());
      }
    } catch (...) {
      for (StreamCall* call : held_) call->failure = std::current_exception();
    }
    held_.clear();
  }

 private:
  void issueHeld() {
    calls_.clear();
    streams_.clear();
    for (const StreamCall* call : held_) {
      calls_.push_back(call->call);
      streams_.push_back(call->stream);
    }
    const ncclComm_t comm = comm_.get();
    tutti::detail::check(tuttiEnqueue(static_cast<int>(held_.size()), calls_.data(), streams_.data(), comm), comm);
  }

  Event record(cudaStream_t stream) {
    auto idle = std::find_if(events_.begin(), events_.end(), [](const Event& event) { return event.use_count() == 1; });
    Event event = idle != events_.end() ? *idle : nullptr;
    if (!event) {
      cudaEvent_t made = nullptr;
      checkCuda(cudaEventCreateWithFlags(&made, cudaEventDisableTiming));
      event = Event(made, cudaEventDestroy);
      if (events_.size() < kKeptEvents) events_.push_back(event);
    }
    checkCuda(cudaEventRecord(event.get(), stream));
    return event;
  }

  static constexpr std::size_t kKeptEvents = 16;

  const Communicator& comm_;
  int openExchanges_ = 0;
  std::vector<StreamCall*> held_;
  std::vector<tuttiCall_t> calls_;  // These two are kept for their capacity.
  std::vector<cudaStream_t> streams_;
  std::vector<Event> events_;
};

class StreamOperation final : public Operation {
 public:
  StreamOperation(std::shared_ptr<StreamQueue> queue, cudaStream_t stream, const tuttiCall_t& call,
                  std::unique_ptr<Payload> payload)
      : queue_(std::move(queue)), call_{call, stream, std::move(payload)} {
    queue_->add(call_);
  }

  bool test() override {
    const cudaError_t state = cudaEventQuery(end());
    if (state != cudaErrorNotReady) finish(state);
    return state != cudaErrorNotReady;
  }

  void wait() override { finish(cudaEventSynchronize(end())); }

  bool abandon() noexcept override {
    if (call_.end && cudaEventQuery(call_.end.get()) == cudaSuccess) return true;
    queue_->withdraw(call_);
    StreamListing::revokeToFree(queue_->comm().get(), call_.stream);
    return streamDrainsSoon();
  }

 private:
  // Work that is not this layer's may hold the stream for ever.
  bool streamDrainsSoon() const {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    cudaError_t state = cudaStreamQuery(call_.stream);
    while (state == cudaErrorNotReady && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      state = cudaStreamQuery(call_.stream);
    }
    return state == cudaSuccess;
  }

  cudaEvent_t end() {
    if (!call_.end && !call_.failure) queue_->release();  // It is awaited inside its exchange.
    if (!call_.failure) return call_.end.get();
    call_.payload->fence();  // It may still be packing.
    std::rethrow_exception(call_.failure);
  }

  void finish(cudaError_t state) const {
    checkCuda(state);
    queue_->comm().check();
    if (call_.listing->cutShort()) {
      throw Error(ncclInvalidUsage, "the communicator was revoked, because an exception gave up another request");
    }
  }

  std::shared_ptr<StreamQueue> queue_;
  StreamCall call_;
};

}  // namespace tutti::kokkos::detail
