// Which GPU Kokkos takes. By itself it knows only the local ranks of MPI and Slurm.
#pragma once

#include <Kokkos_Core.hpp>
#include <cstdlib>
#include <string>
#include <tutti/communicator.hpp>

namespace tutti::kokkos {
namespace detail {

inline int visibleDevices() {
  int devices = 0;
#if KOKKOS_VERSION >= 40300
  devices = Kokkos::num_devices();
#elif defined(KOKKOS_ENABLE_CUDA)
  cudaGetDeviceCount(&devices);
#endif
  return devices;
}

// Through the environment, so that the user's own choice, there or on the command line, comes first.
inline void chooseDeviceAmong(int devices) {
  if (devices <= 1 || std::getenv("KOKKOS_MAP_DEVICE_ID_BY") != nullptr) return;
  setenv("KOKKOS_DEVICE_ID", std::to_string(localRank() % devices).c_str(), 0);
}

}  // namespace detail

// Call it before Kokkos starts. The ranks of a host then take its GPUs in turn, under any launcher.
inline void choose_device_by_local_rank() { detail::chooseDeviceAmong(detail::visibleDevices()); }

}  // namespace tutti::kokkos
