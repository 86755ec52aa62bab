// Communication of Kokkos Views, through Tutti or MPI.
#pragma once

// The CMake target tutti::kokkos sets these as Tutti was configured.
#ifndef TUTTI_KOKKOS_TUTTI_SPACE
#define TUTTI_KOKKOS_TUTTI_SPACE 1
#endif
#ifndef TUTTI_KOKKOS_MPI_SPACE
#ifdef MPI_VERSION
#define TUTTI_KOKKOS_MPI_SPACE 1
#else
#define TUTTI_KOKKOS_MPI_SPACE 0
#endif
#endif

#include <tutti/kokkos/calls.hpp>
#include <tutti/kokkos/device.hpp>
#if TUTTI_KOKKOS_TUTTI_SPACE
#include <tutti/kokkos/tutti_space.hpp>
#endif
#if TUTTI_KOKKOS_MPI_SPACE
#include <tutti/kokkos/mpi_space.hpp>
#endif

namespace tutti::kokkos {

#if TUTTI_KOKKOS_TUTTI_SPACE
using DefaultCommunicationSpace = TuttiSpace;
#else
using DefaultCommunicationSpace = MpiSpace;
#endif

// Gives the declaration in handle.hpp its defaults.
template <class ExecSpace = Kokkos::DefaultExecutionSpace, CommunicationSpace CommSpace = DefaultCommunicationSpace,
          class Layout = typename ExecSpace::array_layout>
class Handle;

template <class ExecSpace, CommunicationSpace CommSpace>
Handle(ExecSpace, CommSpace) -> Handle<ExecSpace, CommSpace>;

}  // namespace tutti::kokkos
