// The ways to run calls on GPUs. Each lays out its own part of the shared memory.
#pragma once

#include "gpu/station.h"

namespace tutti::gpu {

struct PathMaker {
  void (*reserve)(Carver& carver, const Layout& layout);
  std::unique_ptr<Path> (*make)(Carver& carver, Station& station, const Barrier& barrier);
};

PathMaker sharedPath();
PathMaker residentPath();
PathMaker pacedPath();

template <class Implementation>
PathMaker makerOf() {
  using Region = typename Implementation::Region;
  return {[](Carver& carver, const Layout& layout) { static_cast<void>(Region(carver, layout)); },
          [](Carver& carver, Station& station, const Barrier& barrier) -> std::unique_ptr<Path> {
            return std::make_unique<Implementation>(station, Region(carver, station.layout), barrier);
          }};
}

}  // namespace tutti::gpu
