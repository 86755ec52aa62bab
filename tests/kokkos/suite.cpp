// The Kokkos layer, over either communication space. Usage, under a launcher: kokkos_suite tutti|mpi
#include <array>
#include <atomic>
#include <numeric>
#include <random>
#include <tutti/kokkos.hpp>

#include "../cpp/harness.h"
#include "elements.h"

namespace {

namespace comm = tutti::kokkos;
using Exec = Kokkos::DefaultExecutionSpace;
using Ints = std::vector<int>;
using Line = Kokkos::View<int*>;
using Strided = Kokkos::View<int***, Kokkos::LayoutStride>;
using Size = std::array<int, 3>;
using comm::Request;
using elements::read;
using elements::write;

constexpr bool kOnHost = comm::detail::kOnHost<Exec>;
constexpr int kUntouched = -7;
// More than any transport buffers, so that a send needs its receiver.
constexpr int kLong = 400000;

struct Particle {
  bool operator==(const Particle&) const = default;
  short kind;
  char flags[3];
};

// What a rank contributes.
Ints pattern(int rank, std::size_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 1000000 * rank + 1);
  return values;
}

Ints patternSum(int ranks, std::size_t count) {
  Ints sums = pattern(0, count);
  for (int& sum : sums) sum = sum * ranks + 500000 * ranks * (ranks - 1);
  return sums;
}

Line line(const Ints& values) { return write(Line("line", values.size()), values); }

// The elements of `whole` that are in block `block` along a dimension.
Ints blockOf(const Ints& whole, Size size, int dimension, int block, int blocks) {
  Ints taken;
  for (int index = 0; index < std::ssize(whole); ++index) {
    const Size at{index / size[2] / size[1], index / size[2] % size[1], index % size[2]};
    if (at[dimension] / (size[dimension] / blocks) == block) taken.push_back(whole[index]);
  }
  return taken;
}

// A View whose dimensions lie in memory in a random order, often with gaps, which must stay as they are.
class Scattered {
 public:
  Scattered(Size size, std::mt19937& random) {
    Size order{0, 1, 2};
    std::shuffle(order.begin(), order.end(), random);
    Kokkos::LayoutStride layout(size[0], 0, size[1], 0, size[2], 0);
    std::size_t span = random() % 4 == 0 ? 2 : 1;
    for (const int dimension : order) {
      layout.stride[dimension] = span;
      span *= std::max(size[dimension], 1) + (random() % 4 == 0 ? 1 : 0);
    }
    memory_ = line(Ints(span, kUntouched));
    view = Strided(memory_.data(), layout);
  }

  Ints result() const {
    const Ints all = read(memory_);
    CHECK(std::count(all.begin(), all.end(), kUntouched) + view.size() == all.size());
    return read(view);
  }

  Strided view;

 private:
  Line memory_;
};

#ifdef KOKKOS_ENABLE_CUDA
// Holds up a stream of its own while it lives, unless that takes so long that something must be waiting for it.
class Bystander {
 public:
  Bystander() {
    cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
    cudaLaunchHostFunc(stream_, hold, this);
  }
  ~Bystander() {
    released_ = true;
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
  }

  bool stillHeld() const { return cudaStreamQuery(stream_) == cudaErrorNotReady; }

 private:
  static void hold(void* self) {
    for (int nap = 0; nap < 10000 && !static_cast<Bystander*>(self)->released_; ++nap) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  cudaStream_t stream_ = nullptr;
  std::atomic<bool> released_ = false;
};
#endif

// Counts what a pool holds.
struct CountedSpace {
  static void* allocate(const char* /*label*/, std::size_t bytes) {
    held += bytes;
    return std::malloc(bytes);
  }
  static void deallocate(const char* /*label*/, void* data, std::size_t bytes) {
    freed += bytes;
    std::free(data);
  }

  static inline std::size_t held = 0;
  static inline std::size_t freed = 0;
};

void scratchIsBoundedByWhatIsNeededAtOnce() {
  using comm::detail::ScratchPool;
  constexpr std::size_t kNeeded = 32 << 20;
  auto pool = std::make_shared<ScratchPool>();
  const auto acquireAtOnce = [&](std::size_t count, std::size_t bytes) {
    std::vector<ScratchPool::Allocation> allocations(count);
    for (auto& allocation : allocations) allocation = ScratchPool::acquire<CountedSpace>(pool, bytes);
    std::vector<std::uintptr_t> starts(count);
    for (std::size_t index = 0; index < count; ++index) {
      starts[index] = reinterpret_cast<std::uintptr_t>(allocations[index].data());
    }
    std::sort(starts.begin(), starts.end());
    for (std::size_t index = 1; index < count; ++index) CHECK(starts[index] - starts[index - 1] >= bytes);
  };
  for (std::size_t bytes = 1000; bytes <= kNeeded / 2; bytes += bytes / 8) {
    acquireAtOnce(2, bytes);
    CHECK(CountedSpace::held <= 4 * (2 * bytes));
  }
  for (std::size_t count = 256; count > 0; count /= 2) acquireAtOnce(count, kNeeded / count);
  CHECK(CountedSpace::held <= 4 * kNeeded && CountedSpace::freed == 0);
  pool.reset();
  CHECK(CountedSpace::freed == CountedSpace::held);
}

[[maybe_unused]] void ranksTakeDevicesInTurn() {
  const auto chosen = [](int devices) {
    comm::detail::chooseDeviceAmong(devices);
    return std::stoi(std::getenv("KOKKOS_DEVICE_ID"));
  };
  unsetenv("KOKKOS_MAP_DEVICE_ID_BY");
  unsetenv("KOKKOS_DEVICE_ID");
  CHECK(chosen(2) == tutti::localRank() % 2);
  setenv("KOKKOS_DEVICE_ID", "5", 1);
  CHECK(chosen(8) == 5);
}

struct AddOne {
  KOKKOS_FUNCTION void operator()(int index) const { ++view(index); }
  Kokkos::View<int*, Kokkos::LayoutStride> view;
};

template <class Space>
class Suite {
 public:
  using Handle = comm::Handle<Exec, Space>;

  explicit Suite(const Handle& handle) : handle_(handle) {}

  void run() {
    for (int trial = 0; trial < 24; ++trial) anyLayout(trial);
    otherLayoutOfTravel();
    anyRankAndType();
    reductions();
    overlappingViews();
    receiveFirst();
    if (ranks_ > 1) workAfterAReceiveSeesItsData();
    requestsKeepViewsAlive();
    wrongExtents();
    splitHandles();
    if (ranks_ > 1) wrongExtentsAtTheOtherEnd();
    if (ranks_ > 1) aLongSendStaysOutOfAShorterView();
    if (ranks_ > 1 && !kIsTutti) transfersInTheWrongOrder();
    if (ranks_ > 1 && !kIsTutti) earlyMessagesAreNoMismatch();
    if (ranks_ > 1 && kIsTutti) wrongExtentsInACollective();
    if (ranks_ > 1) anExceptionDoesNotWaitForPeers();
    if (ranks_ > 1 && kOnHost) requestsEndOneByOne();
#ifdef KOKKOS_ENABLE_CUDA
    streamOrder();
#endif
    comm::barrier(handle_).wait();
  }

 private:
  static constexpr bool kIsTutti = requires(Space space) { space.communicator(); };

  template <class In, class Out>
  void shift(const In& in, const Out& out) const {
    auto requests = comm::exchange(handle_, [&] {
      return std::array{comm::recv(handle_, out, previous_), comm::send(handle_, in, next_)};
    });
    comm::wait_all(requests);
  }

  // All ranks have the same extents, but each its own strides.
  void anyLayout(int trial) const {
    std::mt19937 common(trial);
    std::mt19937 own(100 * trial + rank_);
    Size size{};
    for (int& extent : size) extent = 1 + static_cast<int>(common() % 4);
    if (trial == 0) size[1] = 0;
    if (trial == 1 || trial == 2) size = {1, 2, 5000};
    const int dimension = trial % 3;
    const int root = trial % ranks_;
    Size wholeSize = size;
    wholeSize[dimension] *= ranks_;
    const auto blockAt = [&](const Ints& whole, int block) {
      return blockOf(whole, wholeSize, dimension, block, ranks_);
    };
    const auto fresh = [&](Size extents) { return Scattered(extents, own); };
    const Scattered in = fresh(size);
    const Scattered wholeIn = fresh(wholeSize);
    const std::size_t count = in.view.size();
    write(in.view, pattern(rank_, count));
    write(wholeIn.view, pattern(rank_, count * ranks_));

    const std::array out{fresh(size), fresh(size),      fresh(size),     fresh(size),
                         fresh(size), fresh(wholeSize), fresh(wholeSize)};
    if (rank_ == root) write(out[1].view, pattern(root, count));
    auto shifting = comm::exchange(handle_, [&] {
      return std::array{comm::recv(handle_, out[0].view, previous_), comm::send(handle_, in.view, next_)};
    });
    std::array requests{comm::broadcast(handle_, out[1].view, root),
                        comm::reduce(handle_, in.view, rank_ == root ? out[2].view : Strided(), root, comm::Sum{}),
                        comm::allreduce(handle_, in.view, out[3].view, comm::Sum{}),
                        comm::reduce_scatter(handle_, wholeIn.view, out[4].view, comm::Sum{}),
                        comm::allgather(handle_, in.view, out[5].view),
                        comm::alltoall(handle_, wholeIn.view, out[6].view, dimension)};
    comm::wait_all(requests);
    comm::wait_all(shifting);
    CHECK(out[0].result() == pattern(previous_, count));
    CHECK(out[1].result() == pattern(root, count));
    CHECK(rank_ != root || out[2].result() == patternSum(ranks_, count));
    CHECK(out[3].result() == patternSum(ranks_, count));
    CHECK(out[4].result() == blockAt(patternSum(ranks_, count * ranks_), rank_));
    for (int peer = 0; peer < ranks_; ++peer) {
      CHECK(blockAt(out[5].result(), peer) == pattern(peer, count));
      CHECK(blockAt(out[6].result(), peer) == blockAt(pattern(peer, count * ranks_), rank_));
    }
    comm::allreduce(handle_, in.view, comm::Max{}).wait();
    CHECK(in.result() == pattern(ranks_ - 1, count));
  }

  void otherLayoutOfTravel() const {
    using Other = std::conditional_t<kOnHost, Kokkos::LayoutLeft, Kokkos::LayoutRight>;
    const comm::Handle<Exec, Space, Other> other(Exec(), handle_.comm());
    const auto in = write(Kokkos::View<int**, Kokkos::LayoutLeft>("left", 3, 5), pattern(rank_, 15));
    const Kokkos::View<int***, Kokkos::LayoutRight> stacked("right", ranks_, 3, 5);
    for (const bool usual : {true, false}) {
      write(stacked, Ints(15 * ranks_));
      (usual ? comm::allgather(handle_, in, stacked) : comm::allgather(other, in, stacked)).wait();
      for (int peer = 0; peer < ranks_; ++peer) {
        CHECK(blockOf(read(stacked), {ranks_, 3, 5}, 0, peer, ranks_) == pattern(peer, 15));
      }
    }
  }

  void anyRankAndType() const {
    const auto scalar = write(Kokkos::View<int>("scalar"), {rank_});
    const Line all("all", ranks_);
    comm::allgather(handle_, scalar, all).wait();
    CHECK(read(all).back() == ranks_ - 1 && read(all).front() == 0);

    using Left = Kokkos::View<int* [2][1][2][3][2][1][2], Kokkos::LayoutLeft>;
    const Kokkos::View<int********, Kokkos::LayoutRight> right("right", 2, 2, 1, 2, 3, 2, 1, 2);
    shift(Left::const_type(write(Left("left", 2), pattern(rank_, 96))), right);
    CHECK(read(right) == pattern(previous_, 96));

    const auto particleOf = [](int rank) {
      return Particle{static_cast<short>(rank), {1, 2, static_cast<char>(rank)}};
    };
    const Kokkos::View<Particle*> particles("particles", 2);
    shift(write(Kokkos::View<Particle*>("mine", 2), {particleOf(9), particleOf(rank_)}), particles);
    CHECK(read(particles) == std::vector{particleOf(9), particleOf(previous_)});

    using Complex = Kokkos::complex<double>;
    const auto numbers = write(Kokkos::View<Complex*>("numbers", 2), {Complex(1, -2), Complex(0.5, rank_)});
    comm::allreduce(handle_, numbers, comm::Sum{}).wait();
    CHECK(read(numbers) ==
          std::vector{Complex(ranks_, -2 * ranks_), Complex(0.5 * ranks_, 0.5 * ranks_ * (ranks_ - 1))});
  }

  void reductions() const {
    const auto reduced = [&](int value, auto op) {
      const Line view = line({value});
      comm::allreduce(handle_, view, op).wait();
      return read(view)[0];
    };
    const int mask = (1 << ranks_) - 1;
    CHECK(reduced(2, comm::Prod{}) == 1 << ranks_);
    CHECK(reduced(1 - rank_, comm::Min{}) == 2 - ranks_);
    CHECK(reduced(1 << rank_ | 1, comm::BOr{}) == mask);
    CHECK(reduced(~(1 << rank_), comm::BAnd{}) == ~mask);
    CHECK(reduced(1 << rank_ | 256, comm::BXor{}) == (mask | ranks_ % 2 * 256));
  }

  void overlappingViews() const {
    const Line whole = line(pattern(rank_, 2 * ranks_));
    const Line own(whole, Kokkos::make_pair(2 * rank_, 2 * rank_ + 2));
    comm::reduce_scatter(handle_, whole, own, comm::Sum{}).wait();
    comm::allgather(handle_, own, whole).wait();
    CHECK(read(whole) == patternSum(ranks_, 2 * ranks_));
    comm::alltoall(handle_, whole, whole).wait();
    CHECK(read(whole).back() == patternSum(ranks_, 2 * ranks_)[2 * rank_ + 1]);
  }

  void receiveFirst() const {
    const std::array sent{line(pattern(rank_, kLong)), line(pattern(rank_ + 10, kLong))};
    const std::array received{Line("below", kLong), Line("above", kLong)};
    auto requests = comm::exchange(handle_, [&] {
      return std::array{comm::recv(handle_, received[0], previous_), comm::recv(handle_, received[1], next_),
                        comm::send(handle_, sent[0], next_), comm::send(handle_, sent[1], previous_)};
    });
    while (!comm::test(requests[1])) std::this_thread::yield();
    int completed = 1;
    while (const auto index = comm::wait_any(requests)) completed += requests[*index].pending() ? 100 : 1;
    CHECK(completed == 4);
    CHECK(read(received[0]) == pattern(previous_, kLong) && read(received[1]) == pattern(next_ + 10, kLong));
  }

  // Each rank adds one and passes it on. On a stream nothing is awaited in between.
  void workAfterAReceiveSeesItsData() const {
    using Spaced = Kokkos::View<int*, Kokkos::LayoutStride>;
    for (const int stride : {1, 2}) {
      const Spaced view(Kokkos::view_alloc("relayed"), Kokkos::LayoutStride(kLong, stride));
      if (rank_ == 0) write(view, pattern(0, kLong));
      std::array<Request, 2> requests;
      if (rank_ > 0) requests[0] = comm::recv(handle_, view, previous_);
      if (kOnHost || !kIsTutti) requests[0].wait();
      Kokkos::parallel_for(Kokkos::RangePolicy<Exec>(handle_.space(), 0, kLong), AddOne{view});
      if (next_ > 0) requests[1] = comm::send(handle_, view, next_);
      comm::wait_all(requests);
      handle_.space().fence();
      Ints expected = pattern(0, kLong);
      for (int& value : expected) value += rank_ + 1;
      CHECK(read(view) == expected);
    }
  }

  void requestsKeepViewsAlive() const {
    const Line out("out", kLong);
    Line in = line(pattern(rank_, kLong));
    const int users = in.use_count();
    Request sending;
    comm::exchange(handle_, [&] {
      sending = comm::send(handle_, in, next_);
      CHECK(in.use_count() == users + 1);
      in = Line();
      const Request awaitedByItsDestructor = comm::recv(handle_, out, previous_);
    });
    comm::wait(sending);
    CHECK(out.use_count() == 1 && read(out) == pattern(previous_, kLong));
  }

  void wrongExtents() const {
    using Plane = Kokkos::View<int**>;
    const Plane wide("wide", 3, 4);
    const Plane tall("tall", 4, 3);
    const Line odd("odd", 2 * ranks_ + 1);
    const Line two("two", 2);
    CHECK_THROWS("(3, 4) but the output (4, 3)", comm::allreduce(handle_, wide, tall, comm::Sum{}).wait());
    CHECK_THROWS("(3, 4) but the output (4, 3)", comm::reduce(handle_, wide, tall, rank_, comm::Sum{}).wait());
    CHECK_THROWS("(3, 4) but the output (4, 3)", comm::alltoall(handle_, wide, tall).wait());
    CHECK_THROWS("blocks of (2)", comm::allgather(handle_, two, odd).wait());
    CHECK_THROWS("blocks of (2)", comm::reduce_scatter(handle_, odd, two, comm::Sum{}).wait());
    CHECK_THROWS("does not divide", comm::alltoall(handle_, odd, odd, ranks_ > 1 ? 0 : 1).wait());
    CHECK_THROWS("rank -1 is not one of", comm::send(handle_, two, -1).wait());
    CHECK_THROWS("is not one of", comm::broadcast(handle_, two, ranks_).wait());
    CHECK_THROWS("never allocated", comm::allgather(handle_, Kokkos::View<int>(), Line("all", ranks_)).wait());
  }

  // Every rank has it before any breaks it, or a slow host would get the failure from its split.
  Handle expendable() const {
    Handle copy = handle_.split(0);
    comm::barrier(handle_).wait();
    return copy;
  }

  // A rank that only sends need not notice.
  template <class Start>
  static void awaitDoomedSend(const Start& start) {
    try {
      start().wait();
    } catch (const tutti::Error& error) {
      CHECK(error.code() == ncclInvalidUsage);
    }
  }

  template <class Sent, class Received>
  void expectMismatch(const Sent& sent, const Received& received) const {
    const Handle doomed = expendable();
    if (rank_ == 0) awaitDoomedSend([&] { return comm::send(doomed, sent, 1); });
    if (rank_ == 1) CHECK(CHECK_THROWS("rank 0", comm::recv(doomed, received, 0).wait()).code() == ncclInvalidUsage);
    comm::barrier(handle_).wait();
  }

  void wrongExtentsAtTheOtherEnd() const {
    using Plane = Kokkos::View<int**>;
    for (const Size size : {Size{3, 3}, Size{3, 5}, Size{4, 3}, Size{0, 4}}) {
      expectMismatch(Plane("sent", 3, 4), Plane("received", size[0], size[1]));
    }
    expectMismatch(Line("empty", 0), Line("received", 4));
    expectMismatch(Line("ints", 4), Kokkos::View<double*>("doubles", 2));
  }

  void aLongSendStaysOutOfAShorterView() const {
    for (const int length : {1, kLong / 4, kLong - 1}) {
      const Line memory = line(Ints(kLong, kUntouched));
      expectMismatch(line(pattern(0, kLong)), Line(memory, Kokkos::make_pair(0, length)));
      const Ints after = read(memory);
      CHECK(std::count(after.begin() + length, after.end(), kUntouched) == kLong - length);
    }
  }

  // Both ranks wait for a send first, which ends only once the other has dealt with its receive.
  void transfersInTheWrongOrder() const {
    const Handle doomed = expendable();
    const std::array sent{Line("longer", kLong), Line("shorter", kLong / 2)};
    const std::array received{Line("shorter", kLong / 2), Line("longer", kLong)};
    const int peer = 1 - rank_;
    if (rank_ < 2) {
      auto requests = comm::exchange(doomed, [&] {
        return std::array{comm::send(doomed, sent[0], peer), comm::send(doomed, sent[1], peer),
                          comm::recv(doomed, received[0], peer), comm::recv(doomed, received[1], peer)};
      });
      for (const int index : {0, 1}) awaitDoomedSend([&] { return std::move(requests[index]); });
      for (const int index : {2, 3}) CHECK_THROWS("other extents", requests[index].wait());
    }
    comm::barrier(handle_).wait();
  }

  // Messages for later receives lie unmatched while the first receive is under way.
  void earlyMessagesAreNoMismatch() const {
    const std::array views{line(pattern(rank_, kLong)), line(pattern(rank_, 3))};
    if (rank_ == 0) {
      std::array requests{comm::send(handle_, views[0], 1), comm::send(handle_, views[1], 1)};
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      comm::wait_all(requests);
    }
    for (const Line& view : views) {
      if (rank_ == 1) comm::recv(handle_, view, 0).wait();
      CHECK(rank_ > 1 || read(view) == pattern(0, view.size()));
    }
  }

  void wrongExtentsInACollective() const {
    using Plane = Kokkos::View<int**>;
    const auto expectFromAll = [&](Size first, Size others) {
      const Handle doomed = expendable();
      const Size size = rank_ == 0 ? first : others;
      CHECK_THROWS("other extents", comm::allreduce(doomed, Plane("view", size[0], size[1]), comm::Sum{}).wait());
      comm::barrier(handle_).wait();
    };
    expectFromAll({3, 4}, {4, 3});
    expectFromAll({0, 1}, {4, 1});
    for (const bool rootIsEmpty : {true, false}) {
      const Handle doomed = expendable();
      const auto broadcast = [&] {
        return comm::broadcast(doomed, Line("view", rootIsEmpty == (rank_ == 0) ? 0 : 4), 0);
      };
      if (rank_ == 0) awaitDoomedSend(broadcast);
      if (rank_ != 0) CHECK_THROWS("other extents", broadcast().wait());
      comm::barrier(handle_).wait();
    }
  }

  void anExceptionDoesNotWaitForPeers() const {
    const Handle doomed = expendable();
    const Line view = line(pattern(rank_, 4));
    if (rank_ == 0) {
      CHECK_THROWS("not one of", Request unanswered = comm::recv(doomed, view, 1);
                   comm::send(doomed, view, ranks_).wait());
    }
    comm::barrier(handle_).wait();
    if (kIsTutti || rank_ > 1) return;
    (rank_ == 0 ? comm::recv(doomed, view, 1) : comm::send(doomed, view, 0)).wait();
    CHECK(read(view) == pattern(1, 4));
  }

  void splitHandles() const {
    const Handle half = handle_.split(rank_ % 2, -rank_);
    CHECK(half.size() == (ranks_ + 1 - rank_ % 2) / 2 && half.rank() == half.size() - 1 - rank_ / 2);
    const Line view = line({rank_});
    comm::allreduce(half, view, comm::Min{}).wait();
    CHECK(read(view)[0] == rank_ % 2);
  }

  // Each step can happen only if the one before it ended while an earlier request was still pending.
  void requestsEndOneByOne() const {
    const Handle other = handle_.split(0);
    const Line late("late", kLong);
    const Line early("early", kLong);
    std::array<Request, 2> requests;
    if (rank_ == 0) {
      requests = {comm::recv(handle_, late, 1), comm::recv(other, early, 1)};
      CHECK(!requests[0].test() && !requests[1].test());
    }
    CHECK(handle_.split(0).size() == ranks_);
    comm::barrier(handle_).wait();
    if (rank_ == 0) {
      CHECK(comm::wait_any(requests) == 1U && requests[0].pending());
      comm::send(handle_, early, 1).wait();
      CHECK(comm::wait_any(requests) == 0U && !comm::wait_any(requests));
      CHECK(read(late) == pattern(1, kLong));
    } else if (rank_ == 1) {
      comm::send(other, line(pattern(1, kLong)), 0).wait();
      comm::recv(handle_, late, 0).wait();
      requests[0] = comm::send(handle_, late, 0);
    }
    // Rank 1's send has to go on while it waits in another communicator.
    comm::barrier(other).wait();
  }

#ifdef KOKKOS_ENABLE_CUDA
  void streamOrder() const {
    const Exec instance = Kokkos::Experimental::partition_space(Exec(), 1)[0];
    const Handle handle(instance, handle_.comm());
    const Kokkos::View<int**, Kokkos::LayoutRight> table("table", kLong, 2);
    const Kokkos::View<int*, Kokkos::LayoutStride> first = Kokkos::subview(table, Kokkos::ALL, 0);
    const Kokkos::View<int*, Kokkos::LayoutStride> second = Kokkos::subview(table, Kokkos::ALL, 1);
    const Kokkos::RangePolicy<Exec> range(instance, 0, kLong);
    // The first pass loads the kernels, which can wait for the whole device.
    for (const bool watched : {false, true}) {
      write(first, pattern(rank_, kLong));
      {
        const auto bystander = watched ? std::make_unique<Bystander>() : nullptr;
        Kokkos::parallel_for(range, AddOne{first});
        Request reducing = comm::allreduce(handle, first, comm::Max{});
        if (!kIsTutti) reducing.wait();
        Kokkos::parallel_for(range, AddOne{first});
        auto shifting = comm::exchange(handle, [&] {
          return std::array{comm::recv(handle, second, previous_), comm::send(handle, first, next_)};
        });
        if (!kIsTutti) comm::wait_all(shifting);
        Kokkos::parallel_for(range, AddOne{second});
        comm::wait_all(shifting);
        reducing.wait();
        CHECK(!watched || bystander->stillHeld());
      }
      Ints expected = pattern(ranks_ - 1, kLong);
      for (int& value : expected) value += 3;
      CHECK(read(second) == expected);
    }
  }
#endif

  Handle handle_;
  int rank_ = handle_.rank();
  int ranks_ = handle_.size();
  int next_ = (rank_ + 1) % ranks_;
  int previous_ = (rank_ + ranks_ - 1) % ranks_;
};

#if TUTTI_KOKKOS_MPI_SPACE
void runOverMpi() {
  using Handle = comm::Handle<Exec, comm::MpiSpace>;
  const Handle world;
  Suite<comm::MpiSpace>(world).run();
  if (!world.comm().stages(Exec(), tuttiCallSend)) {
    if (world.rank() == 0) std::puts("MPI took the Views directly; now staging them");
    Suite<comm::MpiSpace>(Handle({MPI_COMM_WORLD, comm::MpiSpace::DeviceViews::Staged})).run();
  }
#if TUTTI_KOKKOS_TUTTI_SPACE
  MPI_Comm reversed = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -world.rank(), &reversed);
  const comm::Handle deduced(Exec(), comm::TuttiSpace(tutti::Communicator::fromMpi(reversed, {.hostOnly = kOnHost})));
  MPI_Comm_free(&reversed);
  const Line view = line({world.rank()});
  comm::broadcast(deduced, view, 0).wait();
  CHECK(read(view)[0] == world.size() - 1);
#endif
}
#endif

}  // namespace

int main(int argc, char** argv) {
  const std::string_view space = argc > 1 ? argv[1] : "";
  scratchIsBoundedByWhatIsNeededAtOnce();
  comm::choose_device_by_local_rank();
#if TUTTI_KOKKOS_TUTTI_SPACE
  if (space == "tutti") {
    const Kokkos::ScopeGuard kokkos(argc, argv);
    Suite<comm::TuttiSpace>(comm::Handle<>()).run();
    ranksTakeDevicesInTurn();
    return 0;
  }
#endif
#if TUTTI_KOKKOS_MPI_SPACE
  if (space == "mpi") {
    CHECK_THROWS("call MPI_Init first", comm::MpiSpace(MPI_COMM_WORLD, comm::MpiSpace::DeviceViews::Detect));
    MPI_Init(&argc, &argv);
    const Kokkos::ScopeGuard kokkos(argc, argv);
    runOverMpi();
    return MPI_Finalize();
  }
#endif
  std::fputs("Usage: kokkos_suite tutti|mpi\n", stderr);
  return 2;
}
