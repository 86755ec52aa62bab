// The driver interface over a mock of CUDA, for machines that differ from the usual one.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "gpu/driver/driver.h"

namespace {

struct MockCuda {
  std::map<CUdevice_attribute, int> attributes{};  // The driver knows no others.
  CUresult fabricRefusal = CUDA_SUCCESS;
  bool full = false;
  bool nativeAtomics = false;
  cudaError_t registration = cudaSuccess;

  CUmemAllocationProp created{};
  std::vector<std::byte> pinned{};
} mock;

CUresult succeed() { return CUDA_SUCCESS; }

CUresult getAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  if (!mock.attributes.contains(attribute)) return CUDA_ERROR_INVALID_VALUE;
  *value = mock.attributes[attribute];
  return CUDA_SUCCESS;
}

CUresult getUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {{static_cast<char>(device + 1)}};
  return CUDA_SUCCESS;
}

CUresult getGranularity(size_t* bytes) {
  *bytes = tutti::gpu::kAllocationUnit;
  return CUDA_SUCCESS;
}

CUresult create(CUmemGenericAllocationHandle* /*handle*/, size_t /*bytes*/, const CUmemAllocationProp* properties) {
  const bool fabric = (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) != 0;
  if (fabric && mock.fabricRefusal != CUDA_SUCCESS) return mock.fabricRefusal;
  if (mock.full) return CUDA_ERROR_OUT_OF_MEMORY;
  mock.created = *properties;
  return CUDA_SUCCESS;
}

CUresult reserve(CUdeviceptr* address) {
  *address = tutti::gpu::kAllocationUnit;
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the linker's --wrap gives these names. They leave out trailing
// parameters.
extern "C" {
cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** address) {
  const std::map<std::string, void*> functions{
      {"cuDeviceGetAttribute", reinterpret_cast<void*>(getAttribute)},
      {"cuDeviceGetUuid", reinterpret_cast<void*>(getUuid)},
      {"cuMemGetAllocationGranularity", reinterpret_cast<void*>(getGranularity)},
      {"cuMemCreate", reinterpret_cast<void*>(create)},
      {"cuMemAddressReserve", reinterpret_cast<void*>(reserve)}};
  *address = functions.contains(name) ? functions.at(name) : reinterpret_cast<void*>(succeed);
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceCount(int* count) { return *count = 2, cudaSuccess; }
cudaError_t __wrap_cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t __wrap_cudaDeviceCanAccessPeer(int* can) { return *can = 1, cudaSuccess; }
cudaError_t __wrap_cudaHostRegister() { return mock.registration; }

cudaError_t __wrap_cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr attribute, int device, int peer) {
  *value = attribute != cudaDevP2PAttrNativeAtomicSupported || mock.nativeAtomics ? 1 : 0;
  return device != peer ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t __wrap_cudaHostAlloc(void** address, size_t bytes) {
  mock.pinned.assign(bytes, std::byte{0xAA});
  *address = mock.pinned.data();
  return cudaSuccess;
}

cudaError_t __wrap_cudaFreeHost() {
  mock.pinned.clear();
  return cudaSuccess;
}
}
// NOLINTEND(readability-identifier-naming)

namespace tutti::gpu {
namespace {

constexpr CUdevice_attribute kRdma = CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
constexpr CUdevice_attribute kFabric = CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED;

void expectAllocation(bool rdma, bool fabric) {
  EXPECT_TRUE(driver().allocateVirtual(1));
  EXPECT_EQ(mock.created.allocFlags.gpuDirectRDMACapable, rdma ? 1 : 0);
  EXPECT_EQ(mock.created.requestedHandleTypes,
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | (fabric ? CU_MEM_HANDLE_TYPE_FABRIC : 0));
}

TEST(Cuda, AllocatesForRdmaAndFabricsWhereTheCardSupportsThem) {
  for (const int rdma : {0, 1}) {
    for (const int fabric : {0, 1}) {
      mock = {.attributes = {{kRdma, rdma}, {kFabric, fabric}}};
      expectAllocation(rdma != 0, fabric != 0);
    }
  }
  mock = {.attributes = {{kRdma, 1}}};
  expectAllocation(true, false);
}

TEST(Cuda, DoesWithoutAFabricHandleThatIsRefused) {
  for (const CUresult refusal : {CUDA_ERROR_NOT_PERMITTED, CUDA_ERROR_NOT_SUPPORTED}) {
    mock = {.attributes = {{kRdma, 1}, {kFabric, 1}}, .fabricRefusal = refusal};
    expectAllocation(true, false);
    mock.full = true;
    EXPECT_THROW(driver().allocateVirtual(1), Error);
  }
}

TEST(Cuda, AsksForNativeAtomicsBetweenCards) {
  for (const bool atomics : {false, true}) {
    mock = {.nativeAtomics = atomics};
    EXPECT_TRUE(driver().peerFacts({1}).nativeAtomics);
    EXPECT_EQ(driver().peerFacts({2}).nativeAtomics, atomics);
    const PeerFacts hidden = driver().peerFacts({3});
    EXPECT_TRUE(hidden.coherent);
    EXPECT_FALSE(hidden.nativeAtomics);
  }
}

TEST(Cuda, TellsARefusalToRegisterFromAFailure) {
  std::array<std::byte, 8> host{};
  mock = {.registration = cudaErrorNotSupported};
  EXPECT_FALSE(driver().pin(host));
  mock = {.registration = cudaErrorMemoryAllocation};
  EXPECT_THROW(driver().pin(host), Error);
}

TEST(Cuda, ZeroesAndFreesPinnedMemory) {
  Memory memory = driver().allocatePinned(100);
  EXPECT_EQ(std::count(memory.get(), memory.get() + 100, std::byte{0}), 100);
  memory.reset();
  EXPECT_TRUE(mock.pinned.empty());
}

}  // namespace
}  // namespace tutti::gpu
