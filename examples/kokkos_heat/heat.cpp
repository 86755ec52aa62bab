// The 3-D heat equation with a halo exchange, checked against a serial solution.
#include <array>
#include <charconv>
#include <cstdio>
#include <string_view>
#include <tutti/kokkos.hpp>

namespace heat {

namespace comm = tutti::kokkos;
using Field = Kokkos::View<double***>;
using Triple = std::array<int, 3>;
using Cells = Kokkos::MDRangePolicy<Kokkos::Rank<3>>;

constexpr int kWall = -1;

// One rank's part of the cube. Its fields have a ghost cell at each end of each axis.
struct Box {
  Box(int edge, int rank, int ranks) {
    Triple parts{1, 1, 1};
    for (int factor = 2, left = ranks; left > 1; ++factor) {
      for (; left % factor == 0; left /= factor) *std::min_element(parts.begin(), parts.end()) *= factor;
    }
    for (int axis = 0, stride = 1; axis < 3; stride *= parts[axis++]) {
      if (parts[axis] > edge) throw std::invalid_argument("the cube has too few cells for so many ranks");
      const int place = rank / stride % parts[axis];
      origin[axis] = edge * place / parts[axis];
      size[axis] = edge * (place + 1) / parts[axis] - origin[axis];
      below[axis] = place > 0 ? rank - stride : kWall;
      above[axis] = place + 1 < parts[axis] ? rank + stride : kWall;
    }
  }

  Field newField() const { return Field("temperature", size[0] + 2, size[1] + 2, size[2] + 2); }
  Cells cells() const { return Cells({1, 1, 1}, {size[0] + 1, size[1] + 1, size[2] + 1}); }

  auto face(const Field& field, int axis, int layer) const {
    const auto range = [&](int along) {
      return along == axis ? std::pair(layer, layer + 1) : std::pair(1, size[along] + 1);
    };
    return Kokkos::subview(field, range(0), range(1), range(2));
  }

  Triple origin{};
  Triple size{};
  Triple below{};  // The neighbours' ranks.
  Triple above{};
};

// Uneven everywhere, so that a misplaced face shows.
Field initialField(const Box& box) {
  Field field = box.newField();
  const int x0 = box.origin[0];
  const int y0 = box.origin[1];
  const int z0 = box.origin[2];
  Kokkos::parallel_for(
      "start", box.cells(),
      KOKKOS_LAMBDA(int x, int y, int z) { field(x, y, z) = (7 * (x + x0) + 13 * (y + y0) + 29 * (z + z0)) % 101; });
  return field;
}

void step(const Box& box, const Field& now, const Field& next) {
  Kokkos::parallel_for(
      "step", box.cells(), KOKKOS_LAMBDA(int x, int y, int z) {
        const double around = now(x - 1, y, z) + now(x + 1, y, z) + now(x, y - 1, z) + now(x, y + 1, z) +
                              now(x, y, z - 1) + now(x, y, z + 1);
        next(x, y, z) = now(x, y, z) + 0.1 * (around - 6 * now(x, y, z));
      });
}

template <class Handle>
void exchangeHalos(const Handle& handle, const Box& box, const Field& field) {
  std::vector<comm::Request> requests;
  comm::exchange(handle, [&] {
    for (int axis = 0; axis < 3; ++axis) {
      const auto swapFaces = [&](int neighbour, int ghost, int own) {
        if (neighbour == kWall) return;
        requests.push_back(comm::recv(handle, box.face(field, axis, ghost), neighbour));
        requests.push_back(comm::send(handle, box.face(field, axis, own), neighbour));
      };
      swapFaces(box.below[axis], 0, 1);
      swapFaces(box.above[axis], box.size[axis] + 1, box.size[axis]);
    }
  });
  comm::wait_all(requests);
}

template <class Exchange>
Field solve(const Box& box, int steps, const Exchange& exchange) {
  Field now = initialField(box);
  Field next = box.newField();
  for (int done = 0; done < steps; ++done) {
    exchange(now);
    step(box, now, next);
    std::swap(now, next);
  }
  return now;
}

// Gives the cells that differ, and the cells that were compared.
Kokkos::View<long[2]> compare(const Box& box, const Field& part, const Field& whole) {
  Kokkos::View<long[2]> counts("counts");
  const int x0 = box.origin[0];
  const int y0 = box.origin[1];
  const int z0 = box.origin[2];
  Kokkos::parallel_for(
      "compare", box.cells(), KOKKOS_LAMBDA(int x, int y, int z) {
        if (part(x, y, z) != whole(x + x0, y + y0, z + z0)) Kokkos::atomic_add(&counts(0), 1L);
        Kokkos::atomic_add(&counts(1), 1L);
      });
  return counts;
}

template <comm::CommunicationSpace Space>
int run(int edge, int steps) {
  const comm::Handle<Kokkos::DefaultExecutionSpace, Space> handle;
  const Box box(edge, handle.rank(), handle.size());
  const Field part = solve(box, steps, [&](const Field& field) { exchangeHalos(handle, box, field); });
  const Field whole = solve(Box(edge, 0, 1), steps, [](const Field&) {});

  const auto counts = compare(box, part, whole);
  comm::allreduce(handle, counts, comm::Sum{}).wait();
  const auto total = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), counts);
  if (handle.rank() == 0) {
    std::printf("%d ranks on %s, %d steps: %ld of %ld cells differ from the serial result\n", handle.size(),
                Kokkos::DefaultExecutionSpace::name(), steps, total(0), total(1));
  }
  return total(0) == 0 && total(1) == 1L * edge * edge * edge ? 0 : 1;
}

int numberIn(std::string_view text, int most) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error == std::errc() && end == text.end() && number >= 1 && number <= most) return number;
  throw std::invalid_argument(std::string(text) + " is not a number from 1 to " + std::to_string(most));
}

}  // namespace heat

int main(int argc, char** argv) try {
  const std::string_view space = argc > 1 ? argv[1] : "tutti";
  const int edge = argc > 2 ? heat::numberIn(argv[2], 1024) : 32;
  const int steps = argc > 3 ? heat::numberIn(argv[3], 1000000) : 50;
  tutti::kokkos::choose_device_by_local_rank();
#if TUTTI_KOKKOS_TUTTI_SPACE
  if (space == "tutti") {
    const Kokkos::ScopeGuard kokkos(argc, argv);
    return heat::run<tutti::kokkos::TuttiSpace>(edge, steps);
  }
#endif
#if TUTTI_KOKKOS_MPI_SPACE
  if (space == "mpi") {
    MPI_Init(&argc, &argv);
    const Kokkos::ScopeGuard kokkos(argc, argv);
    const int status = heat::run<tutti::kokkos::MpiSpace>(edge, steps);
    MPI_Finalize();
    return status;
  }
#endif
  throw std::invalid_argument("usage: kokkos_heat [tutti|mpi] [CELLS_ALONG_AN_EDGE] [STEPS]");
} catch (const std::exception& error) {
  std::fprintf(stderr, "kokkos_heat: %s\n", error.what());
  return 1;
}
