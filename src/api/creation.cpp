// The calls that make communicators.
#include <cstring>

#include "config.h"
#include "group.h"

namespace tutti::api {
namespace {

static_assert(sizeof(JobId) <= sizeof(ncclUniqueId));

void checkRankCount(int ranks) {
  if (ranks < 1 || ranks > kMaxRanks) {
    fail(Status::InvalidArgument, "nranks is {}, but a communicator has from 1 to {} ranks", ranks, kMaxRanks);
  }
}

Status create(ncclComm_t& result, const Seat& seat, const Device& device, const Config& config) {
  auto made = std::make_unique<Communicator>(device, config);
  Communicator& communicator = *made;
  ncclComm_t handle = result = openHandle(std::move(made));
  const auto connect = [&communicator, seat] { communicator.connect(seat, communicator.cancelled()); };
  const auto undo = [handle, &result] {
    closeHandle(handle, Presence::Aborted);
    result = nullptr;
  };
  return Group::submit(choreOn(handle, config, connect, undo));
}

Status initRank(ncclComm_t* comm, int ranks, const ncclUniqueId& uniqueId, int rank, const ncclConfig_t* config) {
  ncclComm_t& result = required(comm, "comm") = nullptr;
  checkRankCount(ranks);
  if (rank < 0 || rank >= ranks) fail(Status::InvalidArgument, "rank {} is not one of the {} ranks", rank, ranks);
  // A lone rank meets nobody, and some programs leave its id uninitialised.
  JobId id = JobId::random();
  if (ranks > 1) std::memcpy(&id, &uniqueId, sizeof id);
  id.check();
  const Settings settings;
  const Config checked = checkedConfig(config, settings);
  return create(result, {id, rank, ranks}, Device::choose(settings), checked);
}

void splitOff(Communicator& parent, int color, int key, const Config& config, ncclComm_t* result) {
  const std::optional<Seat> seat = parent.split(color, key);
  if (!seat) return;
  auto child = std::make_unique<Communicator>(parent.device(), config);
  child->connect(*seat, parent.cancelled());
  // A program with a nonblocking parent spins on this pointer.
  std::atomic_ref(*result).store(openHandle(std::move(child)));
}

}  // namespace
}  // namespace tutti::api

using namespace tutti;
using namespace tutti::api;

TUTTI_API(ncclGetUniqueId, ncclUniqueId* uniqueId) {
  return guarded(__func__, [&] {
    required(uniqueId, "uniqueId") = {};
    const std::string address = Settings().value("NCCL_COMM_ID");
    const JobId id = address.empty() ? JobId::random() : JobId::fromAddress(address);
    std::memcpy(uniqueId, &id, sizeof id);
  });
}

TUTTI_API(ncclCommInitRank, ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return guardedInGroup(__func__, [&] { return initRank(comm, nranks, commId, rank, nullptr); });
}

TUTTI_API(ncclCommInitRankConfig, ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config) {
  return guardedInGroup(__func__, [&] { return initRank(comm, nranks, commId, rank, config); });
}

// One rendezvous serves all the ranks that one host can hold, so only the first id is used.
TUTTI_API(ncclCommInitRankScalable, ncclComm_t* newcomm, int nranks, int myrank, int nId, ncclUniqueId* commIds,
          ncclConfig_t* config) {
  return guardedInGroup(__func__, [&] {
    if (nId < 1 || nId > nranks) fail(Status::InvalidArgument, "nId is {}, but must be from 1 to nranks", nId);
    return initRank(newcomm, nranks, required(commIds, "commIds"), myrank, config);
  });
}

TUTTI_API(ncclCommInitAll, ncclComm_t* comm, int ndev, const int* devlist) {
  return asGroup(__func__, [&] {
    checkRankCount(ndev);
    std::fill_n(&required(comm, "comm"), ndev, nullptr);
    const Settings settings;
    const Config config = checkedConfig(nullptr, settings);
    const int gpus = Device::gpuCount(settings);
    const JobId id = JobId::random();
    for (int rank = 0; rank < ndev; ++rank) {
      const int number = devlist != nullptr ? devlist[rank] : gpus > 0 ? rank % gpus : rank;
      create(comm[rank], {id, rank, ndev}, Device::choose(settings, number), config);
    }
  });
}

TUTTI_API(ncclCommSplit, ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config) {
  return guardedInGroup(__func__, [&] {
    const Use use(comm);
    required(newcomm, "newcomm") = nullptr;
    use->connection().commons().health().check();
    static_assert(Communicator::kNoColor == NCCL_SPLIT_NOCOLOR);
    const Config childConfig = config != nullptr ? checkedConfig(config, Settings()) : use->config();
    Communicator& parent = *use;
    return Group::submit(
        choreOn(comm, parent.config(), [=, &parent] { splitOff(parent, color, key, childConfig, newcomm); }));
  });
}
