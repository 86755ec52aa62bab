// The communication space over MPI's nonblocking calls.
#pragma once

#include <chrono>
#include <climits>
#include <cstdlib>
#include <list>
#include <string_view>
#include <tutti/kokkos/handle.hpp>
#include <tutti/mpi.hpp>
#include <tutti/types.hpp>
#include <vector>
#if defined(OPEN_MPI) && __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

namespace tutti::kokkos {
namespace detail {

using tutti::detail::checkMpi;

inline bool mpiIsCudaAware() {
#if defined(CRAY_MPICH_VERSION)
  const char* enabled = std::getenv("MPICH_GPU_SUPPORT_ENABLED");
  return enabled != nullptr && std::string_view(enabled) == "1";
#elif defined(MPIX_CUDA_AWARE_SUPPORT) || defined(MPIX_GPU_SUPPORT_CUDA)
  return MPIX_Query_cuda_support() != 0;
#else
  return false;
#endif
}

inline MPI_Datatype mpiType(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
      return MPI_INT8_T;
    case ncclUint8:
      return MPI_UINT8_T;
    case ncclInt32:
      return MPI_INT32_T;
    case ncclUint32:
      return MPI_UINT32_T;
    case ncclInt64:
      return MPI_INT64_T;
    case ncclUint64:
      return MPI_UINT64_T;
    case ncclFloat32:
      return MPI_FLOAT;
    case ncclFloat64:
      return MPI_DOUBLE;
    default:
      tutti::detail::refuse("MPI cannot reduce floating-point numbers of fewer than 32 bits");
  }
}

inline MPI_Op mpiOp(ncclRedOp_t op) {
  switch (static_cast<Op>(op)) {
    case Op::Sum:
      return MPI_SUM;
    case Op::Prod:
      return MPI_PROD;
    case Op::Max:
      return MPI_MAX;
    case Op::Min:
      return MPI_MIN;
    case Op::BitAnd:
      return MPI_BAND;
    case Op::BitOr:
      return MPI_BOR;
    case Op::BitXor:
      return MPI_BXOR;
    default:
      tutti::detail::refuse("MPI has no such reduction");
  }
}

class MpiOperation;

// A communicator that nothing else uses, so that the tag is free to describe the message.
class OwnedMpiComm {
 public:
  explicit OwnedMpiComm(MPI_Comm owned) : comm(owned) {
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    int* bound = nullptr;
    int found = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&bound), &found);
    if (found != 0) tags_ = *bound;
    transfers_.resize(size);
  }
  OwnedMpiComm(const OwnedMpiComm&) = delete;
  OwnedMpiComm& operator=(const OwnedMpiComm&) = delete;
  ~OwnedMpiComm() {
    if (tutti::detail::mpiIsRunning()) MPI_Comm_free(&comm);
  }

  // How many transfers have been started with the same peer and direction as this one.
  std::uint64_t& transfersLike(const tuttiCall_t& transfer) {
    return transfer.kind == tuttiCallSend ? transfers_[transfer.peer].sends : transfers_[transfer.peer].receives;
  }

  // Open MPI overruns the buffer if a message is longer than its receive. So the tag hashes the size and type, and a
  // receive matches only a message like itself. It also hashes the transfer's number, or it could match a later one.
  int nextTag(const tuttiCall_t& transfer) {
    const std::uint64_t form = hashedWith(hashedWith(0, transfer.label), transfer.datatype);
    return static_cast<int>(((hashedWith(form, transfersLike(transfer)) >> 32) + transfer.count) % tags_);
  }

  // Receives and drops the peer's oldest unmatched message, so that its sender does not hang.
  void discardMessageFrom(int peer) const {
    MPI_Status status{};
    MPI_Count bytes = 0;
    checkMpi(MPI_Probe(peer, MPI_ANY_TAG, comm, &status), "MPI_Probe");
    MPI_Get_elements_x(&status, MPI_BYTE, &bytes);
    const int unit = bytes <= INT_MAX ? 1 : bytes % 8 == 0 ? 8 : 4;
    const MPI_Datatype type = unit == 1 ? MPI_BYTE : unit == 8 ? MPI_UINT64_T : MPI_UINT32_T;
    std::vector<char> sink(bytes);
    checkMpi(MPI_Recv(sink.data(), static_cast<int>(bytes / unit), type, peer, status.MPI_TAG, comm, MPI_STATUS_IGNORE),
             "MPI_Recv");
  }

  MPI_Comm comm;
  int rank = 0;
  int size = 0;
  std::list<MpiOperation*> openReceives;  // The oldest first.
  std::chrono::steady_clock::time_point nextSearchForMismatches;

 private:
  struct Transfers {
    std::uint64_t sends = 0;
    std::uint64_t receives = 0;
  };

  std::uint64_t tags_ = 32767;  // The least that the MPI standard allows.
  std::vector<Transfers> transfers_;
};

class MpiOperation final : public Operation {
 public:
  MpiOperation(std::shared_ptr<OwnedMpiComm> comm, const tuttiCall_t& call, std::unique_ptr<Payload> payload)
      : comm_(std::move(comm)), call_(call), payload_(std::move(payload)) {
    if (call.count > INT_MAX) tutti::detail::refuse("MPI cannot count " + std::to_string(call.count) + " elements");
    checkMpi(issue(), "starting an MPI call");
    if (receives() || call.kind == tuttiCallSend) ++comm_->transfersLike(call);
    if (receives()) listing_ = comm_->openReceives.insert(comm_->openReceives.end(), this);
  }
  MpiOperation(const MpiOperation&) = delete;
  MpiOperation& operator=(const MpiOperation&) = delete;
  ~MpiOperation() override {
    if (receives() && !over_) comm_->openReceives.erase(listing_);
  }

  bool test() override {
    if (!poll()) searchForMismatches();
    if (over_) finish();
    return over_;
  }

  void wait() override {
    while (!comm_->openReceives.empty() && !poll()) searchForMismatches();
    if (!over_) conclude(MPI_Wait(&request_, &status_));
    finish();
  }

  // Not every MPI can cancel a send, and none a collective, so only a receive is cancelled.
  bool abandon() noexcept override {
    if (receives() && !over_) cancel(Cancelling::Abandoned);
    return poll();
  }

 private:
  enum class Cancelling { No, IfUnmatched, Abandoned };

  static constexpr std::chrono::milliseconds kSearchInterval{10};

  bool receives() const { return call_.kind == tuttiCallRecv; }

  bool poll() {
    if (over_) return true;
    int done = 0;
    const int result = MPI_Test(&request_, &done, &status_);
    if (done != 0 || result != MPI_SUCCESS) conclude(result);
    return over_;
  }

  void conclude(int result) {
    over_ = true;
    result_ = result;
    if (!receives()) return;
    comm_->openReceives.erase(listing_);
    if (cancelling_ != Cancelling::No) MPI_Test_cancelled(&status_, &cancelled_);
    if (cancelled_ == 0) return;
    if (cancelling_ == Cancelling::Abandoned) {
      --comm_->transfersLike(call_);  // The next receive takes its place.
    } else {
      comm_->discardMessageFrom(call_.peer);
    }
  }

  void cancel(Cancelling reason) {
    if (std::exchange(cancelling_, reason) == Cancelling::No) MPI_Cancel(&request_);
  }

  // A send and a receive that disagree have different tags, and would hang. A peer's messages arrive in order. So if
  // one is unmatched, the oldest open receive from that peer has either matched an earlier one or never will, and
  // trying to cancel it shows which. Every operation searches, since the program may wait for a send first.
  void searchForMismatches() {
    std::list<MpiOperation*>& open = comm_->openReceives;
    if (open.empty()) return;
    const auto now = std::chrono::steady_clock::now();
    if (now < comm_->nextSearchForMismatches) return;
    comm_->nextSearchForMismatches = now + kSearchInterval;
    for (auto next = open.begin(); next != open.end();) {
      MpiOperation& receive = **next++;
      const int peer = receive.call_.peer;
      const auto fromPeer = [peer](const MpiOperation* other) { return other->call_.peer == peer; };
      if (*std::find_if(open.begin(), open.end(), fromPeer) != &receive || receive.poll()) continue;
      int unmatched = 0;
      MPI_Iprobe(peer, MPI_ANY_TAG, comm_->comm, &unmatched, MPI_STATUS_IGNORE);
      if (unmatched != 0 && receive.cancelling_ == Cancelling::No) receive.cancel(Cancelling::IfUnmatched);
    }
  }

  int issue() {
    const int count = static_cast<int>(call_.count);
    const MPI_Datatype type = mpiType(call_.datatype);
    const MPI_Op op = mpiOp(call_.op);
    const MPI_Comm comm = comm_->comm;
    const void* in = call_.sendbuff;
    void* out = call_.recvbuff;
    // An empty View may have any address, and MPI refuses two that are equal.
    if (count == 0) in = &emptyInput_, out = &emptyOutput_;
    const void* inOrInPlace = in == out ? MPI_IN_PLACE : in;
    switch (call_.kind) {
      case tuttiCallSend:
        return MPI_Isend(in, count, type, call_.peer, comm_->nextTag(call_), comm, &request_);
      case tuttiCallRecv:
        return MPI_Irecv(out, count, type, call_.peer, comm_->nextTag(call_), comm, &request_);
      case tuttiCallBroadcast:
        return MPI_Ibcast(out, count, type, call_.peer, comm, &request_);
      case tuttiCallReduce:
        return MPI_Ireduce(inOrInPlace, out, count, type, op, call_.peer, comm, &request_);
      case tuttiCallAllReduce:
        return MPI_Iallreduce(inOrInPlace, out, count, type, op, comm, &request_);
      case tuttiCallAllGather:
        return MPI_Iallgather(in, count, type, out, count, type, comm, &request_);
      case tuttiCallReduceScatter:
        return MPI_Ireduce_scatter_block(in, out, count, type, op, comm, &request_);
      case tuttiCallAlltoAll:
        return MPI_Ialltoall(in, count, type, out, count, type, comm, &request_);
      case tuttiCallBarrier:
        return MPI_Ibarrier(comm, &request_);
      default:
        return MPI_ERR_UNSUPPORTED_OPERATION;
    }
  }

  void finish() {
    if (receives() && metOtherExtents()) {
      throw Error(ncclInvalidUsage, "rank " + std::to_string(call_.peer) +
                                        " sent a View with other extents than the one that rank " +
                                        std::to_string(comm_->rank) + " receives into");
    }
    checkMpi(result_, "an MPI call");
    payload_->deliver();
  }

  bool metOtherExtents() const {
    if (cancelled_ != 0) return true;
    // Two sizes can share a tag.
    if (result_ != MPI_SUCCESS) {
      int errorClass = MPI_SUCCESS;
      MPI_Error_class(result_, &errorClass);
      return errorClass == MPI_ERR_TRUNCATE;
    }
    int count = 0;
    MPI_Get_count(&status_, mpiType(call_.datatype), &count);
    return count != static_cast<int>(call_.count);
  }

  std::shared_ptr<OwnedMpiComm> comm_;
  tuttiCall_t call_;
  std::unique_ptr<Payload> payload_;
  MPI_Request request_ = MPI_REQUEST_NULL;
  std::list<MpiOperation*>::iterator listing_;  // Of an open receive.
  Cancelling cancelling_ = Cancelling::No;
  bool over_ = false;
  int result_ = MPI_SUCCESS;
  MPI_Status status_{};
  int cancelled_ = 0;
  char emptyInput_ = 0;
  char emptyOutput_ = 0;
};

}  // namespace detail

class MpiSpace {
 public:
  enum class DeviceViews {
    Detect,  // Direct if MPI says that it is CUDA-aware.
    Direct,
    Staged,  // Through pinned host memory. Host Views are then copied too.
  };

  // Duplicates the communicator, so all its ranks call this together.
  MpiSpace(MPI_Comm comm, DeviceViews deviceViews = DeviceViews::Detect) : deviceViews_(deviceViews) {
    tutti::detail::requireUsable(comm);
    MPI_Comm duplicate = MPI_COMM_NULL;
    detail::checkMpi(MPI_Comm_dup(comm, &duplicate), "MPI_Comm_dup");
    comm_ = std::make_shared<detail::OwnedMpiComm>(duplicate);
#ifdef KOKKOS_ENABLE_CUDA
    cudaAware_ = detail::mpiIsCudaAware();
#endif
  }

  template <class ExecSpace>
  static MpiSpace world(const ExecSpace& /*space*/) {
    return detail::sharedUntilFinalize<MpiSpace, void>([] { return MpiSpace(MPI_COMM_WORLD); });
  }

  int rank() const { return comm_->rank; }
  int size() const { return comm_->size; }

  MpiSpace split(int colour, int key) const {
    MPI_Comm part = MPI_COMM_NULL;
    detail::checkMpi(MPI_Comm_split(comm_->comm, colour, key, &part), "MPI_Comm_split");
    MpiSpace space = *this;
    space.comm_ = std::make_shared<detail::OwnedMpiComm>(part);
    space.scratch_ = std::make_shared<detail::ScratchPool>();
    return space;
  }

  template <class ExecSpace>
  void requireSuits(const ExecSpace& /*space*/) const {}

  template <class ExecSpace>
  bool stages(const ExecSpace& /*space*/, [[maybe_unused]] tuttiCallKind_t kind) const {
    if (detail::kOnHost<ExecSpace>) return deviceViews_ == DeviceViews::Staged;
#ifdef OPEN_MPI
    // Its nonblocking reductions read their buffers on the host, even where it is CUDA-aware.
    if (kind == tuttiCallAllReduce || kind == tuttiCallReduce || kind == tuttiCallReduceScatter) return true;
#endif
    return deviceViews_ == DeviceViews::Staged || (deviceViews_ == DeviceViews::Detect && !cudaAware_);
  }

  // MPI knows nothing of streams, so this waits for the execution space instance.
  template <class ExecSpace>
  Request start(const ExecSpace& space, const tuttiCall_t& call, std::unique_ptr<Payload> payload) const {
    space.fence();
    return Request(std::make_unique<detail::MpiOperation>(comm_, call, std::move(payload)));
  }

  void beginExchange() const {}
  void endExchange() const {}
  const std::shared_ptr<detail::ScratchPool>& scratch() const { return scratch_; }

 private:
  std::shared_ptr<detail::OwnedMpiComm> comm_;
  std::shared_ptr<detail::ScratchPool> scratch_ = std::make_shared<detail::ScratchPool>();
  DeviceViews deviceViews_;
  bool cudaAware_ = false;
};

}  // namespace tutti::kokkos
