/* What Tutti adds to NCCL's API. These calls use the same communicators, streams and groups. */
#ifndef TUTTI_H_
#define TUTTI_H_

/* NOLINTBEGIN: this is a C header. */

#include "nccl.h"

/* Bitwise reductions. With a floating-point type they give ncclInvalidArgument. */
#define tuttiBitAnd ((ncclRedOp_t)0x7fff0000)
#define tuttiBitOr ((ncclRedOp_t)0x7fff0001)
#define tuttiBitXor ((ncclRedOp_t)0x7fff0002)

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Makes the communicator of all the processes that `tutti run -n`, torchrun, mpirun or srun started, on the current
 * device. Every one of them calls it, and equally often. With no launcher the process is a world of one. config may be
 * NULL. */
ncclResult_t tuttiCommInitFromEnv(ncclComm_t* comm, ncclConfig_t* config);

/* What that call will find. localRank counts the ranks on this host, to choose a device by. Any pointer may be NULL. */
ncclResult_t tuttiGetLaunchedRank(int* rank, int* nranks, int* localRank);

/* While hostOnly is not 0, the ranks that this thread creates and its ncclMemAlloc use the host even where there is a
 * GPU. A split keeps its parent's device. previous may be NULL. */
ncclResult_t tuttiSetHostOnly(int hostOnly, int* previous);

/* Collectives with a count for each rank. Counts and displacements are host arrays with one entry a rank, measured in
 * elements and read before the call returns. NULL displacements mean that the blocks are packed in rank order. */

/* Rank r gets the sendcounts[r] elements at senddispls[r]. What it sends here lands at recvdispls[r]. No received
 * block may overlap a sent one, except that the caller's own two may be the same. */
ncclResult_t tuttiAlltoAllv(const void* sendbuff, const size_t* sendcounts, const size_t* senddispls, void* recvbuff,
                            const size_t* recvcounts, const size_t* recvdispls, ncclDataType_t datatype,
                            ncclComm_t comm, cudaStream_t stream);

/* Every rank gets rank r's counts[r] elements at displs[r]. All ranks pass the same counts. */
ncclResult_t tuttiAllGatherv(const void* sendbuff, void* recvbuff, const size_t* counts, const size_t* displs,
                             ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);

/* Rank r gets the reduction of every rank's counts[r] elements at displs[r]. All ranks pass the same counts. */
ncclResult_t tuttiReduceScatterv(const void* sendbuff, void* recvbuff, const size_t* counts, const size_t* displs,
                                 ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);

/* Inclusive scan: rank r gets the reduction, in rank order, of the sendbuffs of ranks 0 to r. ncclAvg divides by the
 * number of ranks reduced. The two buffers may be the same. */
ncclResult_t tuttiScan(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                       ncclComm_t comm, cudaStream_t stream);

/* Exclusive scan: the same for ranks 0 to r - 1. Rank 0's recvbuff is left untouched, and may be NULL. */
ncclResult_t tuttiExscan(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                         ncclComm_t comm, cudaStream_t stream);

/* No rank's stream gets past the barrier until every rank's has reached it. */
ncclResult_t tuttiBarrier(ncclComm_t comm, cudaStream_t stream);

/* Requests: calls of a host rank that do not block. Any number may be under way, and each ends as soon as its own peers
 * allow. Collectives match in the order they were started, and so do the transfers of each peer and direction; the
 * other end may use the blocking call. They progress in the four functions below, and on a thread of the library's
 * while the program is elsewhere. Until all of a communicator's are through, it takes no other data calls. */
typedef struct tuttiRequest* tuttiRequest_t;

typedef enum {
  tuttiCallAllReduce,
  tuttiCallReduce,
  tuttiCallReduceScatter,
  tuttiCallBroadcast,
  tuttiCallAllGather,
  tuttiCallAlltoAll,
  tuttiCallGather,
  tuttiCallScatter,
  tuttiCallSend,
  tuttiCallRecv,
  tuttiCallBarrier,
  tuttiCallScan,
  tuttiCallExscan
} tuttiCallKind_t;

/* The arguments of the blocking call. Those that it does not have are ignored. */
typedef struct tuttiCall { /* nvcc 12.9 crashes on a std::vector of it if it has no name. */
  tuttiCallKind_t kind;
  const void* sendbuff;
  void* recvbuff;
  size_t count;
  ncclDataType_t datatype;
  ncclRedOp_t op;
  int peer;       /* or root */
  uint16_t label; /* Below 32768. It is an error if the ranks of a call differ in it. NCCL's calls have 0. */
} tuttiCall_t;

ncclResult_t tuttiStart(const tuttiCall_t* call, ncclComm_t comm, tuttiRequest_t* request);
/* Once the call is through, these two free the request, set it to NULL and return the call's result. */
ncclResult_t tuttiTest(tuttiRequest_t* request, int* done);
ncclResult_t tuttiWait(tuttiRequest_t* request);
/* Gives the position of a request that tuttiWait would not block for, or -1 if all are NULL. */
ncclResult_t tuttiWaitAny(int count, const tuttiRequest_t* requests, int* index);

/* The same calls for a rank with streams: puts calls[i] on streams[i], all as one group. They are there once it has
 * succeeded, so it cannot be part of a group. */
ncclResult_t tuttiEnqueue(int count, const tuttiCall_t* calls, const cudaStream_t* streams, ncclComm_t comm);

/* The ranks that have died, aborted, or left while others needed them, in rising order. `ranks` has room for one entry
 * a rank, or is NULL to get only the count. It works on a communicator that has failed. */
ncclResult_t tuttiCommGetFailedRanks(ncclComm_t comm, int* ranks, int* count);

/* Ends all work on comm and makes a communicator of the ranks that are still in it, in their old order. Every one of
 * them calls this, and all get the same members, even if more ranks die meanwhile. comm must still be destroyed. */
ncclResult_t tuttiCommShrinkToSurvivors(ncclComm_t comm, ncclComm_t* newcomm, ncclConfig_t* config);

/* After a network partition, only the side with a majority of the ranks may shrink comm. While allow is not 0, this
 * rank may shrink it on any side. Use it if you know by other means that the ranks which are out of reach have ended.
 */
ncclResult_t tuttiCommAllowMinority(ncclComm_t comm, int allow);

/* Sets *isGpu to 1 if this rank runs on a GPU, and to 0 if it runs on the host. */
ncclResult_t tuttiCommIsGpu(ncclComm_t comm, int* isGpu);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

/* NOLINTEND */

#endif
