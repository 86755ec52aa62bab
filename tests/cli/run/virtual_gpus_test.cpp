// A program linked to the mock CUDA runtime, run with four virtual GPUs on one card, in a new process for each test.
#include "runtime/virtual_gpus.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <thread>

#include "mock/mock.h"
#include "runtime/driver_hooks.h"

namespace {

std::string ran;

template <char Letter>
void kernel() {
  ran += Letter;
}

#define OK(call) ASSERT_EQ(static_cast<int>(call), 0)
#define BLOCKS(call) ASSERT_EQ(static_cast<int>(call), kWouldBlock)

template <char Letter>
cudaError_t launch(cudaStream_t stream = nullptr) {
  return cudaLaunchKernel(reinterpret_cast<void*>(kernel<Letter>), {1, 2, 3}, {4, 5, 6}, nullptr, 7, stream);
}

// The way a statically linked runtime, such as cuBLAS's, finds the driver.
template <typename Function>
Function* privately(const char* name, int version = 13000, cuuint64_t flags = 0) {
  void* address = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuGetProcAddress_v2");
  for (const char* wanted : {"cuGetProcAddress", name}) {
    const int wantedVersion = wanted == name ? version : 12000;
    reinterpret_cast<decltype(&cuGetProcAddress)>(address)(wanted, &address, wantedVersion, flags, nullptr);
  }
  return reinterpret_cast<Function*>(address);
}

template <char Letter>
CUresult launchPrivately() {
  return privately<decltype(cuLaunchKernel)>("cuLaunchKernel")(reinterpret_cast<CUfunction>(kernel<Letter>), 1, 1, 1, 1,
                                                               1, 1, 0, nullptr, nullptr, nullptr);
}

const tutti::runtime::VirtualGpus& virtualGpus() {
  using Get = const tutti::runtime::VirtualGpus* (*)();
  return *reinterpret_cast<Get>(dlsym(RTLD_DEFAULT, tutti::runtime::kVirtualGpusSymbol))();
}

// Blocks a stream the way libtutti does.
class PendingCollective {
 public:
  explicit PendingCollective(int device, cudaStream_t stream = nullptr) {
    auto* real = static_cast<CUstream>(virtualGpus().realStream(device, stream));
    privately<decltype(cuStreamWaitValue32)>("cuStreamWaitValue32")(real, reinterpret_cast<CUdeviceptr>(&flag_), 1, 0);
  }
  void finish() {
    flag_ = 1;
    cuCtxSynchronize();
  }

 private:
  cuuint32_t flag_ = 0;
};

void joinCommunicator(std::initializer_list<int> devices) {
  for (const int device : devices) virtualGpus().realDevice(device);
}

cudaStream_t streamOn(int device, unsigned flags) {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaSetDevice(device), cudaSuccess);
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, flags), cudaSuccess);
  return stream;
}

char* allocateOn(int device, size_t size = 64) {
  void* start = nullptr;
  EXPECT_EQ(cudaSetDevice(device), cudaSuccess);
  EXPECT_EQ(cudaMalloc(&start, size), cudaSuccess);
  return static_cast<char*>(start);
}

int deviceOf(const void* address) {
  cudaPointerAttributes attributes{};
  EXPECT_EQ(cudaPointerGetAttributes(&attributes, address), cudaSuccess);
  return attributes.device;
}

TEST(VirtualGpus, FourDevicesAndNoMore) {
  int value = -1;
  OK(cudaGetDeviceCount(&value));
  EXPECT_EQ(value, 4);
  EXPECT_EQ(virtualGpus().count(), 4);
  cudaDeviceProp properties{};
  OK(cudaGetDeviceProperties(&properties, 3));
  OK(cudaDeviceGetAttribute(&value, cudaDevAttrPciBusId, 3));
  EXPECT_EQ(cudaGetDeviceProperties(&properties, 4), cudaErrorInvalidDevice);
  OK(cudaSetDevice(3));
  EXPECT_EQ(cudaSetDevice(4), cudaErrorInvalidDevice);
  EXPECT_EQ(cudaSetDevice(-1), cudaErrorInvalidDevice);
  OK(cudaGetDevice(&value));
  EXPECT_EQ(value, 3);
  EXPECT_EQ(virtualGpus().current(), 3);
  EXPECT_EQ(virtualGpus().realDevice(3), 0);
  std::thread([&] { cudaGetDevice(&value); }).join();
  EXPECT_EQ(value, 0);
  EXPECT_STREQ(std::getenv("CUDA_MODULE_LOADING"), "EAGER");
  EXPECT_STREQ(std::getenv("CUDA_DEVICE_MAX_CONNECTIONS"), "32");
}

TEST(VirtualGpus, RanksOfAJobKeepTheirQueues) {
  setenv("OMPI_COMM_WORLD_SIZE", "4", 1);
  OK(cudaSetDevice(3));
  EXPECT_EQ(std::getenv("CUDA_DEVICE_MAX_CONNECTIONS"), nullptr);
}

TEST(VirtualGpus, DevicesOnOneCardArePeers) {
  int answer = -1;
  OK(cudaDeviceCanAccessPeer(&answer, 1, 3));
  EXPECT_EQ(answer, 1);
  OK(cudaDeviceCanAccessPeer(&answer, 3, 3));
  EXPECT_EQ(answer, 0);
  OK(cudaDeviceEnablePeerAccess(2, 0));
  EXPECT_EQ(cudaDeviceEnablePeerAccess(0, 0), cudaErrorInvalidDevice);
  std::array<cudaMemAccessDesc, 2> access{};
  access[0].location = {cudaMemLocationTypeDevice, 2};
  access[1].location = {cudaMemLocationTypeDevice, 3};
  OK(cudaMemPoolSetAccess(nullptr, access.data(), access.size()));
}

TEST(VirtualGpus, OneDeviceInUseIsPassedThrough) {
  OK(cudaSetDevice(0));
  char* memory = allocateOn(3);
  joinCommunicator({3});
  OK(launch<'a'>());
  OK(cudaSetDevice(0));
  OK(launchPrivately<'b'>());
  OK(cudaSetDevice(3));
  OK(cudaDeviceSynchronize());
  EXPECT_EQ(virtualGpus().realStream(3, nullptr), nullptr);
  EXPECT_EQ(deviceOf(memory), 3);
  OK(cudaFree(memory));
  EXPECT_EQ(ran, "ab");
  EXPECT_EQ(mockStreamsCreated(), 0);
  EXPECT_EQ(mockAllocationsAlive(), 0);
}

TEST(VirtualGpus, NullStreamsAreIndependent) {
  char* memory = allocateOn(1);
  joinCommunicator({0, 1});
  PendingCollective collective(0);
  OK(launch<'a'>());
  OK(launchPrivately<'b'>());
  const cudaLaunchConfig_t config{{1, 2, 3}, {4, 5, 6}, 7, cudaStreamLegacy, nullptr, 0};
  OK(cudaLaunchKernelExC(&config, reinterpret_cast<void*>(kernel<'c'>), nullptr));
  OK(cudaMemset(memory, 9, 8));
  char copy = 0;
  OK(cudaMemcpy(&copy, memory, 1, cudaMemcpyDeviceToHost));
  EXPECT_EQ(copy, 9);
  OK(cudaStreamSynchronize(nullptr));
  OK(cudaDeviceSynchronize());

  OK(cudaSetDevice(0));
  OK(launchPrivately<'d'>());
  OK(launch<'e'>());
  OK(cudaMemset(memory, 5, 8));
  EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
  BLOCKS(cudaMemcpy(&copy, memory, 1, cudaMemcpyDeviceToHost));
  BLOCKS(cudaDeviceSynchronize());
  EXPECT_EQ(ran, "abc");
  collective.finish();
  EXPECT_EQ(ran, "abcde");
  EXPECT_EQ(*memory, 5);
}

TEST(VirtualGpus, BlockingStreamsFollowTheirOwnNullStream) {
  cudaStream_t other = streamOn(1, cudaStreamDefault);
  cudaStream_t independent = streamOn(2, cudaStreamNonBlocking);
  cudaStream_t blocking = streamOn(2, cudaStreamDefault);
  PendingCollective collective(2);
  OK(launch<'x'>(blocking));
  OK(launch<'y'>(cudaStreamPerThread));
  OK(launch<'a'>(independent));
  OK(launch<'b'>(other));
  OK(cudaSetDevice(1));
  OK(launch<'c'>(cudaStreamPerThread));
  EXPECT_EQ(ran, "abc");
  collective.finish();
  EXPECT_EQ(ran, "abcxy");
}

TEST(VirtualGpus, NullStreamFollowsItsOwnBlockingStreams) {
  joinCommunicator({1, 2});
  PendingCollective collective(2, streamOn(2, cudaStreamDefault));
  EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
  BLOCKS(cudaStreamSynchronize(nullptr));
  OK(launch<'x'>());
  OK(cudaSetDevice(1));
  OK(launch<'a'>());
  EXPECT_EQ(ran, "a");
  collective.finish();
  EXPECT_EQ(ran, "ax");
}

TEST(VirtualGpus, WorkStaysInOrderWhenASecondDeviceComesIntoUse) {
  allocateOn(2);
  PendingCollective collective(2, cudaStreamPerThread);
  OK(launch<'a'>(cudaStreamPerThread));
  allocateOn(1);
  OK(cudaSetDevice(2));
  OK(launch<'b'>());
  EXPECT_EQ(ran, "");
  collective.finish();
  EXPECT_EQ(ran, "ab");
}

TEST(VirtualGpus, WorkOnTheRealNullStreamIsWaitedFor) {
  joinCommunicator({0, 1});
  cuuint32_t flag = 0;
  std::thread([&] { cuStreamWaitValue32(nullptr, reinterpret_cast<CUdeviceptr>(&flag), 1, 0); }).join();
  BLOCKS(cudaStreamSynchronize(nullptr));
  flag = 1;
  OK(cudaStreamSynchronize(nullptr));
}

TEST(VirtualGpus, SynchronizationCoversDestroyedStreams) {
  joinCommunicator({0, 1});
  cudaStream_t stream = streamOn(1, cudaStreamNonBlocking);
  PendingCollective collective(1, stream);
  OK(cudaStreamDestroy(stream));
  BLOCKS(cudaDeviceSynchronize());
  const int alive = mockStreamsAlive();
  collective.finish();
  OK(cudaDeviceSynchronize());
  EXPECT_EQ(mockStreamsAlive(), alive - 1);
}

TEST(VirtualGpus, FreeWaitsForItsOwnDeviceAlone) {
  char* busy = allocateOn(0);
  char* idle = allocateOn(1);
  void* pinned = nullptr;
  OK(cudaHostAlloc(&pinned, 8, 0));
  PendingCollective collective(0, streamOn(0, cudaStreamNonBlocking));
  OK(cudaFree(idle));
  OK(cudaFreeHost(pinned));
  BLOCKS(cudaFree(busy));
  EXPECT_EQ(cudaFree(idle), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFree(&collective), cudaErrorInvalidValue);
  EXPECT_EQ(mockAllocationsAlive(), 3);
  collective.finish();
  OK(cudaFree(busy));
  EXPECT_EQ(mockAllocationsAlive(), 0);
}

TEST(VirtualGpus, PostponedFreesAreMadeWhenMemoryRunsOut) {
  joinCommunicator({0, 1});
  char* all = allocateOn(1, kMockMemory);
  PendingCollective collective(0);
  OK(cudaFree(all));
  collective.finish();
  EXPECT_NE(allocateOn(1, kMockMemory), nullptr);
}

TEST(VirtualGpus, AnotherDevicesCaptureSurvives) {
  char* memory = allocateOn(1);
  cudaStream_t capturing = streamOn(0, cudaStreamDefault);
  EXPECT_EQ(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeRelaxed), cudaErrorStreamCaptureUnsupported);
  OK(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeThreadLocal));
  OK(cudaSetDevice(1));
  OK(cudaDeviceSynchronize());
  OK(cudaFree(memory));
  cudaGraph_t graph = nullptr;
  OK(cudaStreamEndCapture(capturing, &graph));
  OK(cudaDeviceSynchronize());
  EXPECT_EQ(mockAllocationsAlive(), 0);
}

TEST(VirtualGpus, ResetSparesOtherDevices) {
  char* kept = allocateOn(2);
  allocateOn(3);
  OK(cudaDeviceReset());
  EXPECT_EQ(mockAllocationsAlive(), 1);
  EXPECT_EQ(deviceOf(kept + 63), 2);
  EXPECT_EQ(deviceOf(&kept), cudaInvalidDeviceId);
}

TEST(VirtualGpus, DriverEntryPointsTakeVirtualOrdinals) {
  char* range = allocateOn(1);
  void* create = nullptr;
  OK(cudaGetDriverEntryPointByVersion("cuMemCreate", &create, 12000, 0, nullptr));
  CUmemAllocationProp properties{};
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 3};
  CUmemGenericAllocationHandle handle = 0;
  OK(reinterpret_cast<decltype(&cuMemCreate)>(create)(&handle, 8, &properties, 0));
  OK(cuMemMap(reinterpret_cast<CUdeviceptr>(range + 8), 8, 0, handle, 0));
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  OK(cuMemSetAccess(0, 0, &access, 1));
  EXPECT_EQ(deviceOf(range + 10), 3);
  properties.location.id = 4;
  EXPECT_EQ(cuMemCreate(&handle, 8, &properties, 0), CUDA_ERROR_INVALID_DEVICE);
}

TEST(VirtualGpus, TheDriverGivesAProgramTheRuntimesIdentities) {
  int value = 0;
  OK(cuInit(0));
  OK(cuDeviceGetCount(&value));
  ASSERT_EQ(value, 4);
  for (int ordinal = 0; ordinal < 4; ++ordinal) {
    cudaDeviceProp properties{};
    OK(cudaGetDeviceProperties(&properties, ordinal));
    CUdevice device = -1;
    OK(cuDeviceGet(&device, ordinal));
    CUuuid uuid{};
    OK(cuDeviceGetUuid(&uuid, device));
    EXPECT_EQ(std::string(uuid.bytes, sizeof uuid), std::string(properties.uuid.bytes, sizeof uuid));
    OK(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device));
    EXPECT_EQ(value, properties.pciBusID);
    OK(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, device));
    EXPECT_EQ(value, properties.pciDomainID);
    std::array<char, 16> bus{};
    OK(cuDeviceGetPCIBusId(bus.data(), bus.size(), device));
    OK(cudaDeviceGetByPCIBusId(&value, bus.data()));
    EXPECT_EQ(value, ordinal);
    value = -1;
    OK(cuDeviceGetByPCIBusId(&value, bus.data()));
    EXPECT_EQ(value, ordinal);
  }
  EXPECT_EQ(cuDeviceGet(&value, 4), CUDA_ERROR_INVALID_DEVICE);
}

TEST(VirtualGpus, TheDriverNamesTheDeviceOfAContextAndOfMemory) {
  const auto memory = reinterpret_cast<CUdeviceptr>(allocateOn(2));
  OK(cudaSetDevice(3));
  int device = -1;
  OK(cuCtxGetDevice(&device));
  EXPECT_EQ(device, 3);
  OK(cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, memory));
  EXPECT_EQ(device, 2);
}

TEST(VirtualGpus, PrivateRuntimesSeeRealDevicesAndUnknownVariants) {
  OK(cudaSetDevice(3));
  EXPECT_EQ(mockDevicesSeenByRuntime(), 1);
  OK(cuGetExportTable(nullptr, nullptr));
  int count = 0;
  OK(privately<decltype(cuDeviceGetCount)>("cuDeviceGetCount")(&count));
  EXPECT_EQ(count, 1);
  CUuuid uuid{};
  OK(cuDeviceGetUuid(&uuid, 0));
  EXPECT_EQ(uuid.bytes[0], 0);
  int value = -1;
  OK(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, 0));
  EXPECT_EQ(value, 0);
  OK(cuCtxGetDevice(&value));
  EXPECT_EQ(value, 0);
  auto* unhooked = privately<CUresult()>("cuMemCreate", 14000);
  EXPECT_EQ(unhooked(), CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_EQ(privately<CUresult()>("cuStreamWaitValue32", 8000), unhooked);
  EXPECT_EQ(privately<CUresult()>("cuLaunchKernel", 13000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM), unhooked);
}

const tutti::runtime::DriverHooks& adoptedHooks() {
  EXPECT_EQ(cudaSetDevice(0), cudaSuccess);
  tutti::runtime::driverHooks()->adoptContext(true);
  return *tutti::runtime::driverHooks();
}

// Gives how many writes of values and waits for them it took.
int join(cudaStream_t from, cudaStream_t to) {
  const int before = mockValueOperations();
  CUevent event = nullptr;
  EXPECT_EQ(cuEventCreate(&event, 0), CUDA_SUCCESS);
  EXPECT_EQ(cuEventRecord(event, from), CUDA_SUCCESS);
  EXPECT_EQ(cuStreamWaitEvent(to, event, 0), CUDA_SUCCESS);
  return mockValueOperations() - before;
}

TEST(DriverHooks, OnlyWaitsThatDependOnAPendingCallAreForValues) {
  const auto& hooks = adoptedHooks();
  std::array<cudaStream_t, 3> streams{};
  for (cudaStream_t& stream : streams) stream = streamOn(0, cudaStreamNonBlocking);
  PendingCollective collective(0, streams[0]);
  hooks.streamWaitsForProcess(streams[0]);
  EXPECT_EQ(join(streams[1], streams[2]), 0);
  EXPECT_EQ(join(streams[0], streams[1]), 2);
  EXPECT_EQ(join(streams[1], streams[2]), 2);
  OK(launch<'a'>(streams[2]));
  EXPECT_EQ(ran, "");
  collective.finish();
  EXPECT_EQ(ran, "a");
  EXPECT_EQ(join(streams[0], streams[1]) + join(streams[1], streams[2]), 0);
}

TEST(DriverHooks, AMarkOutlastsManyLaterOnes) {
  const auto& hooks = adoptedHooks();
  std::array<cudaStream_t, 4> streams{};
  for (cudaStream_t& stream : streams) stream = streamOn(0, cudaStreamNonBlocking);
  PendingCollective collective(0, streams[0]);
  hooks.streamWaitsForProcess(streams[0]);
  ASSERT_EQ(join(streams[0], streams[1]), 2);
  for (int call = 0; call < 10'000; ++call) {
    hooks.streamWaitsForProcess(streams[2]);
    ASSERT_EQ(join(streams[2], streams[3]), 1);
  }
  EXPECT_EQ(join(streams[1], streams[3]), 2);
  collective.finish();
  OK(cudaStreamSynchronize(streams[3]));
}

TEST(DriverHooks, StreamsThatNeverGetAMarkDoNotPileUp) {
  const auto& hooks = adoptedHooks();
  std::array<cudaStream_t, 1500> streams{};
  for (cudaStream_t& stream : streams) {
    stream = streamOn(0, cudaStreamNonBlocking);
    hooks.streamWaitsForProcess(stream);
  }
  EXPECT_EQ(join(streams.front(), streams[1]), 0);
  EXPECT_EQ(join(streams.back(), streams[1]), 1);
}

TEST(DriverHooks, NothingIsFreedBehindAWaitOrDuringACapture) {
  const auto& hooks = adoptedHooks();
  cudaStream_t stream = streamOn(0, cudaStreamNonBlocking);
  const auto free = [] { ran += 'f'; };
  PendingCollective waitOfTheProgram(0, stream);
  EXPECT_FALSE(hooks.runIfIdle(free));
  waitOfTheProgram.finish();
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_FALSE(hooks.runIfIdle(free));
  OK(cuStreamEndCapture(stream, nullptr));
  EXPECT_TRUE(hooks.runIfIdle(free));
  EXPECT_EQ(ran, "f");
}

TEST(DriverHooks, AFailedAllocationIsTriedAgainOnceMemoryIsGivenBack) {
  static CUdeviceptr all = 0;
  static constexpr tutti::runtime::MemoryObserver kObserver{[] { ran += 'f'; },
                                                            [](const std::function<bool()>& retry) {
                                                              EXPECT_FALSE(retry());
                                                              cuMemFree(all);
                                                              EXPECT_TRUE(retry());
                                                            }};
  adoptedHooks().observeMemory(&kObserver);
  OK(cuMemAlloc(&all, kMockMemory));
  CUdeviceptr more = 0;
  OK(cuMemAlloc(&more, 8));
  EXPECT_EQ(ran, "f");
}

TEST(VirtualGpus, DlsymKeepsItsCallersScope) {
  // Only a search that starts after this program, and not after the preloaded library, finds that library's symbol.
  EXPECT_NE(dlsym(RTLD_NEXT, tutti::runtime::kVirtualGpusSymbol), nullptr);
  EXPECT_EQ(dlsym(RTLD_DEFAULT, "nvmlDeviceGetCount_v2"), nullptr);
  EXPECT_NE(dlerror(), nullptr);
  EXPECT_NE(dlsym(RTLD_DEFAULT, "cuCtxSynchronize"), nullptr);
  EXPECT_EQ(dlerror(), nullptr);
}

}  // namespace
