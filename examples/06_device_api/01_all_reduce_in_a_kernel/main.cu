// A kernel sums over all ranks by loading and storing their memory itself. See README.md.
#include <nccl_device.h>

#include "example.h"

constexpr size_t kCount = 1 << 20;
constexpr size_t kBytes = kCount * sizeof(float);
constexpr int kBlocks = 4;
constexpr int kThreads = 256;

// Each rank sums its share of the elements, and writes the sums over every rank's values.
__global__ void allReduce(ncclDevComm comm, ncclWindow_t window, size_t count) {
  // A block waits for the block with its number on each other rank. Once they have all started, all values are there.
  ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
  barrier.sync(ncclCoopCta(), cuda::memory_order_acquire);

  const size_t rankThreads = size_t{gridDim.x} * blockDim.x;
  const size_t first = comm.lsaRank * rankThreads + blockIdx.x * blockDim.x + threadIdx.x;
  for (size_t i = first; i < count; i += rankThreads * comm.lsaSize) {
    float sum = 0;
    for (int peer = 0; peer < comm.lsaSize; ++peer) sum += static_cast<float*>(ncclGetLsaPointer(window, 0, peer))[i];
    for (int peer = 0; peer < comm.lsaSize; ++peer) static_cast<float*>(ncclGetLsaPointer(window, 0, peer))[i] = sum;
  }

  // No kernel ends before the others have written their sums.
  barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
}

int main(int argc, char** argv) {
  const int nranks = example::parseRanks(argc, argv, 2);
  ncclUniqueId id;
  CHECK(ncclGetUniqueId(&id));

  example::onThreads(nranks, [&](int rank) {
    ncclComm_t comm = nullptr;
    cudaStream_t stream = nullptr;
    void* memory = nullptr;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(ncclMemAlloc(&memory, kBytes));
    float* values = static_cast<float*>(memory);
    example::fill(values, kCount, [&](size_t i) { return example::valueOf(rank, i); });
    CHECK(ncclCommInitRank(&comm, nranks, id, rank));

    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    CHECK(ncclCommQueryProperties(comm, &properties));
    if (!properties.deviceApiSupport || properties.nLsaTeams != 1) {
      example::quit(77, "skipped: these GPUs cannot all reach each other's memory\n");
    }

    ncclWindow_t window = nullptr;
    CHECK(ncclCommWindowRegister(comm, memory, kBytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.lsaBarrierCount = kBlocks;
    ncclDevComm devComm;
    CHECK(ncclDevCommCreate(comm, &needs, &devComm));

    allReduce<<<kBlocks, kThreads, 0, stream>>>(devComm, window, kCount);
    CHECK(cudaGetLastError());
    CHECK(cudaStreamSynchronize(stream));
    example::verify("the sum", rank, values, kCount, [&](size_t i) { return example::sumOf(nranks, i); });

    CHECK(ncclDevCommDestroy(comm, &devComm));
    CHECK(ncclCommWindowDeregister(comm, window));
    CHECK(ncclCommDestroy(comm));
    CHECK(ncclMemFree(memory));
    CHECK(cudaStreamDestroy(stream));
  });
  example::succeed("all-reduce in a kernel", nranks);
}
