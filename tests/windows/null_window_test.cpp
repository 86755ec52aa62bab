// Where NCCL has no symmetric memory, registering a window succeeds and gives a null one.
#include <cstdlib>

#include "window.h"

namespace conformance {
namespace {

void checkGivesNullWindow(const Rank& rank, const Ints& values) {
  ncclComm_t comm = rank.comm();
  rank.fill(values, rank.index + 1);
  rank.barrier();
  auto* window = reinterpret_cast<ncclWindow_t>(values.data);
  MUST(ncclCommWindowRegister(comm, values.data, values.count * sizeof(int32_t), &window, NCCL_WIN_COLL_SYMMETRIC));
  CHECK(window == nullptr);
  MUST(rank.sum(values));
  CHECK_ALL(rank, values, rank.triangle());
  void* address = values.data;
  MUST(ncclWinGetUserPtr(comm, window, &address));
  CHECK(address == nullptr);
  CHECK_FAILS(ncclGetPeerDevicePointer(window, 0, 0, &address), ncclInvalidArgument, "NCCL_WIN_ENABLE=0");
  CHECK_FAILS(ncclGetLsaDevicePointer(window, 0, 0, &address), ncclInvalidArgument, "ncclMemAlloc");
  CHECK_FAILS(ncclPutSignal(values.data, 1, ncclInt32, rank.next(), window, 0, 0, 0, 0, comm, rank.stream()),
              ncclInvalidArgument, "NULL is not a window");
  MUST(ncclCommWindowDeregister(comm, window));
  rank.barrier();
}

// The next window is a real one, and the ranks are still in step.
void checkGivesWindow(Rank& rank) {
  Window window(rank, 1000, 0);
  MUST(window.join(rank.comm()));
  CHECK(window.handle != nullptr);
  rank.checkWorks(rank.comm());
}

RANK_TEST(NullWindows, AreAllIfOneRankTurnsWindowsOff, .needs = kProcesses, .joined = false, .fresh = true) {
  if (rank.index == 1) setenv("NCCL_WIN_ENABLE", "0", 1);
  rank.world = rank.join();
  checkGivesNullWindow(rank, Window(rank, 1000, 0).all);
  checkGivesNullWindow(rank, rank.ints(1000, 0));
  const ncclCommProperties properties = propertiesOf(rank.comm());
  CHECK(!properties.deviceApiSupport && !properties.hostRmaSupport);
  const ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  ncclDevComm made{};
  CHECK_FAILS(ncclDevCommCreate(rank.comm(), &needs, &made), ncclInvalidUsage,
              configuration().gpu() ? "NCCL_WIN_ENABLE=0" : "needs a GPU");
}

// With one LSA team NCCL refuses such memory, unless its cuMem allocator is off.
RANK_TEST(NullWindows, StandForMemoryThatCannotBeMapped, .needs = kGpu | kProcesses, .fresh = true) {
  if (propertiesOf(rank.comm()).nLsaTeams == 1) setenv("NCCL_CUMEM_ENABLE", "0", 1);
  const Window mappable(rank, 1000, 0);
  checkGivesNullWindow(rank, rank.index == 0 ? mappable.all : rank.ints(1000, 0));
  if (std::getenv("SIMULATE_NO_PEER_ACCESS") == nullptr || configuration().uniform()) checkGivesWindow(rank);
}

// Across hosts, the ranks find out only here that their GPUs cannot reach each other.
RANK_TEST(NullWindows, AreGivenAcrossHostsOnlyWithoutPeerAccess, .ranks = {4},
          .needs = kGpu | kProcesses | kSeveralHosts, .fresh = true) {
  if (std::getenv("SIMULATE_NO_PEER_ACCESS") != nullptr) {
    checkGivesNullWindow(rank, Window(rank, 1000, 0).all);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    rank.world = rank.join();
  }
  checkGivesWindow(rank);
}

}  // namespace
}  // namespace conformance
