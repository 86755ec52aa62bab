#include "api/window/device_layouts.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "api/arguments.h"
#include "window/flat_space.h"

namespace tutti::api {
namespace {

static_assert(sizeof(ncclDevComm) == 240 && offsetof(ncclDevComm, lsaBarrier) == 128 &&
              offsetof(ncclDevComm, abortFlag) == 208 && sizeof(ncclDevCommRequirements) == 96);
static_assert(offsetof(ncclWindow_vidmem, stride4G) == offsetof(window::Header, rowsApart) &&
              offsetof(window::Header, rowsOfRanks) == 96);

constexpr std::size_t kPrefixBytes = offsetof(ncclDevCommRequirements, resourceRequirementsList);
constexpr unsigned kFirstUnknownVersion = NCCL_VERSION(2, 33, 0);

// 2.31 and 2.32 add fields at the end of the requirements and of the properties.
struct Requirements231 {
  ncclDevCommRequirements common;
  int ginCustomStride;
  int ginType;
  bool useRuntimeVersion;
  int cftCaps;
  int cftBarrierCount;
};

struct Properties231 {
  ncclCommProperties common;
  std::uint64_t commHash;
  int ginMinStride;
  int ginConnectionType;
  std::array<bool, 64> ginSupport;
  std::size_t devCommRuntimeVersionSize;
};

// They also pack the copy of the resource window, which moves all that follows it.
struct DevComm231 {
  std::array<std::byte, offsetof(ncclDevComm, resources)> common;
  char* resourcesFlatBase;
  std::uint32_t resourcesStride4G;
  std::array<std::uint32_t, 5> multimemAndDenseBarrier;
  ncclLsaBarrierHandle lsaBarrier;
  std::array<std::uint32_t, 17> gin;
  int ginConnectionStride = 1;  // Kernels divide by both strides.
  int ginContextStride = 1;
  const std::uint32_t* abortFlag;
  ncclLsaBarrierHandle hybridLsaBarrier;
  std::array<std::uint32_t, 5> ginBarriers;
  // Each rank is a CFT team of its own, with no logical endpoint.
  int cftRank;
  int cftSize = 1;
  int cftMultimemRank;
  int cftMultimemSize = 1;
  std::uint32_t cftMultimemSizeReciprocal;
  std::array<std::uint32_t, 2> endpoints = {~0U, ~0U};
  std::array<std::uint32_t, 4> cftBarriers;
};

static_assert(sizeof(Requirements231) == 120 && sizeof(Properties231) == 144 && sizeof(DevComm231) == 248);

template <class Structure>
Structure readUpTo(const void* given, std::size_t bytes, Structure defaults) {
  std::memcpy(&defaults, given, std::min(sizeof defaults, bytes));
  return defaults;
}

void writeDevComm231(const ncclDevComm& comm, void* to) {
  DevComm231 packed{};
  std::memcpy(packed.common.data(), &comm, packed.common.size());
  packed.resourcesFlatBase = comm.resources.lsaFlatBase;
  packed.resourcesStride4G = comm.resources.stride4G;
  packed.lsaBarrier = comm.lsaBarrier;
  packed.abortFlag = comm.abortFlag;
  packed.hybridLsaBarrier = comm.hybridLsaBarrier;
  std::memcpy(to, &packed, sizeof packed);
}

// Before 2.30 the structure lacks its first two fields, and differs after lsaBarrier.
void writeDevComm228(const ncclDevComm& comm, void* to) {
  constexpr std::size_t kOldAbortFlagOffset = 216;
  std::array<std::byte, 224> old{};
  std::memcpy(old.data(), reinterpret_cast<const std::byte*>(&comm) + offsetof(ncclDevComm, rank),
              offsetof(ncclDevComm, railGinBarrier) - offsetof(ncclDevComm, rank));
  std::memcpy(&old[kOldAbortFlagOffset], &comm.abortFlag, sizeof(void*));
  std::memcpy(to, old.data(), comm.version >= NCCL_VERSION(2, 29, 5) ? old.size() : 200);
}

}  // namespace

ncclDevCommRequirements readRequirements(const ncclDevCommRequirements* given) {
  Requirements231 read{};
  read.common = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  if (required(given, "reqs").magic != NCCL_API_MAGIC) {
    // NCCL 2.28 has the same fields as far as ginCounterCount, with nothing before them.
    std::memcpy(reinterpret_cast<std::byte*>(&read) + kPrefixBytes, given,
                offsetof(ncclDevCommRequirements, ginConnectionType) - kPrefixBytes);
    read.common.version = NCCL_VERSION(2, 28, 0);
    return read.common;
  }
  read = readUpTo(given, given->size, read);
  // Such a program compiles its kernels as it runs, for the version that ncclGetVersion gives.
  if (read.useRuntimeVersion) read.common.version = NCCL_VERSION_CODE;
  if (const unsigned version = read.common.version & ~TUTTI_DEVICE_API_MARK; version >= kFirstUnknownVersion) {
    fail(Status::InvalidUsage,
         "the program was built with the device header of NCCL {}, but this library knows those of 2.28 to 2.32",
         version);
  }
  if (read.cftCaps != 0 || read.cftBarrierCount != 0) fail(Status::InvalidUsage, "not supported: Tutti lacks CFT");
  return read.common;
}

void writeDevComm(const ncclDevComm& comm, unsigned version, void* to) {
  if (!isOurs(version) && version >= NCCL_VERSION(2, 31, 0)) return writeDevComm231(comm, to);
  if (!isOurs(version) && version < NCCL_VERSION(2, 30, 0)) return writeDevComm228(comm, to);
  std::memcpy(to, &comm, sizeof comm);
}

ncclWindow_t resourceWindowOf(const ncclDevComm* comm) {
  const bool old = required(comm, "devComm").magic != NCCL_API_MAGIC;
  ncclWindow_t window = nullptr;
  const std::size_t offset = offsetof(ncclDevComm, resourceWindow) - (old ? offsetof(ncclDevComm, rank) : 0);
  std::memcpy(&window, reinterpret_cast<const std::byte*>(comm) + offset, sizeof(void*));
  return window;
}

ncclCommProperties blankProperties(const ncclCommProperties* given) {
  if (required(given, "props").magic != NCCL_API_MAGIC ||
      given->size < offsetof(ncclCommProperties, deviceApiSupport)) {
    fail(Status::InvalidUsage, "props was not set up with NCCL_COMM_PROPERTIES_INITIALIZER");
  }
  return readUpTo(given, kPrefixBytes, ncclCommProperties{});
}

void writeProperties(const ncclCommProperties& properties, std::uint64_t commHash, void* to) {
  Properties231 all;
  std::memset(&all, 0, sizeof all);  // An earlier release has a field where this one has padding.
  std::memcpy(&all, &properties, offsetof(ncclCommProperties, multimemSupport));
  all.common.ginType = properties.ginType;
  all.common.nLsaTeams = properties.nLsaTeams;
  all.common.hostRmaSupport = properties.hostRmaSupport;
  all.common.railedGinType = properties.railedGinType;
  all.commHash = commHash;
  all.ginMinStride = 1;
  all.devCommRuntimeVersionSize =
      NCCL_VERSION_CODE >= NCCL_VERSION(2, 31, 0) ? sizeof(DevComm231) : sizeof(ncclDevComm);
  // In the other fields of later releases, zero means "not supported".
  std::memset(to, 0, properties.size);
  std::memcpy(to, &all, std::min(properties.size, sizeof all));
}

}  // namespace tutti::api
