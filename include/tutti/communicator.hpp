// One rank of a communicator, with typed calls.
#pragma once

#include <optional>
#include <span>
#include <tutti/group.hpp>
#include <tutti/types.hpp>

namespace tutti {
inline namespace v1 {

struct Options {
  bool hostOnly = false;  // Run on the CPU even where there is a GPU.
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
};

inline ncclUniqueId uniqueId() {
  ncclUniqueId id{};
  detail::check(ncclGetUniqueId(&id));
  return id;
}

// This process's index among those that the launcher started on its host. Use it to choose a device.
inline int localRank() {
  int rank = 0;
  detail::check(tuttiGetLaunchedRank(nullptr, nullptr, &rank));
  return rank;
}

namespace detail {

class HostOnlyScope {
 public:
  explicit HostOnlyScope(bool hostOnly) {
    tuttiSetHostOnly(1, &previous_);
    if (!hostOnly) tuttiSetHostOnly(previous_, nullptr);
  }
  HostOnlyScope(const HostOnlyScope&) = delete;
  HostOnlyScope& operator=(const HostOnlyScope&) = delete;
  ~HostOnlyScope() { tuttiSetHostOnly(previous_, nullptr); }

 private:
  int previous_ = 0;
};

// Defined by <tutti/mpi.hpp>.
template <class MpiComm>
struct MpiBootstrap {
  static_assert(sizeof(MpiComm) == 0, "fromMpi takes an MPI_Comm, and needs <mpi.h> before <tutti/tutti.hpp>");
};

inline void requireSize(const char* call, const char* side, std::size_t size, std::size_t needed) {
  if (size == needed) return;
  refuse(std::string(call) + ": " + side + " has " + std::to_string(size) + " elements, but must have " +
         std::to_string(needed));
}

}  // namespace detail

// A CPU rank's calls return with their results. A GPU rank's return once they are on the stream.
class Communicator {
 public:
  // All the processes that `tutti run -n`, torchrun, mpirun or srun started, or else this one alone.
  static Communicator fromEnv(Options options = {}) {
    const detail::HostOnlyScope scope(options.hostOnly);
    return create([&](ncclComm_t* comm) { return tuttiCommInitFromEnv(comm, &options.config); });
  }

  static Communicator fromId(const ncclUniqueId& id, int rank, int size, Options options = {}) {
    const detail::HostOnlyScope scope(options.hostOnly);
    return create([&](ncclComm_t* comm) { return ncclCommInitRankConfig(comm, size, id, rank, &options.config); });
  }

  // The processes of an MPI communicator, with their ranks in it.
  template <class MpiComm>
  static Communicator fromMpi(MpiComm comm, const Options& options = {}) {
    const auto [id, rank, size] = detail::MpiBootstrap<MpiComm>::initArgsOf(comm);
    return fromId(id, rank, size, options);
  }

  // Every rank, spread over the GPUs if there are any. Give each a thread, or make their calls in a Group.
  static std::vector<Communicator> local(int size, bool hostOnly = false) {
    if (Group::outermost() != nullptr) throw Error(ncclInvalidUsage, "local() cannot be part of a group");
    const detail::HostOnlyScope scope(hostOnly);
    std::vector<ncclComm_t> handles(std::clamp(size, 1, kMostLocalRanks));
    if (size > kMostLocalRanks) detail::refuse("local: " + std::to_string(size) + " ranks are too many");
    const ncclResult_t result = ncclCommInitAll(handles.data(), size, nullptr);
    if (result != ncclInProgress) detail::check(result);
    std::vector<Communicator> ranks(handles.begin(), handles.end());
    for (const Communicator& rank : ranks) detail::check(result, rank.get());
    return ranks;
  }

  Communicator() = default;
  // Takes ownership of the handle.
  explicit Communicator(ncclComm_t comm) : handle_(std::make_shared<ncclComm_t>(comm)) {}
  Communicator(Communicator&& other) noexcept : handle_(std::move(other.handle_)) {}
  Communicator& operator=(Communicator other) noexcept {
    handle_.swap(other.handle_);
    return *this;
  }

  // Waits for the calls. If an exception is leaving the scope it aborts instead, so that the peers get an error.
  ~Communicator() {
    if (get() == nullptr) return;
    (std::uncaught_exceptions() > exceptions_ ? ncclCommAbort : ncclCommDestroy)(std::exchange(*handle_, nullptr));
  }

  ncclComm_t get() const { return handle_ ? *handle_ : nullptr; }
  explicit operator bool() const { return get() != nullptr; }

  int rank() const { return ask(ncclCommUserRank); }
  int size() const { return ask(ncclCommCount); }
  int device() const { return ask(ncclCommCuDevice); }
  bool onGpu() const { return ask(tuttiCommIsGpu) != 0; }

  // Throws if the communicator has failed. On a GPU, call it after waiting for the stream.
  void check() const { detail::check(detail::settledState(get()), get()); }
  std::vector<int> failedRanks() const { return detail::failedRanksOf(get()); }

  template <Input In, OutputFor<In> Out>
  requires Number<ElementOf<In>>
  void allReduce(In&& in, Out&& out, Op op = Op::Sum, cudaStream_t stream = nullptr) const {
    detail::requireSize("allReduce", "the output", count(out), count(in));
    run(ncclAllReduce(data(in), data(out), count(in), type<In>(), ncclRedOp_t(op), get(), stream));
  }

  template <Output Values>
  requires Number<ElementOf<Values>>
  void allReduce(Values&& values, Op op = Op::Sum, cudaStream_t stream = nullptr) const {
    allReduce(values, values, op, stream);
  }

  // Here and below, a buffer that only the root uses may be empty on the other ranks.
  template <Input In, OutputFor<In> Out>
  requires Number<ElementOf<In>>
  void reduce(In&& in, Out&& out, int root, Op op = Op::Sum, cudaStream_t stream = nullptr) const {
    if (rank() == root) detail::requireSize("reduce", "the output", count(out), count(in));
    run(ncclReduce(data(in), data(out), count(in), type<In>(), ncclRedOp_t(op), root, get(), stream));
  }

  template <Input In, OutputFor<In> Out>
  requires Number<ElementOf<In>>
  void reduceScatter(In&& in, Out&& out, Op op = Op::Sum, cudaStream_t stream = nullptr) const {
    detail::requireSize("reduceScatter", "the input", count(in), count(out) * size());
    run(ncclReduceScatter(data(in), data(out), count(out), type<In>(), ncclRedOp_t(op), get(), stream));
  }

  template <Output Values>
  void broadcast(Values&& values, int root, cudaStream_t stream = nullptr) const {
    run(ncclBcast(data(values), bytes(values), ncclUint8, root, get(), stream));
  }

  template <Input In, OutputFor<In> Out>
  void allGather(In&& in, Out&& out, cudaStream_t stream = nullptr) const {
    detail::requireSize("allGather", "the output", count(out), count(in) * size());
    run(ncclAllGather(data(in), data(out), bytes(in), ncclUint8, get(), stream));
  }

  template <Input In, OutputFor<In> Out>
  void gather(In&& in, Out&& out, int root, cudaStream_t stream = nullptr) const {
    if (rank() == root) detail::requireSize("gather", "the output", count(out), count(in) * size());
    run(ncclGather(data(in), data(out), bytes(in), ncclUint8, root, get(), stream));
  }

  template <Input In, OutputFor<In> Out>
  void scatter(In&& in, Out&& out, int root, cudaStream_t stream = nullptr) const {
    if (rank() == root) detail::requireSize("scatter", "the input", count(in), count(out) * size());
    run(ncclScatter(data(in), data(out), bytes(out), ncclUint8, root, get(), stream));
  }

  template <Input In, OutputFor<In> Out>
  void allToAll(In&& in, Out&& out, cudaStream_t stream = nullptr) const {
    const std::size_t ranks = size();
    if (count(in) % ranks != 0) {
      detail::refuse("allToAll: " + std::to_string(count(in)) + " elements do not divide among " +
                     std::to_string(ranks) + " ranks");
    }
    detail::requireSize("allToAll", "the output", count(out), count(in));
    run(ncclAlltoAll(data(in), data(out), bytes(in) / ranks, ncclUint8, get(), stream));
  }

  // With a count for each rank. The blocks lie one after another.
  template <Input In, OutputFor<In> Out>
  void allGather(In&& in, Out&& out, std::span<const std::size_t> counts, cudaStream_t stream = nullptr) const {
    const std::vector<std::size_t> blocks = blockBytes("allGather", "the output", out, counts);
    detail::requireSize("allGather", "the input", count(in), counts[rank()]);
    run(tuttiAllGatherv(data(in), data(out), blocks.data(), nullptr, ncclUint8, get(), stream));
  }

  template <Input In, OutputFor<In> Out>
  requires Number<ElementOf<In>>
  void reduceScatter(In&& in, Out&& out, std::span<const std::size_t> counts, Op op = Op::Sum,
                     cudaStream_t stream = nullptr) const {
    blockBytes("reduceScatter", "the input", in, counts);
    detail::requireSize("reduceScatter", "the output", count(out), counts[rank()]);
    run(tuttiReduceScatterv(data(in), data(out), counts.data(), nullptr, type<In>(), ncclRedOp_t(op), get(), stream));
  }

  template <Input In, OutputFor<In> Out>
  void allToAll(In&& in, std::span<const std::size_t> inCounts, Out&& out, std::span<const std::size_t> outCounts,
                cudaStream_t stream = nullptr) const {
    const std::vector<std::size_t> sent = blockBytes("allToAll", "the input", in, inCounts);
    const std::vector<std::size_t> received = blockBytes("allToAll", "the output", out, outCounts);
    run(tuttiAlltoAllv(data(in), sent.data(), nullptr, data(out), received.data(), nullptr, ncclUint8, get(), stream));
  }

  // Put transfers that depend on each other in a Group.
  template <Input In>
  void send(In&& in, int peer, cudaStream_t stream = nullptr) const {
    run(ncclSend(data(in), bytes(in), ncclUint8, peer, get(), stream));
  }

  template <Output Out>
  void recv(Out&& out, int peer, cudaStream_t stream = nullptr) const {
    run(ncclRecv(data(out), bytes(out), ncclUint8, peer, get(), stream));
  }

  void barrier(cudaStream_t stream = nullptr) const { run(tuttiBarrier(get(), stream)); }

  // Raises a signal on a peer, and waits for a peer's. Window::put raises one too.
  void signal(int peer, cudaStream_t stream = nullptr) const { run(ncclSignal(peer, 0, 0, 0, get(), stream)); }
  void waitSignal(int peer, int signals = 1, cudaStream_t stream = nullptr) const {
    ncclWaitSignalDesc_t awaited{signals, peer, 0, 0};
    run(ncclWaitSignal(1, &awaited, get(), stream));
  }

  // Ranks of equal colour come together, ordered by key and then by rank. A rank with none gets an empty Communicator.
  Communicator split(std::optional<int> colour, int key = 0) const {
    if (colour && *colour < 0) detail::refuse("split: the colour " + std::to_string(*colour) + " is negative");
    return derive([&](ncclComm_t* child) {
      return ncclCommSplit(get(), colour.value_or(NCCL_SPLIT_NOCOLOR), key, child, nullptr);
    });
  }

  // Only the ranks that stay call it.
  Communicator shrink(std::vector<int> excluded) const {
    return derive([&](ncclComm_t* child) {
      return ncclCommShrink(get(), excluded.data(), static_cast<int>(excluded.size()), child, nullptr,
                            NCCL_SHRINK_DEFAULT);
    });
  }

  // After a failure: the ranks that are left, in their old order. All of them call it.
  Communicator shrinkToSurvivors() const {
    return derive([&](ncclComm_t* child) { return tuttiCommShrinkToSurvivors(get(), child, nullptr); });
  }

  // Lets shrinking go ahead on the smaller side of a network partition.
  void allowMinority(bool allow = true) const { detail::check(tuttiCommAllowMinority(get(), allow ? 1 : 0), get()); }

  // From any thread: makes the calls under way fail, and refuses new ones.
  void revoke() const { detail::check(ncclCommRevoke(get(), NCCL_REVOKE_DEFAULT), get()); }

  // Ends it without waiting for its calls, and leaves this object empty.
  void abort() {
    if (get() != nullptr) detail::check(ncclCommAbort(std::exchange(*handle_, nullptr)));
  }

 private:
  template <class T>
  friend class Window;

  static constexpr int kMostLocalRanks = 1 << 16;

  template <class Make>
  static Communicator create(const Make& make) {
    Communicator made(nullptr);
    made.run(make(made.handle_.get()));
    return made;
  }

  template <class Make>
  Communicator derive(const Make& make) const {
    Communicator made(nullptr);
    Group::involve(made.handle_);
    run(make(made.handle_.get()));
    return made;
  }

  void run(ncclResult_t result) const {
    detail::check(result, get());
    Group::involve(handle_);
  }

  template <class Query>
  int ask(Query query) const {
    int answer = 0;
    detail::check(query(get(), &answer), get());
    return answer;
  }

  template <class Range>
  static constexpr ncclDataType_t type() {
    return DataTypeOf<ElementOf<Range>>::value;
  }
  static auto* data(auto& range) { return std::ranges::data(range); }
  static std::size_t count(auto& range) { return std::ranges::size(range); }
  static std::size_t bytes(auto& range) { return count(range) * sizeof(*data(range)); }

  std::vector<std::size_t> blockBytes(const char* call, const char* side, auto& range,
                                      std::span<const std::size_t> counts) const {
    detail::requireSize(call, "the list of counts", counts.size(), size());
    std::vector<std::size_t> blocks;
    std::size_t total = 0;
    for (const std::size_t block : counts) {
      if (__builtin_add_overflow(total, block, &total)) detail::refuse(std::string(call) + ": a count is too large");
      blocks.push_back(block * sizeof(*data(range)));
    }
    detail::requireSize(call, side, count(range), total);
    return blocks;
  }

  std::shared_ptr<ncclComm_t> handle_;  // At a fixed address, since a group's end may write it.
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace v1
}  // namespace tutti
