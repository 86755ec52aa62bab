// The names that RCCL adds.
#include <rccl/rccl.h>
#include <tutti.h>

#include "api/boundary.h"

TUTTI_API(ncclAllToAll, const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
          cudaStream_t stream) {
  return pncclAlltoAll(sendbuff, recvbuff, count, datatype, comm, stream);
}

#define TUTTI_UNEVEN_ALL_TO_ALL(name)                                                                            \
  TUTTI_API(name, const void* sendbuff, const size_t* sendcounts, const size_t* sdispls, void* recvbuff,         \
            const size_t* recvcounts, const size_t* rdispls, ncclDataType_t datatype, ncclComm_t comm,           \
            cudaStream_t stream) {                                                                               \
    return tuttiAlltoAllv(sendbuff, sendcounts, sdispls, recvbuff, recvcounts, rdispls, datatype, comm, stream); \
  }
TUTTI_UNEVEN_ALL_TO_ALL(ncclAllToAllv)
TUTTI_UNEVEN_ALL_TO_ALL(ncclAlltoAllv)

TUTTI_API(ncclCommInitRankMulti, ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, int /*virtualId*/) {
  return pncclCommInitRank(comm, nranks, commId, rank);
}
