// The host's side of the device API. It also serves programs built with the device headers of NCCL 2.28 to 2.30, whose
// kernels have their own code for pointers and LSA barriers and need only find the same fields.
#include <nccl_device.h>

#include <algorithm>
#include <cstring>

#include "group.h"
#include "windows.h"

namespace tutti::api {
namespace {

static_assert(sizeof(ncclDevComm) == 240 && offsetof(ncclDevComm, lsaBarrier) == 128 &&
              offsetof(ncclDevComm, abortFlag) == 208 && sizeof(ncclDevCommRequirements) == 96);
static_assert(offsetof(ncclWindow_vidmem, stride4G) == offsetof(window::Head, rowsApart));

constexpr std::size_t kPreambleBytes = offsetof(ncclDevCommRequirements, resourceRequirementsList);
constexpr std::size_t kMostResourceBytes = std::size_t{1} << 38;
constexpr int kMostOfAKind = 1 << 24;

bool isOurs(unsigned version) { return (version & TUTTI_DEVICE_API_MARK) != 0; }

// NCCL 2.28 has the same fields as far as ginCounterCount, with nothing before them.
ncclDevCommRequirements readRequirements(const ncclDevCommRequirements* given) {
  ncclDevCommRequirements read = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  if (required(given, "reqs").magic == NCCL_API_MAGIC) {
    std::memcpy(&read, given, std::min(sizeof read, given->size));
  } else {
    std::memcpy(reinterpret_cast<std::byte*>(&read) + kPreambleBytes, given,
                offsetof(ncclDevCommRequirements, ginConnectionType) - kPreambleBytes);
    read.version = NCCL_VERSION(2, 28, 0);
  }
  if (const unsigned version = read.version & ~TUTTI_DEVICE_API_MARK; version >= NCCL_VERSION(2, 31, 0)) {
    fail(Status::InvalidUsage, "the program was built with the device header of NCCL {}, but this library is {}",
         version, NCCL_VERSION_CODE);
  }
  return read;
}

// Before 2.30 the structure lacks its first two fields, and differs after lsaBarrier.
void writeDevComm(const ncclDevComm& comm, void* to) {
  if (comm.version >= NCCL_VERSION(2, 30, 0)) return static_cast<void>(std::memcpy(to, &comm, sizeof comm));
  constexpr std::size_t kOldAbortFlagOffset = 216;
  std::array<std::byte, 224> old{};
  std::memcpy(old.data(), reinterpret_cast<const std::byte*>(&comm) + offsetof(ncclDevComm, rank),
              offsetof(ncclDevComm, railGinBarrier) - offsetof(ncclDevComm, rank));
  std::memcpy(&old[kOldAbortFlagOffset], &comm.abortFlag, sizeof(void*));
  std::memcpy(to, old.data(), comm.version >= NCCL_VERSION(2, 29, 5) ? old.size() : 200);
}

ncclWindow_t resourceWindowOf(const ncclDevComm* comm) {
  const bool old = required(comm, "devComm").magic != NCCL_API_MAGIC;
  ncclWindow_t window = nullptr;
  const std::size_t offset = offsetof(ncclDevComm, resourceWindow) - (old ? offsetof(ncclDevComm, rank) : 0);
  std::memcpy(&window, reinterpret_cast<const std::byte*>(comm) + offset, sizeof(void*));
  return window;
}

int checkedCount(std::int64_t count, const char* what) {
  if (count < 0 || count > kMostOfAKind) fail(Status::InvalidArgument, "{} cannot be {}", what, count);
  return static_cast<int>(count);
}

// As much as NCCL's own kernels use.
std::size_t lsaBarrierBytes(int barriers, int ranks) {
  return sizeof(std::uint32_t) * checkedCount(barriers, "a count of barriers") * (3 + ranks);
}

void checkSupported(const ncclDevCommRequirements& needs, const Communicator& communicator, int teams) {
  if (!communicator.connection().layout().onGpu())
    fail(Status::InvalidUsage, "the device API needs a GPU on every rank");
  if (!windowsAllowed(communicator)) fail(Status::InvalidUsage, "NCCL_WIN_ENABLE=0 turns the device API off");
  bool multimem = needs.lsaMultimem;
  for (const auto* team = needs.teamRequirementsList; team != nullptr; team = team->next) multimem |= team->multimem;
  if (multimem) fail(Status::InvalidUsage, "not supported: Tutti lacks multimem");
  bool gin = needs.ginForceEnable || needs.ginConnectionType != NCCL_GIN_CONNECTION_NONE || needs.ginSignalCount > 0 ||
             needs.ginCounterCount > 0 || needs.worldGinBarrierCount > 0;
  for (const auto* more = needs.resourceRequirementsList; more != nullptr; more = more->next) {
    gin |= more->ginSignalCount > 0 || more->ginCounterCount > 0;
  }
  if (teams > 1 && (gin || needs.barrierCount > 0 || needs.railGinBarrierCount > 0)) {
    fail(Status::InvalidUsage, "not supported: GIN needs all ranks on one host, with peer access between their GPUs");
  }
  if (gin && !isOurs(needs.version)) {
    fail(Status::InvalidUsage, "not supported: kernels that use GIN must be built with Tutti's nccl_device.h");
  }
}

// Decides where everything goes in a device communicator's memory, and tells those who asked.
class Allotment {
 public:
  Allotment(const ncclDevCommRequirements& needs, ncclDevComm& comm) {
    comm.ginSignalCount = checkedCount(needs.ginSignalCount, "ginSignalCount");
    comm.ginCounterCount = checkedCount(needs.ginCounterCount, "ginCounterCount");
    comm.ginContextCount = std::max(1, checkedCount(needs.ginContextCount, "ginContextCount"));
    const auto takeFrom = [](int& total, std::int64_t count) {
      return static_cast<std::uint32_t>(
          std::exchange(total, checkedCount(total + checkedCount(count, "a count of signals"), "all signals")));
    };
    for (const auto* more = needs.resourceRequirementsList; more != nullptr; more = more->next) {
      const auto answer = [](std::uint32_t* to, std::uint32_t value) { to != nullptr ? * to = value : 0; };
      answer(more->outBufferHandle, take(more->bufferSize, more->bufferAlign));
      answer(more->outGinSignalStart, takeFrom(comm.ginSignalCount, more->ginSignalCount));
      answer(more->outGinCounterStart, takeFrom(comm.ginCounterCount, more->ginCounterCount));
    }
    comm.lsaBarrier = {take(lsaBarrierBytes(needs.lsaBarrierCount, comm.lsaSize)), needs.lsaBarrierCount};
    comm.hybridLsaBarrier = {take(lsaBarrierBytes(needs.barrierCount, comm.lsaSize)), needs.barrierCount};
    // There is GIN only where the rail team is one rank, whose barriers need no memory.
    comm.worldGinBarrier = {takeFrom(comm.ginSignalCount, std::int64_t{needs.worldGinBarrierCount} * comm.nRanks),
                            needs.worldGinBarrierCount};
    const std::size_t words = 2 * std::size_t{1} * comm.ginSignalCount + comm.ginCounterCount;
    comm.ginWords = take(sizeof(std::uint64_t) * words * comm.ginContextCount);
  }

  std::size_t bytes() const { return std::max<std::size_t>(bytes_, TUTTI_RESOURCE_UNIT); }
  std::uint64_t fingerprint() const { return hashText(sizes_); }

 private:
  ncclDevResourceHandle take(std::size_t bytes, std::size_t alignment = 0) {
    if (alignment > gpu::kAllocationUnit || (alignment & (alignment - 1)) != 0) {
      fail(Status::InvalidArgument, "bufferAlign {} is not a power of two of at most 2 MiB", alignment);
    }
    const std::size_t start = roundUp(bytes_, std::max<std::size_t>(alignment, TUTTI_RESOURCE_UNIT));
    if (bytes > kMostResourceBytes || (bytes_ = start + bytes) > kMostResourceBytes) {
      fail(Status::InvalidArgument, "the requirements come to more than {} bytes", kMostResourceBytes);
    }
    sizes_ += text("{}-{} ", start, bytes_);
    return start / TUTTI_RESOURCE_UNIT;
  }

  std::size_t bytes_ = 0;
  std::string sizes_;
};

// NCCL's kernels divide by multiplying with this.
std::uint32_t reciprocalOf(int divisor) { return static_cast<std::uint32_t>((std::uint64_t{1} << 32) / divisor); }

void completeDevComm(Communicator& communicator, ncclDevComm& comm, const Allotment& allotment) {
  const window::Party party = partyOf(communicator);
  const std::vector<std::uint64_t> fingerprints = party.exchange(allotment.fingerprint());
  for (int rank = 1; rank < comm.nRanks; ++rank) {
    if (fingerprints[rank] == fingerprints[0]) continue;
    fail(Status::InvalidUsage, "ranks 0 and {} did not ask for the same device communicator", rank);
  }
  const KernelWords words = communicator.anyConnection().executor().kernelWords();
  const auto window = communicator.registry().addKernelWindow(party, allotment.bytes(), words.owner);
  comm.resourceWindow = static_cast<ncclWindow_t>(window->handle());
  std::memcpy(&comm.resources, &window->head(), offsetof(ncclWindow_vidmem, mcOffset4K));
  comm.abortFlag = static_cast<const std::uint32_t*>(words.failed);
  comm.awaitedRank = static_cast<std::uint32_t*>(words.awaited);
}

enum class TeamKind { World, Lsa, Rail, Alone };

// These cannot return an error. A team of no ranks stands for one.
ncclTeam teamOf(const char* function, ncclComm_t handle, TeamKind kind) {
  ncclTeam result{};
  guarded(function, [&] {
    const Use use(handle);
    use->requireSettled();
    const ncclTeam world{use->ranks(), use->rank(), 1};
    const int inner = kind == TeamKind::World ? world.nRanks : kind == TeamKind::Alone ? 1 : neighbourhoodOf(*use).size;
    result = kind == TeamKind::Rail ? ncclTeamOuterFactor(world, inner) : ncclTeamInnerFactor(world, inner);
  });
  return result;
}

int rankIn(const ncclTeam& to, const ncclTeam& from, int rank) {
  return to.nRanks == 0 ? -1 : ncclTeamRankToTeam(to, from, rank);
}

}  // namespace
}  // namespace tutti::api

using namespace tutti;
using namespace tutti::api;

TUTTI_API(ncclCommQueryProperties, ncclComm_t comm, ncclCommProperties_t* props) {
  return guarded(__func__, [&] {
    const Use use(comm);
    use->requireSettled();
    if (required(props, "props").magic != NCCL_API_MAGIC ||
        props->size < offsetof(ncclCommProperties, deviceApiSupport)) {
      fail(Status::InvalidUsage, "props was not set up with NCCL_COMM_PROPERTIES_INITIALIZER");
    }
    ncclCommProperties all;
    std::memset(&all, 0, sizeof all);  // An earlier release has a field where this one has padding.
    std::memcpy(&all, props, kPreambleBytes);
    all.rank = use->rank();
    all.nRanks = use->ranks();
    all.cudaDev = use->device().number();
    all.nvmlDev = use->device().realNumber();
    if (!use->suspended()) {
      all.nLsaTeams = use->ranks() / neighbourhoodOf(*use).size;
      all.deviceApiSupport = windowsAllowed(*use) && use->anyConnection().layout().onGpu();
      all.hostRmaSupport = windowsAllowed(*use) && (all.nLsaTeams == 1 || use->anyConnection().layout().hosts() > 1);
    }
    const bool hasGin = all.deviceApiSupport && all.nLsaTeams == 1 && isOurs(all.version);
    all.ginType = all.railedGinType = hasGin ? NCCL_GIN_TYPE_PROXY : NCCL_GIN_TYPE_NONE;
    // In the fields of later releases, zero means "not supported".
    std::memset(props, 0, all.size);
    std::memcpy(props, &all, std::min(all.size, sizeof all));
  });
}

TUTTI_API(ncclDevCommCreate, ncclComm_t comm, const ncclDevCommRequirements_t* reqs, ncclDevComm_t* outDevComm) {
  return guardedInGroup(__func__, [&] {
    const Use use(comm);
    use->connection().checkHealth();
    const ncclDevCommRequirements needs = readRequirements(reqs);
    required(outDevComm, "outDevComm");
    const window::Neighbourhood near = neighbourhoodOf(*use);
    checkSupported(needs, *use, use->ranks() / near.size);
    ncclDevComm made{};
    made.magic = NCCL_API_MAGIC;
    made.version = needs.version & ~TUTTI_DEVICE_API_MARK;
    made.rank = use->rank();
    made.nRanks = use->ranks();
    made.nRanks_rcp32 = reciprocalOf(made.nRanks);
    made.lsaRank = made.rank - near.first;
    made.lsaSize = near.size;
    made.lsaSize_rcp32 = reciprocalOf(near.size);
    const Allotment allotment(needs, made);
    return Group::submit(choreOn(comm, use->config(), [=, &communicator = *use]() mutable {
      completeDevComm(communicator, made, allotment);
      writeDevComm(made, outDevComm);
    }));
  });
}

TUTTI_API(ncclDevCommDestroy, ncclComm_t comm, const ncclDevComm_t* devComm) {
  return guarded(__func__, [&] { deregister(*Use(comm), resourceWindowOf(devComm)); });
}

TUTTI_API(ncclLsaBarrierCreateRequirement, ncclTeam_t team, int nBarriers, ncclLsaBarrierHandle_t* outHandle,
          ncclDevResourceRequirements_t* outReq) {
  return guarded(__func__, [&] {
    required(outHandle, "outHandle").nBarriers = nBarriers;
    required(outReq, "outReq") = {};
    outReq->bufferSize = lsaBarrierBytes(nBarriers, checkedCount(team.nRanks, "a team's size"));
    outReq->bufferAlign = alignof(std::uint32_t);
    outReq->outBufferHandle = &outHandle->bufHandle;
  });
}

TUTTI_API(ncclGinBarrierCreateRequirement, ncclComm_t /*comm*/, ncclTeam_t team, int nBarriers,
          ncclGinBarrierHandle_t* outHandle, ncclDevResourceRequirements_t* outReq) {
  return guarded(__func__, [&] {
    required(outHandle, "outHandle").nBarriers = nBarriers;
    required(outReq, "outReq") = {};
    outReq->ginSignalCount = checkedCount(std::int64_t{nBarriers} * team.nRanks, "a count of signals");
    outReq->outGinSignalStart = &outHandle->signal0;
  });
}

TUTTI_API_AS(ncclTeam, ncclTeamWorld, ncclComm_t comm) { return teamOf(__func__, comm, TeamKind::World); }
TUTTI_API_AS(ncclTeam, ncclTeamLsa, ncclComm_t comm) { return teamOf(__func__, comm, TeamKind::Lsa); }
TUTTI_API_AS(ncclTeam, ncclTeamRail, ncclComm_t comm) { return teamOf(__func__, comm, TeamKind::Rail); }
TUTTI_API_AS(ncclTeam, ncclTeamCft, ncclComm_t comm, int /*mode*/) { return teamOf(__func__, comm, TeamKind::Alone); }
TUTTI_API_AS(ncclTeam, ncclTeamCftMultimem, ncclComm_t comm) { return teamOf(__func__, comm, TeamKind::Alone); }

TUTTI_API_AS(int, ncclTeamRankToWorld, ncclComm_t comm, ncclTeam from, int rank) {
  return rankIn(teamOf(__func__, comm, TeamKind::World), from, rank);
}

TUTTI_API_AS(int, ncclTeamRankToLsa, ncclComm_t comm, ncclTeam from, int rank) {
  return rankIn(teamOf(__func__, comm, TeamKind::Lsa), from, rank);
}
