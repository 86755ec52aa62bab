// `--gpu-memory`, in the same program as virtual_gpus_test.cpp.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <string>

#include "runtime/variables.h"

namespace {

constexpr size_t kCapacity = 100 << 10;
constexpr size_t kMoreThanHalf = 64 << 10;

void chooseDeviceWithCapacity(int device) {
  setenv(tutti::runtime::kCapacityVariable, std::to_string(kCapacity).c_str(), 1);
  ASSERT_EQ(cudaSetDevice(device), cudaSuccess);
}

size_t bytesInUse() {
  size_t available = 0;
  size_t total = 0;
  EXPECT_EQ(cuMemGetInfo(&available, &total), CUDA_SUCCESS);
  EXPECT_EQ(total, kCapacity);
  return total - available;
}

// An allocation takes `bytes` of device 2 and of no other, a second does not fit, and freeing gives all of it back.
template <typename Handle, typename Allocate, typename Free>
void checkCharge(Allocate allocate, Free free, size_t bytes = kMoreThanHalf) {
  chooseDeviceWithCapacity(2);
  Handle first{};
  Handle second{};
  ASSERT_EQ(static_cast<int>(allocate(&first)), CUDA_SUCCESS);
  EXPECT_EQ(bytesInUse(), bytes);
  EXPECT_EQ(static_cast<int>(allocate(&second)), CUDA_ERROR_OUT_OF_MEMORY);
  chooseDeviceWithCapacity(1);
  EXPECT_EQ(bytesInUse(), 0);
  chooseDeviceWithCapacity(2);
  ASSERT_EQ(static_cast<int>(free(first)), CUDA_SUCCESS);
  EXPECT_EQ(bytesInUse(), 0);
}

TEST(Capacity, IsWhatTheDriverReports) {
  chooseDeviceWithCapacity(0);
  size_t total = 0;
  ASSERT_EQ(cuDeviceTotalMem(&total, 3), CUDA_SUCCESS);
  EXPECT_EQ(total, kCapacity);
}

TEST(Capacity, CountsTheDriversLinearMemory) {
  size_t pitch = 0;
  checkCharge<CUdeviceptr>([](auto* start) { return cuMemAlloc(start, kMoreThanHalf); }, cuMemFree);
  checkCharge<CUdeviceptr>([](auto* start) { return cuMemAllocManaged(start, kMoreThanHalf, 1); }, cuMemFree);
  checkCharge<CUdeviceptr>([&](auto* start) { return cuMemAllocPitch(start, &pitch, 600, 64, 4); }, cuMemFree);
}

TEST(Capacity, CountsPools) {
  const auto free = [](CUdeviceptr start) { return cuMemFreeAsync(start, nullptr); };
  checkCharge<CUdeviceptr>([](auto* start) { return cuMemAllocAsync(start, kMoreThanHalf, nullptr); }, free);
  checkCharge<CUdeviceptr>([](auto* start) { return cuMemAllocFromPoolAsync(start, kMoreThanHalf, {}, {}); }, free);
  auto* allocatePerThread = reinterpret_cast<decltype(&cuMemAllocAsync)>(dlsym(RTLD_DEFAULT, "cuMemAllocAsync_ptsz"));
  auto* freePerThread = reinterpret_cast<decltype(&cuMemFreeAsync)>(dlsym(RTLD_DEFAULT, "cuMemFreeAsync_ptsz"));
  checkCharge<CUdeviceptr>([&](auto* start) { return allocatePerThread(start, kMoreThanHalf, nullptr); },
                           [&](CUdeviceptr start) { return freePerThread(start, nullptr); });
}

TEST(Capacity, CountsTheNodesOfGraphs) {
  const auto allocate = [](CUdeviceptr* start) {
    CUDA_MEM_ALLOC_NODE_PARAMS parameters{};
    parameters.poolProps.location = {CU_MEM_LOCATION_TYPE_DEVICE, 2};
    parameters.bytesize = kMoreThanHalf;
    const CUresult result = cuGraphAddMemAllocNode(nullptr, nullptr, nullptr, 0, &parameters);
    *start = parameters.dptr;
    return result;
  };
  checkCharge<CUdeviceptr>(allocate, [](CUdeviceptr start) { return cuGraphAddMemFreeNode({}, {}, {}, 0, start); });
}

TEST(Capacity, CountsArrays) {
  const CUDA_ARRAY_DESCRIPTOR flat{64, 64, CU_AD_FORMAT_FLOAT, 4};
  checkCharge<CUarray>([&](auto* array) { return cuArrayCreate(array, &flat); }, cuArrayDestroy);
  for (const CUDA_ARRAY3D_DESCRIPTOR shape : {CUDA_ARRAY3D_DESCRIPTOR{32, 32, 16, CU_AD_FORMAT_HALF, 2, 0},
                                              {kMoreThanHalf, 0, 0, CU_AD_FORMAT_SIGNED_INT8, 1, 0},
                                              {512, 256, 0, CU_AD_FORMAT_BC1_UNORM, 4, 0}}) {
    checkCharge<CUarray>([&](auto* array) { return cuArray3DCreate(array, &shape); }, cuArrayDestroy);
  }
  const CUDA_ARRAY3D_DESCRIPTOR layers{4, 2, 6000, CU_AD_FORMAT_UNSIGNED_INT8, 1, CUDA_ARRAY3D_LAYERED};
  checkCharge<CUmipmappedArray>([&](auto* array) { return cuMipmappedArrayCreate(array, &layers, 9); },
                                cuMipmappedArrayDestroy, size_t{8 + 2 + 1} * 6000);

  const CUDA_ARRAY3D_DESCRIPTOR sparse{kCapacity, 2, 0, CU_AD_FORMAT_FLOAT, 1, CUDA_ARRAY3D_SPARSE};
  CUarray array = nullptr;
  EXPECT_EQ(cuArray3DCreate(&array, &sparse), CUDA_SUCCESS);
}

TEST(Capacity, CountsOnceWhatTheRuntimeGetsFromTheDriver) {
  for (const int alsoInUse : {2, 3}) {  // With a second device in use, frees are postponed.
    chooseDeviceWithCapacity(alsoInUse);
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    checkCharge<void*>([](auto* start) { return cudaMallocManaged(start, kMoreThanHalf); }, cudaFree);
    checkCharge<cudaArray_t>([](auto* array) { return cudaMallocArray(array, nullptr, 256, 256); }, cudaFreeArray);
  }
}

TEST(Capacity, IsGivenBackAtTheEndOfAContext) {
  chooseDeviceWithCapacity(2);
  CUcontext context = nullptr;
  CUdeviceptr start = 0;
  for (int user = 0; user < 2; ++user) ASSERT_EQ(cuDevicePrimaryCtxRetain(&context, 2), CUDA_SUCCESS);
  ASSERT_EQ(cuMemAlloc(&start, kMoreThanHalf), CUDA_SUCCESS);
  ASSERT_EQ(cuDevicePrimaryCtxRelease(2), CUDA_SUCCESS);
  EXPECT_EQ(bytesInUse(), kMoreThanHalf);
  ASSERT_EQ(cuDevicePrimaryCtxRelease(2), CUDA_SUCCESS);
  EXPECT_EQ(bytesInUse(), 0);

  ASSERT_EQ(cuMemAlloc(&start, kMoreThanHalf), CUDA_SUCCESS);
  ASSERT_EQ(cuCtxDestroy(context), CUDA_SUCCESS);
  EXPECT_EQ(bytesInUse(), 0);
}

}  // namespace
