// <tutti/tutti.hpp> and the requests of <tutti.h>, with CPU ranks as threads.
#include <array>
#include <atomic>
#include <functional>
#include <future>
#include <latch>
#include <list>
#include <random>
#include <tutti/tutti.hpp>

#include "harness.h"

namespace {

using tutti::Communicator;
using tutti::Op;
using Ints = std::vector<int>;

struct Particle {
  float position;
  char kind;
};

template <class In, class Out>
concept AllReduces = requires(const Communicator comm, In&& in, Out&& out) {
  comm.allReduce(std::forward<In>(in), std::forward<Out>(out));
};

static_assert(AllReduces<const Ints&, Ints&> && AllReduces<std::span<const long>, std::array<long, 3>&>);
static_assert(!AllReduces<Ints&, std::vector<float>&> && !AllReduces<Ints&, const Ints&>);
static_assert(!AllReduces<Ints, Ints&> && !AllReduces<std::list<int>&, Ints&>);
static_assert(!tutti::Scalar<int*> && !tutti::Scalar<std::array<int, 2>> && tutti::Scalar<Particle>);
static_assert(std::movable<Communicator> && !std::copyable<Communicator> && !std::copyable<tutti::Buffer<int>> &&
              std::movable<tutti::Window<int>>);

void onRanks(int size, const std::function<void(Communicator&)>& body) {
  std::vector<std::jthread> threads;
  for (Communicator& comm : Communicator::local(size, true)) {
    threads.emplace_back([&body, own = std::move(comm)]() mutable { body(own); });
  }
}

void collectives(Communicator& comm) {
  const int rank = comm.rank();
  const Ints mine{rank + 1, -rank};
  Ints two(2);
  Ints six(6);
  Ints none;
  comm.allReduce(mine, two);
  CHECK(two == Ints{6, -3});
  std::array<std::uint8_t, 1> small{static_cast<std::uint8_t>(100 * rank)};
  comm.allReduce(small, Op::Max);
  CHECK(small[0] == 200);
  std::array<long, 1> bits{1L << (20 * rank)};
  comm.allReduce(bits, Op::BitOr);
  CHECK(bits[0] == 0x10000100001);
  std::array<double, 1> mean{1.0 * rank * rank * 3};
  comm.allReduce(mean, Op::Avg);
  CHECK(mean[0] == 5);
  comm.reduce(mine, rank == 1 ? two : none, 1, Op::Min);
  CHECK(rank != 1 || two == Ints{1, -2});
  comm.allGather(mine, six);
  CHECK(six == Ints{1, 0, 2, -1, 3, -2});
  comm.reduceScatter(six, two);
  CHECK(two == Ints{3 * (rank + 1), -3 * rank});
  comm.scatter(rank == 2 ? six : none, two, 2);
  CHECK(two == mine);
  Ints gathered(rank == 0 ? 6 : 0);
  comm.gather(mine, gathered, 0);
  CHECK(rank != 0 || gathered == six);
  const Ints outgoing{10 * rank, 10 * rank + 1, 10 * rank + 2};
  comm.allToAll(outgoing, std::span(six).first(3));
  CHECK(six[0] == rank && six[1] == 10 + rank && six[2] == 20 + rank);
  comm.allToAll(std::span(six).first(3), std::span(six).first(3));
  CHECK(std::ranges::equal(std::span(six).first(3), outgoing));
  std::array<Particle, 2> particles{{{0, 'a'}, {0.5F * rank, static_cast<char>('a' + rank)}}};
  comm.broadcast(particles, 1);
  CHECK(particles[1].position == 0.5F && particles[1].kind == 'b');
  comm.allReduce(none);
  comm.barrier();
}

void unevenCollectives(Communicator& comm) {
  const int rank = comm.rank();
  const std::vector<std::size_t> counts{0, 1, 2};
  Ints mine(rank, rank);
  Ints all(3);
  comm.allGather(mine, all, counts);
  CHECK(all == Ints{1, 2, 2});
  comm.reduceScatter(all, mine, counts);
  CHECK(mine == Ints(rank, 3 * rank));
  const Ints outgoing(3, rank);
  const std::vector<std::size_t> incomingCounts(3, rank);
  Ints incoming(3 * rank);
  comm.allToAll(outgoing, counts, incoming, incomingCounts);
  for (int index = 0; index < 3 * rank; ++index) CHECK(incoming[index] == index / rank);
}

void wrongSizesAreRefused(Communicator& comm) {
  Ints two(2, 1);
  Ints five(5);
  Ints six(6);
  const std::vector<std::size_t> counts{1, 2, 3};
  CHECK(CHECK_THROWS("the output has 5 elements, but must have 2", comm.allReduce(two, five)).code() ==
        ncclInvalidArgument);
  CHECK_THROWS("must have 6", comm.allGather(two, five));
  CHECK_THROWS("the input has 5", comm.reduceScatter(five, two));
  CHECK_THROWS("must have 2", comm.reduce(two, five, comm.rank()));
  CHECK_THROWS("must have 6", comm.gather(two, five, comm.rank()));
  CHECK_THROWS("must have 6", comm.scatter(five, two, comm.rank()));
  CHECK_THROWS("do not divide among 3", comm.allToAll(five, five));
  CHECK_THROWS("must have 6", comm.allGather(two, five, counts));
  CHECK_THROWS("the list of counts", comm.allGather(two, six, std::span(counts).first(2)));
  CHECK_THROWS("root 3 is not one of the 3 ranks", comm.broadcast(two, 3));
  comm.allReduce(two);
  CHECK(two == Ints{3, 3});
}

void oneThreadDrivesAllInGroups() {
  const ncclUniqueId id = tutti::uniqueId();
  std::vector<Communicator> ranks;
  {
    const tutti::Group group;
    for (int rank = 0; rank < 2; ++rank) ranks.push_back(Communicator::fromId(id, rank, 2, {.hostOnly = true}));
  }
  std::array<Ints, 2> sent{Ints(300000, 7), Ints(300000, 8)};
  std::array<Ints, 2> received{Ints(300000), Ints(300000)};
  const auto exchange = [&] {
    for (int rank = 0; rank < 2; ++rank) {
      const tutti::Group inner;
      ranks[rank].recv(received[rank], 1 - rank);
      ranks[rank].send(sent[rank], 1 - rank);
    }
  };
  CHECK_THROWS("must have", const tutti::Group dropped; exchange(); ranks[0].allGather(sent[0], sent[1]));
  CHECK(received[0][0] == 0);
  tutti::Group group;
  exchange();
  group.end();
  CHECK(received[0] == sent[1] && received[1] == sent[0]);

  std::vector<Communicator> reversed;
  {
    const tutti::Group splitting;
    for (int rank = 0; rank < 2; ++rank) reversed.push_back(ranks[rank].split(0, -rank));
  }
  CHECK(reversed[0].rank() == 1 && reversed[1].rank() == 0);
  received[1].pop_back();
  CHECK(CHECK_THROWS("1199996 bytes", const tutti::Group mismatched; exchange()).code() == ncclInvalidUsage);
}

void aGroupIsExplainedByItsOwnError() {
  std::vector<Communicator> pair = Communicator::local(2, true);
  const std::vector<Communicator> healthy = Communicator::local(1, true);
  const Ints data(4);
  tutti::Group group;
  pair[0].send(data, 1);
  // A group belongs to its thread, so these run at once.
  std::thread([&] {
    pair[1].abort();
    CHECK_THROWS("aborted", pair[0].barrier());
  }).join();
  CHECK_THROWS("4711", healthy[0].send(data, 4711));
  const tutti::Error error = CHECK_THROWS("4711", group.end());
  CHECK(error.code() == ncclInvalidArgument && error.failedRanks() == Ints{1});
}

void splitAndShrink(Communicator& comm) {
  const int rank = comm.rank();
  const Communicator part = comm.split(rank == 1 ? std::nullopt : std::optional(0), -rank);
  CHECK(rank == 1 ? !part : part.size() == 2 && part.rank() == (rank == 0 ? 1 : 0));
  if (rank == 1) CHECK_THROWS("comm is NULL", part.barrier());
  if (rank == 0) return;
  Communicator rest = comm.shrink({0});
  const Communicator moved = std::move(rest);
  Ints sum{rank};
  moved.allReduce(sum);
  CHECK(sum[0] == 3);
}

void anExceptionReachesThePeers(Communicator& comm) {
  Ints sum{1};
  if (comm.rank() == 1) {
    CHECK_THROWS("gave up", const Communicator doomed = std::move(comm);
                 throw tutti::Error(ncclSystemError, "gave up"));
    return;
  }
  const tutti::Error error = CHECK_THROWS("rank 1", const tutti::Group group; comm.allReduce(sum));
  CHECK(error.code() == ncclRemoteError && error.failedRanks() == Ints{1});
  CHECK(CHECK_THROWS("aborted", comm.check()).failedRanks() == Ints{1});
  const Communicator survivors = comm.shrinkToSurvivors();
  sum = {1};
  survivors.allReduce(sum);
  CHECK(sum[0] == 2);
}

void buffers(Communicator& comm) {
  tutti::Buffer<float> first(comm, 1000);
  std::fill(first.begin(), first.end(), 1.5F);
  tutti::Buffer<float> second = std::move(first);
  comm.allReduce(second);
  CHECK(second.size() == 1000 && second[999] == 4.5F && tutti::Buffer<float>(comm, 0).size() == 0);
  CHECK_THROWS("too many", tutti::Buffer<float>(comm, SIZE_MAX / 2));
}

void windows(Communicator& comm) {
  const int next = (comm.rank() + 1) % 3;
  const int previous = (comm.rank() + 2) % 3;
  tutti::Window<int> window(comm, 10);
  window = tutti::Window<int>(comm, 5000);
  std::fill(window.begin(), window.end(), comm.rank() + 1);
  comm.barrier();
  window.put(std::span(window).first(2), next, 4998);
  comm.signal(next);
  comm.waitSignal(previous, 2);
  CHECK(window[4997] == comm.rank() + 1 && window[4998] == previous + 1 && window[4999] == previous + 1);
  CHECK_THROWS("do not fit in a window of 5000", window.put(std::span(window).first(2), next, 4999));
  comm.allReduce(window);
  CHECK(window[0] == 6 && window[4999] == 6);
  comm = Communicator();  // A window may outlive it.
}

void nonblockingCommunicatorsAreAwaited() {
  tutti::Options options{.hostOnly = true};
  options.config.blocking = 0;
  const auto run = [id = tutti::uniqueId(), options](int rank) {
    Ints sum{rank + 1};
    Communicator::fromId(id, rank, 2, options).split(0).allReduce(sum);
    CHECK(sum[0] == 3);
  };
  const std::jthread other(run, 1);
  run(0);
}

void scalars(Communicator& comm) {
  const int rank = comm.rank();
  CHECK(comm.allReduce(rank + 1) == 6 && comm.allReduce(0.5 * rank, Op::Max) == 1.0);
  CHECK(comm.allReduce(rank == 1) && !comm.allReduce(rank == 1, Op::Min));
  CHECK(comm.allReduce(std::complex<double>(0, rank + 1), Op::Prod) == std::complex<double>(0, -6));
  CHECK(comm.reduce(short{2}, 1) == (rank == 1 ? std::optional<short>(6) : std::nullopt));
  CHECK(comm.scan(rank + 1) == (rank + 1) * (rank + 2) / 2);
  CHECK(comm.exscan(rank + 1) == rank * (rank + 1) / 2 && comm.exscan(5, Op::Prod, 1) == Ints{1, 5, 25}[rank]);
  CHECK(comm.minLoc(rank == 0 ? 2.5 : -1.0) == tutti::WithIndex<double>{-1.0, 1});
  CHECK(comm.maxLoc(rank % 2) == tutti::WithIndex<int>{1, 1});
  CHECK(comm.broadcast(Particle{1.0F + rank, 'a'}, 2).position == 3.0F);
  CHECK(comm.allGather(rank == 1) == std::vector{false, true, false});
  CHECK(comm.gather(10 * rank, 0) == (rank == 0 ? Ints{0, 10, 20} : Ints{}));
  CHECK_THROWS("the ops of WithIndex", static_cast<void>(comm.allReduce(1.0, Op::MinLoc)));
  CHECK_THROWS("part of a group", const tutti::Group group; static_cast<void>(comm.allReduce(1)));
}

void typedRequests(Communicator& comm) {
  const int rank = comm.rank();
  const std::array<std::size_t, 3> counts{2, 0, 1};
  Ints own(counts[rank], rank + 1);
  Ints all(3);
  Ints sum{rank};
  std::array requests{tutti::start([&] { comm.gather(own, all, counts, 0); }),
                      tutti::start([&] { comm.allReduce(sum); })};
  std::promise<ncclResult_t> calledBack;
  std::future<ncclResult_t> result = calledBack.get_future();
  requests[1].then([&](ncclResult_t code) { std::promise(std::move(calledBack)).set_value(code); });
  CHECK(tutti::waitAny(requests) + tutti::waitAny(requests) == 1 && tutti::waitAny(requests) == -1);
  CHECK(result.get() == ncclSuccess && sum[0] == 3 && (rank != 0 || all == Ints{1, 1, 3}));
  std::ranges::reverse(all);
  comm.scatter(all, own, counts, 0);
  CHECK(own == std::array{Ints{3, 1}, Ints{}, Ints{1}}[rank]);

  if (rank != 0) return comm.send(sum, 0, tutti::Tag{rank});
  CHECK(comm.probe(2, tutti::kAnyTag).tag == 2);
  CHECK(comm.recv(all, tutti::kAnyPeer, tutti::Tag{1}).bytes == sizeof(int) && all[0] == 3);
  tutti::Request last = comm.startRecv(all, tutti::kAnyPeer, tutti::kAnyTag);
  CHECK(last.waitFor(std::chrono::minutes(1)) && last.status().peer == 2 && last.test());
}

void anExceptionEndsARequest() {
  const std::vector<Communicator> pair = Communicator::local(2, true);
  Ints data(4);
  CHECK_THROWS("thrown", const tutti::Request request = pair[0].startRecv(data, 1, tutti::Tag{0});
               throw tutti::Error(ncclInternalError, "thrown"));
  CHECK_THROWS("rank 0", pair[1].barrier());
}

tuttiRequest_t start(const Communicator& comm, tuttiCallKind_t kind, Ints& data, int peer = 0) {
  const tuttiCall_t call{kind, data.data(), data.data(), data.size(), ncclInt, ncclSum, peer, 0};
  tuttiRequest_t request = nullptr;
  tutti::detail::check(tuttiStart(&call, comm.get(), &request));
  return request;
}

void finish(tuttiRequest_t request) { tutti::detail::check(tuttiWait(&request)); }

// Every rank starts the same calls, but interleaves the queues and asks for results in an order of its own.
void requestsInAnyOrder(Communicator& comm) {
  const int ranks = comm.size();
  constexpr int kDepth = 12;
  struct Entry {
    Ints data;
    int expected;
  };
  std::mt19937 random(comm.rank());
  Ints queues;
  for (int index = 0; index < (2 * ranks + 1) * kDepth; ++index) queues.push_back(index / kDepth);
  std::shuffle(queues.begin(), queues.end(), random);
  Ints started(2 * ranks + 1);
  std::list<Entry> entries;
  std::vector<tuttiRequest_t> requests;
  for (const int queue : queues) {
    const int turn = started[queue]++;
    const int peer = queue / 2;
    const std::size_t size = std::array{0, 3, 2000, 200000}[turn % 4];
    const auto kind = peer == ranks ? tuttiCallAllReduce : queue % 2 == 0 ? tuttiCallSend : tuttiCallRecv;
    const int own = 100 * comm.rank() + turn;
    const int sum = 50 * ranks * (ranks - 1) + ranks * turn;
    entries.push_back({Ints(size, own), kind == tuttiCallSend ? own : kind == tuttiCallRecv ? 100 * peer + turn : sum});
    requests.push_back(start(comm, kind, entries.back().data, peer));
    int done = 0;
    CHECK(tuttiTest(&requests[random() % requests.size()], &done) == ncclSuccess);
  }
  for (int index = 0;;) {
    CHECK(tuttiWaitAny(static_cast<int>(requests.size()), requests.data(), &index) == ncclSuccess);
    if (index < 0) break;
    CHECK(tuttiWait(&requests[index]) == ncclSuccess && requests[index] == nullptr);
  }
  for (const Entry& entry : entries) CHECK(entry.data == Ints(entry.data.size(), entry.expected));
  comm.barrier();
}

void requestsProgressInTheBackground() {
  std::latch received(1);
  onRanks(2, [&](Communicator& comm) {
    Ints data(2000000, comm.rank() + 5);
    if (comm.rank() == 0) {
      const tuttiRequest_t request = start(comm, tuttiCallSend, data, 1);
      received.wait();
      finish(request);
    } else {
      comm.recv(data, 0);
      received.count_down();
    }
    CHECK(data.back() == 5);
    comm.barrier();
  });
}

void aReceiveProgressesBesideCallsThatEndAtOnce() {
  std::atomic<bool> sent = false;
  const std::vector<Communicator> pair = Communicator::local(2, true);
  Ints received(1 << 20);
  const tuttiRequest_t request = start(pair[0], tuttiCallRecv, received, 1);
  const std::jthread sender([&] {
    const Ints data(received.size(), 5);
    pair[1].send(data, 0);
    sent = true;
  });
  Ints none;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  while (!sent && std::chrono::steady_clock::now() < deadline) finish(start(pair[0], tuttiCallAllReduce, none));
  CHECK(sent);
  finish(request);
  CHECK(received.back() == 5);
}

void requestsFailWithTheirCommunicator() {
  Ints data(4);
  Ints orphanData(4);
  for (const auto end : {ncclCommAbort, ncclCommDestroy}) {
    std::array<ncclComm_t, 2> handles{};
    const tutti::detail::HostOnlyScope scope(true);
    CHECK(ncclCommInitAll(handles.data(), 2, nullptr) == ncclSuccess);
    const Communicator survivor(handles[0]);
    const tuttiCall_t call{tuttiCallRecv, nullptr, orphanData.data(), 4, ncclInt, ncclSum, 0, 0};
    tuttiRequest_t orphan = nullptr;
    CHECK(tuttiStart(&call, handles[1], &orphan) == ncclSuccess);
    const tuttiRequest_t waiting = start(survivor, tuttiCallRecv, data, 1);
    CHECK(end(handles[1]) == ncclSuccess);
    CHECK_THROWS("rank 1", finish(waiting));
    CHECK(tuttiWait(&orphan) == ncclRemoteError);
  }
  const std::vector<Communicator> pair = Communicator::local(2, true);
  CHECK_THROWS("peer 2 is not one", start(pair[0], tuttiCallSend, data, 2));
  CHECK_THROWS("no kind of call 15", start(pair[0], static_cast<tuttiCallKind_t>(15), data));
  CHECK_THROWS("part of a group", const tutti::Group group; start(pair[0], tuttiCallSend, data, 1));
  CHECK_THROWS("has not started the other end", finish(start(pair[0], tuttiCallRecv, data, 0)));
}

// A receive that is merely posted is not a stall.
void onlyWaitingTimesOut() {
  setenv("TUTTI_TIMEOUT", "0.2", 1);
  const std::vector<Communicator> pair = Communicator::local(2, true);
  unsetenv("TUTTI_TIMEOUT");
  Ints data(4);
  const tuttiRequest_t request = start(pair[0], tuttiCallRecv, data, 1);
  std::this_thread::sleep_for(std::chrono::milliseconds(400));
  pair[0].check();
  CHECK_THROWS("TUTTI_TIMEOUT", finish(request));
}

}  // namespace

int main() {
  for (const auto test : {collectives, unevenCollectives, wrongSizesAreRefused, splitAndShrink,
                          anExceptionReachesThePeers, buffers, windows, scalars, typedRequests, requestsInAnyOrder}) {
    onRanks(3, test);
  }
  onRanks(1, requestsInAnyOrder);
  oneThreadDrivesAllInGroups();
  aGroupIsExplainedByItsOwnError();
  nonblockingCommunicatorsAreAwaited();
  requestsProgressInTheBackground();
  aReceiveProgressesBesideCallsThatEndAtOnce();
  requestsFailWithTheirCommunicator();
  onlyWaitingTimesOut();
  anExceptionEndsARequest();
  CHECK_THROWS("nranks is 0", Communicator::local(0));
  CHECK(Communicator::fromEnv({.hostOnly = true}).size() == 1);
}
