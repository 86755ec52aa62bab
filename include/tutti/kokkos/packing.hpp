// The order in which a View's elements travel, and copying them into and out of that order.
#pragma once

#include <Kokkos_Core.hpp>
#include <cstdint>
#include <string>

namespace tutti::kokkos::detail {

template <class ExecSpace>
inline constexpr bool kOnHost = Kokkos::SpaceAccessibility<ExecSpace, Kokkos::HostSpace>::accessible;

inline constexpr int kMostDimensions = 8;

constexpr std::uint64_t hashedWith(std::uint64_t hash, std::uint64_t value) {
  return (hash ^ hash >> 29 ^ value) * 0x9e3779b97f4a7c15;
}

// A View's shape, without its type.
struct Extents {
  template <class View>
  static Extents of(const View& view) {
    Extents shape;
    shape.rank = static_cast<int>(View::rank);
    for (int dimension = 0; dimension < shape.rank; ++dimension) {
      shape.extent[dimension] = view.extent(dimension);
      shape.stride[dimension] = view.stride(dimension);
    }
    return shape;
  }

  std::size_t elements() const {
    std::size_t product = 1;
    for (int dimension = 0; dimension < rank; ++dimension) product *= extent[dimension];
    return product;
  }

  bool operator==(const Extents& other) const {
    return rank == other.rank && std::equal(extent, extent + rank, other.extent);
  }

  // A hash for tuttiCall_t::label, so that ranks with different shapes get an error.
  // Extents of 1 do not count, and all empty Views are alike.
  std::uint16_t digest(std::size_t elementBytes) const {
    if (elements() == 0) return 0;
    std::uint64_t hash = hashedWith(0, elementBytes);
    for (int dimension = 0; dimension < rank; ++dimension) {
      if (extent[dimension] != 1) hash = hashedWith(hash, extent[dimension]);
    }
    return static_cast<std::uint16_t>(1 + (hash >> 32) % 32767);
  }

  std::string text() const {
    std::string list;
    for (int dimension = 0; dimension < rank; ++dimension) {
      list += (dimension > 0 ? ", " : "") + std::to_string(extent[dimension]);
    }
    return "(" + list + ")";
  }

  int rank = 0;
  std::size_t extent[kMostDimensions];
  std::size_t stride[kMostDimensions];
};

// The dimension of a View that holds a block for each rank, if any.
struct Blocks {
  int dimension = -1;
  std::size_t count = 1;
};

// Nested loops that visit a View's elements in their order of travel. The first is the innermost.
struct Walk {
  Walk() = default;
  Walk(const Extents& shape, bool leftIsInnermost, Blocks blocks) : elements(shape.elements()) {
    for (int position = 0; position < shape.rank; ++position) {
      const int dimension = leftIsInnermost ? position : shape.rank - 1 - position;
      enclose(shape.extent[dimension] / (dimension == blocks.dimension ? blocks.count : 1), shape.stride[dimension]);
    }
    if (blocks.dimension >= 0) {
      enclose(blocks.count, shape.extent[blocks.dimension] / blocks.count * shape.stride[blocks.dimension]);
    }
  }

  bool contiguous() const { return elements == 0 || loops == 0 || (loops == 1 && stride[0] == 1); }

  KOKKOS_INLINE_FUNCTION std::size_t offsetOf(std::size_t position, int firstLoop) const {
    std::size_t offset = 0;
    for (int loop = firstLoop; loop + 1 < loops; ++loop) {
      offset += position % extent[loop] * stride[loop];
      position /= extent[loop];
    }
    return firstLoop < loops ? offset + position * stride[loops - 1] : 0;
  }

  std::size_t elements = 0;
  int loops = 0;
  std::size_t extent[kMostDimensions + 1];
  std::size_t stride[kMostDimensions + 1];

 private:
  void enclose(std::size_t turns, std::size_t step) {
    if (turns == 1) return;
    if (loops > 0 && step == extent[loops - 1] * stride[loops - 1]) {
      extent[loops - 1] *= turns;
    } else {
      extent[loops] = turns;
      stride[loops++] = step;
    }
  }
};

enum class Direction { Pack, Unpack };

// Finding an element's offset takes divisions. A GPU thread copies one element. A CPU thread copies a run of the
// innermost loop, and so divides only once for the run.
template <class T, Direction Dir, bool ByRun>
struct Copier {
  static constexpr std::size_t kRunElements = 4096;

  std::size_t items() const { return ByRun ? walk.elements / walk.extent[0] * runsPerRow() : walk.elements; }

  KOKKOS_INLINE_FUNCTION void operator()(std::int64_t item) const {
    if constexpr (ByRun) {
      const std::size_t runs = runsPerRow();
      const std::size_t row = runs == 1 ? item : item / runs;
      const std::size_t first = (item - row * runs) * kRunElements;
      const std::size_t end = first + kRunElements < walk.extent[0] ? first + kRunElements : walk.extent[0];
      const std::size_t inView = walk.offsetOf(row, 1);
      const std::size_t inPacked = row * walk.extent[0];
      const std::size_t step = walk.stride[0];
      for (std::size_t index = first; index < end; ++index) copy(inView + index * step, inPacked + index);
    } else {
      copy(walk.offsetOf(item, 0), item);
    }
  }

  KOKKOS_INLINE_FUNCTION std::size_t runsPerRow() const { return (walk.extent[0] + kRunElements - 1) / kRunElements; }

  KOKKOS_INLINE_FUNCTION void copy(std::size_t inView, std::size_t inPacked) const {
    if constexpr (Dir == Direction::Pack) {
      to[inPacked] = from[inView];
    } else {
      to[inView] = from[inPacked];
    }
  }

  const T* from;
  T* to;
  Walk walk;
};

template <Direction Dir, class ExecSpace, class T>
void copyAlong(const ExecSpace& space, Walk walk, const T* from, T* to) {
  if (walk.elements == 0) return;
  if (walk.loops == 0) walk.extent[0] = walk.stride[0] = walk.loops = 1;
  const Copier<T, Dir, kOnHost<ExecSpace>> copier{from, to, walk};
  Kokkos::parallel_for(Dir == Direction::Pack ? "tutti::kokkos::pack" : "tutti::kokkos::unpack",
                       Kokkos::RangePolicy<ExecSpace, Kokkos::IndexType<std::int64_t>>(space, 0, copier.items()),
                       copier);
}

}  // namespace tutti::kokkos::detail
