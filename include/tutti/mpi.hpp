// What needs MPI: Communicator::fromMpi. Tutti itself does not link it.
#pragma once

#include <mpi.h>

#include <tuple>
#include <tutti/communicator.hpp>

namespace tutti {
inline namespace v1 {
namespace detail {

inline void checkMpi(int result, const char* function) {
  if (result == MPI_SUCCESS) return;
  char meaning[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(result, meaning, &length);
  throw Error(ncclSystemError, std::string(function) + " failed: " + meaning);
}

inline bool mpiIsRunning() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

inline void requireUsable(MPI_Comm comm) {
  if (!mpiIsRunning()) throw Error(ncclInvalidUsage, "MPI is not running: call MPI_Init first");
  if (comm == MPI_COMM_NULL) refuse("the MPI communicator is MPI_COMM_NULL");
  int isInter = 0;
  checkMpi(MPI_Comm_test_inter(comm, &isInter), "MPI_Comm_test_inter");
  if (isInter != 0) refuse("the MPI communicator is an intercommunicator");
}

template <>
struct MpiBootstrap<MPI_Comm> {
  static std::tuple<ncclUniqueId, int, int> initArgsOf(MPI_Comm comm) {
    requireUsable(comm);
    int rank = 0;
    int size = 0;
    checkMpi(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
    checkMpi(MPI_Comm_size(comm, &size), "MPI_Comm_size");
    // The others must not be left waiting if rank 0 cannot make an id.
    struct {
      ncclUniqueId id;
      ncclResult_t result;
    } made{};
    if (rank == 0) made.result = ncclGetUniqueId(&made.id);
    checkMpi(MPI_Bcast(&made, sizeof made, MPI_BYTE, 0, comm), "MPI_Bcast");
    if (rank == 0) check(made.result);
    if (made.result != ncclSuccess) throw Error(ncclRemoteError, "rank 0 could not make a unique id", {0});
    return {made.id, rank, size};
  }
};

}  // namespace detail
}  // namespace v1
}  // namespace tutti
