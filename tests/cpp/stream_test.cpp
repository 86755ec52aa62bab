// The Kokkos layer's path for GPUs, below the Views: stream order, exchanges and events, on the host runtime's streams.
#include <array>
#include <functional>
#include <latch>
#include <tutti/kokkos/stream_operation.hpp>

#include "harness.h"

namespace {

namespace comm = tutti::kokkos;
using comm::Request;

// A call on pageable memory would be synchronous.
template <class T>
struct Pinned {
  using value_type = T;

  static T* allocate(std::size_t count) {
    void* memory = nullptr;
    CHECK(cudaMallocHost(&memory, count * sizeof(T)) == cudaSuccess);
    return static_cast<T*>(memory);
  }
  static void deallocate(T* memory, std::size_t /*count*/) { cudaFreeHost(memory); }
  bool operator==(const Pinned&) const = default;
};
using Ints = std::vector<int, Pinned<int>>;

constexpr std::size_t kLong = 400000;

// Unpacks by a job on the stream, as a kernel would.
class StreamedPayload final : public comm::Payload {
 public:
  StreamedPayload(cudaStream_t stream, std::function<void()> job) : stream_(stream), job_(std::move(job)) {}

  bool unpack() override {
    return cudaLaunchHostFunc(
               stream_, [](void* self) { static_cast<StreamedPayload*>(self)->job_(); }, this) == cudaSuccess;
  }
  void fence() override { cudaStreamSynchronize(stream_); }

 private:
  cudaStream_t stream_;
  std::function<void()> job_;
};

class Rank {
 public:
  explicit Rank(const tutti::Communicator& communicator)
      : number(communicator.rank()), queue_(std::make_shared<comm::detail::StreamQueue>(communicator)) {
    cudaSetDevice(communicator.device());
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    ownedStream_.reset(stream);
  }
  // On the stream of another communicator's rank.
  Rank(const tutti::Communicator& communicator, const Rank& neighbour)
      : number(communicator.rank()),
        stream(neighbour.stream),
        queue_(std::make_shared<comm::detail::StreamQueue>(communicator)) {}

  const tutti::Communicator& communicator() const { return queue_->comm(); }

  Request start(
      tuttiCallKind_t kind, const int* in, int* out, std::size_t count, int other = 0,
      std::function<void()> unpack = [] {}, std::uint16_t label = 0) const {
    const tuttiCall_t call{kind, in, out, count, ncclInt, ncclSum, other, label};
    return Request(std::make_unique<comm::detail::StreamOperation>(
        queue_, stream, call, std::make_unique<StreamedPayload>(stream, std::move(unpack))));
  }

  template <class Body>
  auto exchange(const Body& body) const {
    queue_->beginExchange();
    auto requests = body();
    queue_->endExchange();
    return requests;
  }

  const int number;
  const int peer = 1 - number;
  cudaStream_t stream = nullptr;

 private:
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> ownedStream_{nullptr, cudaStreamDestroy};
  std::shared_ptr<comm::detail::StreamQueue> queue_;
};

void holdUntil(std::latch& gate, cudaStream_t stream) {
  cudaLaunchHostFunc(
      stream, [](void* latch) { static_cast<std::latch*>(latch)->wait(); }, &gate);
}

void workAfterAReceiveSeesItsData(const Rank& rank) {
  Ints data(kLong, rank.number == 0 ? 5 : 0);
  Ints seen(kLong);
  Request request =
      rank.start(rank.number == 0 ? tuttiCallSend : tuttiCallRecv, data.data(), data.data(), kLong, rank.peer);
  cudaMemcpyAsync(seen.data(), data.data(), kLong * sizeof(int), cudaMemcpyDefault, rank.stream);
  CHECK(cudaStreamSynchronize(rank.stream) == cudaSuccess && seen == Ints(kLong, 5) && request.test());
}

// Each rank first waits for its receive, which the peer's send in the other communicator must complete without being
// waited for.
void twoCommunicatorsDoNotStallEachOther(const Rank& rank) {
  const tutti::Communicator second = rank.communicator().split(0, 0);
  const Rank twin(second);
  const Ints sent(kLong, rank.number + 1);
  Ints received(kLong);
  Request sending = (rank.number == 0 ? rank : twin).start(tuttiCallSend, sent.data(), nullptr, kLong, rank.peer);
  (rank.number == 0 ? twin : rank).start(tuttiCallRecv, nullptr, received.data(), kLong, rank.peer).wait();
  sending.wait();
  CHECK(received == Ints(kLong, rank.peer + 1));
}

void exchangesNestAndTakeCollectives(const Rank& rank) {
  const Ints sent(kLong, rank.number + 1);
  Ints received(kLong);
  Ints sum(kLong);
  auto requests = rank.exchange([&] {
    return std::array{
        rank.exchange([&] { return rank.start(tuttiCallRecv, nullptr, received.data(), kLong, rank.peer); }),
        rank.start(tuttiCallAllReduce, sent.data(), sum.data(), kLong),
        rank.start(tuttiCallSend, sent.data(), nullptr, kLong, rank.peer)};
  });
  CHECK(cudaStreamSynchronize(rank.stream) == cudaSuccess);
  CHECK(received == Ints(kLong, rank.peer + 1) && sum == Ints(kLong, 3));
  comm::wait_all(requests);
}

void aWaitInsideAnExchangeStartsItsCalls(const Rank& rank) {
  const Ints sent(kLong, rank.number + 1);
  Ints received(kLong);
  rank.exchange([&] {
        Request sending = rank.start(tuttiCallSend, sent.data(), nullptr, kLong, rank.peer);
        rank.start(tuttiCallRecv, nullptr, received.data(), kLong, rank.peer).wait();
        CHECK(received == Ints(kLong, rank.peer + 1));
        return sending;
      })
      .wait();
}

void receiveFirstThenReduceInOrder(const Rank& rank) {
  const Ints sent(kLong, rank.number + 1);
  Ints packed(kLong);
  Ints view(kLong);
  std::latch gate(1);
  holdUntil(gate, rank.stream);
  auto requests = rank.exchange([&] {
    return std::array{rank.start(tuttiCallRecv, nullptr, packed.data(), kLong, rank.peer,
                                 [&] { std::transform(packed.begin(), packed.end(), view.begin(), std::negate()); }),
                      rank.start(tuttiCallSend, sent.data(), nullptr, kLong, rank.peer)};
  });
  Request reducing = rank.start(tuttiCallAllReduce, view.data(), view.data(), kLong);
  CHECK(!requests[0].test() && !reducing.test());
  gate.count_down();
  reducing.wait();
  CHECK(view == Ints(kLong, -3) && requests[0].test() && comm::wait_any(requests) == 1U);
}

void everyCollective(const Rank& rank) {
  const Ints in{1 + 10 * rank.number, 2 + 10 * rank.number};
  std::vector<Ints> out(5, Ints(2));
  std::array requests{rank.start(tuttiCallBroadcast, in.data(), out[0].data(), 2, 1),
                      rank.start(tuttiCallReduce, in.data(), out[1].data(), 2, 0),
                      rank.start(tuttiCallAllGather, in.data(), out[2].data(), 1),
                      rank.start(tuttiCallReduceScatter, in.data(), out[3].data(), 1),
                      rank.start(tuttiCallAlltoAll, in.data(), out[4].data(), 1),
                      rank.start(tuttiCallBarrier, nullptr, nullptr, 0)};
  comm::wait_all(requests);
  CHECK(out == (rank.number == 0 ? std::vector<Ints>{{11, 12}, {12, 14}, {1, 11}, {12, 0}, {1, 11}}
                                 : std::vector<Ints>{{11, 12}, {0, 0}, {1, 11}, {14, 0}, {2, 12}}));
}

void aMismatchReachesBothRequests(const Rank& rank) {
  Ints data(kLong + rank.number);
  const auto kind = rank.number == 0 ? tuttiCallSend : tuttiCallRecv;
  CHECK_THROWS("1600004 bytes", rank.start(kind, data.data(), data.data(), data.size(), rank.peer).wait());
  CHECK_THROWS("1600004 bytes", rank.start(tuttiCallBarrier, nullptr, nullptr, 0).wait());
}

Request labelled(const Rank& rank, tuttiCallKind_t kind, Ints& data, int other, int label) {
  return rank.start(
      kind, data.data(), data.data(), data.size(), other, [] {}, label);
}

void labelsMustAgree(const Rank& rank) {
  Ints data(kLong, 1);
  const auto kind = rank.number == 0 ? tuttiCallSend : tuttiCallRecv;
  labelled(rank, kind, data, rank.peer, 7).wait();
  if (rank.number == 0) {
    Ints copy(kLong);
    auto own = rank.exchange([&] {
      return std::array{labelled(rank, tuttiCallRecv, copy, 0, 8), labelled(rank, tuttiCallSend, data, 0, 8)};
    });
    comm::wait_all(own);
  }
  labelled(rank, tuttiCallAllReduce, data, 0, 9).wait();
  CHECK(data == Ints(kLong, 2));
  labelled(rank, tuttiCallBarrier, data, 0, 0).wait();
  CHECK_THROWS("another label", labelled(rank, kind, data, rank.peer, 7 + rank.number).wait());
}

void aCollectivesLabelsMustAgree(const Rank& rank) {
  Ints data(4);
  CHECK_THROWS("another label", labelled(rank, tuttiCallAllReduce, data, 0, rank.number).wait());
}

// The unpacking and the event would come before the call.
void anOpenGroupIsRefused(const Rank& rank) {
  Ints data(4);
  CHECK_THROWS("part of a group", const tutti::Group group; labelled(rank, tuttiCallAllReduce, data, 0, 0).wait());
  labelled(rank, tuttiCallAllReduce, data, 0, 0).wait();
}

void abandon(Request& request) {
  CHECK_THROWS("gave up", const Request unanswered = std::move(request);
               throw tutti::Error(ncclSystemError, "gave up"));
}

void anExceptionFreesTheStream(const Rank& rank) {
  Ints data(4);
  Request request = rank.start(tuttiCallRecv, nullptr, data.data(), 4, rank.peer);
  if (rank.number == 1) {
    CHECK_THROWS("rank 0", request.wait());
    return;
  }
  CHECK(!request.test());
  abandon(request);
  CHECK(cudaStreamQuery(rank.stream) == cudaSuccess);
}

void anExceptionFreesAStreamThatCommunicatorsShare(const Rank& rank) {
  const tutti::Communicator second = rank.communicator().split(0, 0);
  const tutti::Communicator elsewhere = rank.communicator().split(0, 0);
  const Rank neighbour(second, rank);
  const Rank bystander(elsewhere);
  Ints data(4);
  if (rank.number == 0) {
    Request ahead = rank.start(tuttiCallRecv, nullptr, data.data(), 4, 1);
    Request behind = neighbour.start(tuttiCallRecv, nullptr, data.data(), 4, 1);
    abandon(behind);
    CHECK(cudaStreamQuery(rank.stream) == cudaSuccess);
    CHECK_THROWS("revoked", ahead.wait());
  }
  bystander.start(tuttiCallBarrier, nullptr, nullptr, 0).wait();
}

void anExceptionDoesNotWaitForOtherWork(const Rank& rank) {
  if (rank.number == 1) return;
  std::latch gate(1);
  holdUntil(gate, rank.stream);
  Request request = rank.start(tuttiCallBarrier, nullptr, nullptr, 0);
  abandon(request);
  gate.count_down();
  cudaStreamSynchronize(rank.stream);
}

}  // namespace

int main() {
  for (const auto test :
       {workAfterAReceiveSeesItsData, twoCommunicatorsDoNotStallEachOther, exchangesNestAndTakeCollectives,
        aWaitInsideAnExchangeStartsItsCalls, receiveFirstThenReduceInOrder, everyCollective,
        aMismatchReachesBothRequests, labelsMustAgree, aCollectivesLabelsMustAgree, anOpenGroupIsRefused,
        anExceptionFreesTheStream, anExceptionFreesAStreamThatCommunicatorsShare, anExceptionDoesNotWaitForOtherWork}) {
    const std::vector<tutti::Communicator> pair = tutti::Communicator::local(2);
    const std::jthread other([&] { test(Rank(pair[1])); });
    test(Rank(pair[0]));
  }
}
