// The Kokkos layer between two ranks: the Tutti space beside the MPI space, and the layer beside the C API.
#include <array>
#include <functional>
#include <tutti/kokkos.hpp>

#include "perf/timing.h"

namespace kokkos_bench {

namespace comm = tutti::kokkos;
using Exec = Kokkos::DefaultExecutionSpace;
using Line = Kokkos::View<double*>;
using Field = Kokkos::View<double***>;
using tutti::cli::perf::Stopwatch;

constexpr std::size_t kKiB = 1024;
constexpr int kWindow = 16;
constexpr double kMostOverhead = 0.05;

void fill(const Line& line, double first) {
  Kokkos::parallel_for(
      line.size(), KOKKOS_LAMBDA(std::size_t index) { line(index) = first + index; });
}

void expect(const Line& line, double first, double step) {
  std::size_t wrong = 0;
  Kokkos::parallel_reduce(
      line.size(), KOKKOS_LAMBDA(std::size_t index, std::size_t & sum) { sum += line(index) != first + step * index; },
      wrong);
  if (wrong != 0) throw std::runtime_error("a result is wrong");
}

// One thing to time in two ways. `prepare` rewrites the inputs from a seed, and `verify` checks what they gave.
struct Comparison {
  std::function<void(int seed)> prepare;
  std::array<std::function<void()>, 2> sides;
  std::function<void(int seed)> verify;
};

struct Outcome {
  std::array<double, 2> microseconds;
  double ratio;  // The median of each round's, second side over first.
};

// The sides take turns in short rounds, so that a drifting machine treats them alike.
Outcome measure(const Comparison& comparison, double secondsInAll) {
  constexpr double kRoundSeconds = 1e-3;
  const auto time = [&](std::size_t side, int calls, int seed) {
    comparison.prepare(seed);
    Kokkos::fence();
    MPI_Barrier(MPI_COMM_WORLD);
    const Stopwatch clock;
    for (int call = 0; call < calls; ++call) comparison.sides[side]();
    double seconds = clock.seconds() / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    comparison.verify(seed);
    return seconds;
  };
  for (const std::size_t side : {0, 1}) time(side, 2, 0);
  const double slower = std::max(time(0, 3, 1), time(1, 3, 2));
  const int calls = std::clamp(static_cast<int>(kRoundSeconds / slower), 2, 1000);
  const int rounds = std::clamp(static_cast<int>(secondsInAll / (2 * calls * slower)), 5, 300);
  std::array<std::vector<double>, 2> seconds;
  std::vector<double> ratios;
  for (int round = 0, seed = 3; round < rounds; ++round) {
    for (std::size_t turn = 0; turn < 2; ++turn) {
      const std::size_t side = tutti::cli::perf::sideForTurn(round, turn, 2);
      seconds[side].push_back(time(side, calls, seed++));
    }
    ratios.push_back(seconds[1].back() / seconds[0].back());
  }
  using tutti::cli::perf::median;
  return {{1e6 * median(seconds[0]), 1e6 * median(seconds[1])}, median(ratios)};
}

class Bench {
 public:
  explicit Bench(double seconds) : seconds_(seconds) {}

  void compareSpaces() const {
    say("# Kokkos %s, 2 ranks. Ratio: MPI's time over Tutti's\n", Exec::name());
    say("%-28s %10s %12s %12s %7s\n", "test", "bytes", "Tutti", "MPI", "ratio");
    for (const std::size_t bytes : {std::size_t{8}, kKiB, 64 * kKiB}) latency(bytes);
    for (const std::size_t bytes : {64 * kKiB, kKiB * kKiB}) bandwidth(bytes);
    for (const int edge : {16, 64, 128}) halo(edge);
  }

  void measureOverhead() const {
    say("\n%-28s %10s %12s %12s %9s\n", "overhead (us)", "bytes", "C API", "Kokkos", "overhead");
    double worst = 0;
    for (const bool reduces : {true, false}) {
      for (std::size_t bytes = 16 * kKiB; bytes <= 16 * kKiB * kKiB; bytes *= 4) {
        const Outcome outcome = reduces ? allReduceOverhead(bytes) : exchangeOverhead(bytes);
        say("%-28s %10zu %12.2f %12.2f %8.1f%%\n", reduces ? "all-reduce" : "send and receive", bytes,
            outcome.microseconds[0], outcome.microseconds[1], 100 * (outcome.ratio - 1));
        if (bytes >= 64 * kKiB) worst = std::max(worst, outcome.ratio - 1);
      }
    }
    say("target: under 5%% from 64 KiB; the worst is %.1f%%: %s\n", 100 * worst,
        worst < kMostOverhead ? "met" : "MISSED");
  }

 private:
  template <class... Arguments>
  void say(const char* format, Arguments... arguments) const {
    if (rank_ == 0) std::printf(format, arguments...);
  }

  template <class Body>
  std::array<std::function<void()>, 2> inBothSpaces(Body body) const {
    return {[this, body] { body(tutti_); }, [this, body] { body(mpi_); }};
  }

  static Line lineOf(std::size_t bytes) { return Line("line", bytes / sizeof(double)); }

  Outcome holdTransfer(const Line& in, const Line& out, bool arrivesHere,
                       std::array<std::function<void()>, 2> sides) const {
    const auto verify = [&](int seed) {
      if (arrivesHere) expect(out, 2 * seed + peer_, 1);
    };
    return measure({[&](int seed) { fill(in, 2 * seed + rank_); }, std::move(sides), verify}, seconds_);
  }

  void latency(std::size_t bytes) const {
    const Line in = lineOf(bytes);
    const Line out = lineOf(bytes);
    const Outcome outcome = holdTransfer(in, out, true, inBothSpaces([&](const auto& handle) {
                                           if (rank_ == 1) comm::recv(handle, out, peer_).wait();
                                           comm::send(handle, in, peer_).wait();
                                           if (rank_ == 0) comm::recv(handle, out, peer_).wait();
                                         }));
    say("%-28s %10zu %12.2f %12.2f %7.2f\n", "latency, one way (us)", bytes, outcome.microseconds[0] / 2,
        outcome.microseconds[1] / 2, outcome.ratio);
  }

  void bandwidth(std::size_t bytes) const {
    const Line in = lineOf(kWindow * bytes);
    const Line out = lineOf(kWindow * bytes);
    const std::size_t count = bytes / sizeof(double);
    const auto sendWindow = [&](const auto& handle) {
      std::array<comm::Request, kWindow> requests;
      comm::exchange(handle, [&] {
        for (std::size_t index = 0; index < kWindow; ++index) {
          const Line part(rank_ == 0 ? in : out, Kokkos::make_pair(index * count, (index + 1) * count));
          requests[index] = rank_ == 0 ? comm::send(handle, part, 1) : comm::recv(handle, part, 0);
        }
      });
      comm::wait_all(requests);
    };
    const Outcome outcome = holdTransfer(in, out, rank_ == 1, inBothSpaces(sendWindow));
    say("%-28s %10zu %12.2f %12.2f %7.2f\n", "bandwidth (GB/s)", bytes, kWindow * bytes / outcome.microseconds[0] / 1e3,
        kWindow * bytes / outcome.microseconds[1] / 1e3, outcome.ratio);
  }

  // All six faces of a periodic box go to the other rank.
  void halo(int edge) const {
    const Field field("field", edge + 2, edge + 2, edge + 2);
    const auto face = [&](int axis, int layer) {
      const auto range = [&](int along) {
        return along == axis ? std::pair(layer, layer + 1) : std::pair(1, edge + 1);
      };
      return Kokkos::subview(field, range(0), range(1), range(2));
    };
    const auto exchange = [&](const auto& handle) {
      std::array<comm::Request, 12> requests;
      comm::exchange(handle, [&] {
        for (int side = 0; side < 6; ++side)
          requests[side] = comm::recv(handle, face(side / 2, side % 2 == 0 ? 0 : edge + 1), peer_);
        for (int side = 0; side < 6; ++side)
          requests[6 + side] = comm::send(handle, face(side / 2, side % 2 == 0 ? edge : 1), peer_);
      });
      comm::wait_all(requests);
    };
    const Line cells(field.data(), field.size());
    const auto verify = [&](int seed) {
      const auto seen = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), field);
      for (int cell = 0; cell < 6 * edge * edge; ++cell) {
        const int axis = cell / (2 * edge * edge);
        const bool low = cell / (edge * edge) % 2 == 0;
        std::array<int, 3> ghost{};
        ghost[(axis + 1) % 3] = 1 + cell % edge;
        ghost[(axis + 2) % 3] = 1 + cell / edge % edge;
        std::array<int, 3> source = ghost;
        ghost[axis] = low ? 0 : edge + 1;
        source[axis] = low ? edge : 1;
        const double sent = 2 * seed + peer_ + (&seen(source[0], source[1], source[2]) - seen.data());
        if (seen(ghost[0], ghost[1], ghost[2]) != sent) throw std::runtime_error("a ghost cell is wrong");
      }
    };
    const Outcome outcome =
        measure({[&](int seed) { fill(cells, 2 * seed + rank_); }, inBothSpaces(exchange), verify}, seconds_);
    say("%-28s %10zu %12.2f %12.2f %7.2f\n", ("halo of " + std::to_string(edge) + "^3 (us)").c_str(),
        6 * sizeof(double) * edge * edge, outcome.microseconds[0], outcome.microseconds[1], outcome.ratio);
  }

  Outcome allReduceOverhead(std::size_t bytes) const {
    const Line in = lineOf(bytes);
    const Line out = lineOf(bytes);
    const auto direct = [&] {
      await(ncclAllReduce(in.data(), out.data(), in.size(), ncclDouble, ncclSum, raw_, stream_));
    };
    const auto layered = [&] { comm::allreduce(tutti_, in, out, comm::Sum{}).wait(); };
    return measure(
        {[&](int seed) { fill(in, seed + rank_); }, {direct, layered}, [&](int seed) { expect(out, 2 * seed + 1, 2); }},
        seconds_);
  }

  Outcome exchangeOverhead(std::size_t bytes) const {
    const Line in = lineOf(bytes);
    const Line out = lineOf(bytes);
    const auto direct = [&] {
      ncclGroupStart();
      ncclRecv(out.data(), out.size(), ncclDouble, peer_, raw_, stream_);
      ncclSend(in.data(), in.size(), ncclDouble, peer_, raw_, stream_);
      await(ncclGroupEnd());
    };
    const auto layered = [&] {
      auto requests = comm::exchange(tutti_, [&] {
        return std::array{comm::recv(tutti_, out, peer_), comm::send(tutti_, in, peer_)};
      });
      comm::wait_all(requests);
    };
    return holdTransfer(in, out, true, {direct, layered});
  }

  void await(ncclResult_t result) const {
    if (result != ncclSuccess) throw std::runtime_error(ncclGetLastError(raw_));
#ifdef KOKKOS_ENABLE_CUDA
    cudaStreamSynchronize(stream_);
#endif
  }

  double seconds_;
  comm::Handle<Exec, comm::MpiSpace> mpi_;
  comm::Handle<Exec, comm::TuttiSpace> tutti_{
      tutti::Communicator::fromMpi(MPI_COMM_WORLD, {.hostOnly = comm::detail::kOnHost<Exec>})};
  ncclComm_t raw_ = tutti_.comm().communicator().get();
#ifdef KOKKOS_ENABLE_CUDA
  cudaStream_t stream_ = tutti_.space().cuda_stream();
#else
  cudaStream_t stream_ = nullptr;
#endif
  int rank_ = mpi_.rank();
  int peer_ = 1 - rank_;
};

}  // namespace kokkos_bench

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const bool quick = argc == 2 && std::string_view(argv[1]) == "--quick";
  if (ranks != 2 || (argc > 1 && !quick)) throw std::invalid_argument("usage: mpirun -n 2 kokkos [--quick]");
  {
    const Kokkos::ScopeGuard kokkos(argc, argv);
    const kokkos_bench::Bench bench(quick ? 0.05 : 0.4);
    bench.compareSpaces();
    bench.measureOverhead();
  }
  return MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
