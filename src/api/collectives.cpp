// The calls that move data.
#include <tutti.h>

#include <algorithm>

#include "api/arguments.h"
#include "api/config.h"
#include "api/group/group.h"
#include "base/log.h"

namespace tutti::api {
namespace {

[[gnu::cold]] void logCall(log::Topic topic, const Call& call, const Communicator& communicator) {
  log::setDevice(communicator.device().number());
  log::info(topic,
            text("{} sendbuff {} recvbuff {} comm {} rank {} nranks {} stream {}", describe(call.shape),
                 static_cast<const void*>(call.input), static_cast<void*>(call.output),
                 static_cast<const void*>(&communicator), communicator.rank(), communicator.ranks(), call.stream));
}

[[gnu::noinline]] void putOnHostStream(ncclComm_t handle, const Call& call) {
  LibraryScope::deferCancellation();
  enqueueOnHostStreams({RankCalls{handle, std::vector{call}}});
}

[[gnu::always_inline]] inline void submit(ncclComm_t handle, const Communicator& communicator, Call& call,
                                          bool isEmpty = false) {
  const log::Topic topic = call.shape.isTransfer() ? log::Topic::P2p : log::Topic::Coll;
  if (!isEmpty && log::enabled(topic)) logCall(topic, call, communicator);
  localize(call, communicator.ranks(), isEmpty);
  if (Group::isOpen()) return Group::current().add(handle, communicator, call);
  if (call.shape.isTransfer() && call.shape.peer == communicator.rank()) {
    fail(Status::InvalidUsage, "rank {} must send to itself and receive from itself in one group", call.shape.peer);
  }
  if (communicator.device().hostRuntime() != nullptr) return putOnHostStream(handle, call);
  if (isEmpty) return communicator.resources().carryZeroCounts({&call, 1});
  Submission submission = prepare(communicator.resources(), {&call, 1});
  runSubmissions({&submission, 1});
}

[[gnu::always_inline]] inline void issueInline(ncclComm_t handle, const Arguments& arguments) {
  const CommRef use(handle, CommRef::kCall);
  use->resources().beginCall();
  Call call = checkedCall(arguments, *use);
  submit(handle, *use, call, arguments.count == 0 && call.shape.isCollective());
}

[[gnu::noinline]] void issue(ncclComm_t handle, const Arguments& arguments) { issueInline(handle, arguments); }

// Each kind of call gets code of its own, which is a third shorter.
template <Collective Kind>
ncclResult_t issueAs(const char* function, ncclComm_t handle, Arguments arguments) {
  arguments.collective = Kind;
  return guardedInGroup(
      function, [&] { issueInline(handle, arguments); }, LibraryScope::OnDemand);
}

ncclResult_t issueWithConfig(const char* function, ncclComm_t handle, const Arguments& arguments,
                             const ncclCollConfig_t* config) {
  return guardedInGroup(function, [&] {
    if (config != nullptr) checkCallConfig(*config);
    issue(handle, arguments);
  });
}

void issueBarrier(ncclComm_t handle, cudaStream_t stream) {
  const CommRef use(handle, CommRef::kCall);
  use->resources().checkHealth();
  Call call{.shape = kBarrier, .stream = use->device().realStream(stream)};
  submit(handle, *use, call);
}

// Where each rank's block lies in a buffer of uneven blocks.
class UnevenBlocks {
 public:
  UnevenBlocks(const void* buffer, const size_t* counts, const size_t* displacements, ncclDataType_t datatype)
      : buffer_(static_cast<std::byte*>(const_cast<void*>(buffer))),
        counts_(&required(counts, "an array of counts")),
        displacements_(displacements),
        unit_(elementBytes(checkedType(datatype))) {}

  std::size_t count(int rank) const { return counts_[rank]; }

  // Call it for each rank in order.
  std::byte* next() {
    const std::size_t offset = displacements_ != nullptr ? checkedBytes(displacements_[rank_], unit_) : packed_;
    packed_ = checkedBytes(packed_ + checkedBytes(counts_[rank_++], unit_), 1);
    return buffer_ != nullptr ? buffer_ + offset : nullptr;
  }

 private:
  std::byte* buffer_;
  const size_t* counts_;
  const size_t* displacements_;
  std::size_t unit_;
  std::size_t packed_ = 0;
  int rank_ = 0;
};

// The transfers of an all-to-all with uneven counts run at once, so none may write what another reads.
void checkBlocksAreApart(const Call& own, std::span<const Call> transfers) {
  struct Block {
    const std::byte* start;
    std::size_t bytes;
    bool isWritten;
  };
  std::vector<Block> blocks = {{own.input, own.shape.bytes, false}};
  if (own.input != own.output) blocks.push_back({own.output, own.shape.bytes, true});
  for (const Call& call : transfers) {
    const bool sends = call.shape.collective == Collective::Send;
    blocks.push_back({sends ? call.input : call.output, call.shape.bytes, !sends});
  }
  std::erase_if(blocks, [](const Block& block) { return block.bytes == 0; });
  std::ranges::sort(blocks, {}, &Block::start);
  const std::byte* sentEnd = nullptr;
  const std::byte* receivedEnd = nullptr;
  for (const Block& block : blocks) {
    if (block.start < (block.isWritten ? sentEnd : receivedEnd)) {
      fail(Status::InvalidArgument, "a block of recvbuff overlaps a block of sendbuff, which AlltoAllv does not allow");
    }
    const std::byte*& end = block.isWritten ? receivedEnd : sentEnd;
    end = std::max(end, block.start + block.bytes);
  }
}

int ranksOf(ncclComm_t handle) {
  const CommRef use(handle);
  return use->resources().layout().ranks();
}

}  // namespace
}  // namespace tutti::api

using namespace tutti;
using namespace tutti::api;

// Defines a collective and its twin that takes a configuration.
#define TUTTI_COLLECTIVE(kind, name, root, op, ...)                                                            \
  TUTTI_API(name, __VA_ARGS__, ncclComm_t comm, cudaStream_t stream) {                                         \
    return issueAs<Collective::kind>(__func__, comm, TUTTI_ARGUMENTS(kind, root, op));                         \
  }                                                                                                            \
  TUTTI_API(name##Config, __VA_ARGS__, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t* config) { \
    return issueWithConfig(__func__, comm, TUTTI_ARGUMENTS(kind, root, op), config);                           \
  }
#define TUTTI_ARGUMENTS(kind, root, op) \
  (Arguments{Collective::kind, sendbuff, recvbuff, count, datatype, stream, root, op})
#define TUTTI_BUFFERS const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype

TUTTI_COLLECTIVE(AllReduce, ncclAllReduce, 0, op, TUTTI_BUFFERS, ncclRedOp_t op)
TUTTI_COLLECTIVE(Reduce, ncclReduce, root, op, TUTTI_BUFFERS, ncclRedOp_t op, int root)
TUTTI_COLLECTIVE(ReduceScatter, ncclReduceScatter, 0, op, TUTTI_BUFFERS, ncclRedOp_t op)
TUTTI_COLLECTIVE(Broadcast, ncclBroadcast, root, ncclSum, TUTTI_BUFFERS, int root)
TUTTI_COLLECTIVE(AllGather, ncclAllGather, 0, ncclSum, TUTTI_BUFFERS)
TUTTI_COLLECTIVE(AllToAll, ncclAlltoAll, 0, ncclSum, TUTTI_BUFFERS)
TUTTI_COLLECTIVE(Gather, ncclGather, root, ncclSum, TUTTI_BUFFERS, int root)
TUTTI_COLLECTIVE(Scatter, ncclScatter, root, ncclSum, TUTTI_BUFFERS, int root)

TUTTI_API(ncclBcast, void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
          cudaStream_t stream) {
  return issueAs<Collective::Broadcast>(__func__, comm,
                                        {Collective::Broadcast, buff, buff, count, datatype, stream, root});
}

TUTTI_API(ncclSend, const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
          cudaStream_t stream) {
  return issueAs<Collective::Send>(__func__, comm,
                                   {Collective::Send, sendbuff, nullptr, count, datatype, stream, peer});
}

TUTTI_API(ncclRecv, void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
          cudaStream_t stream) {
  return issueAs<Collective::Recv>(__func__, comm,
                                   {Collective::Recv, nullptr, recvbuff, count, datatype, stream, peer});
}

ncclResult_t tuttiScan(TUTTI_BUFFERS, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return issueAs<Collective::Scan>(__func__, comm, TUTTI_ARGUMENTS(Scan, 0, op));
}

ncclResult_t tuttiExscan(TUTTI_BUFFERS, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return issueAs<Collective::Exscan>(__func__, comm, TUTTI_ARGUMENTS(Exscan, 0, op));
}

ncclResult_t tuttiBarrier(ncclComm_t comm, cudaStream_t stream) {
  return guardedInGroup(__func__, [&] { issueBarrier(comm, stream); });
}

ncclResult_t tuttiEnqueue(int count, const tuttiCall_t* calls, const cudaStream_t* streams, ncclComm_t comm) {
  const bool inGroup = Group::isOpen();
  const auto issueAll = [&] {
    if (inGroup) fail(Status::InvalidUsage, "these calls go on their streams now, and cannot be part of a group");
    if (count < 0) fail(Status::InvalidArgument, "count is {}", count);
    for (int index = 0; index < count; ++index) {
      cudaStream_t stream = (&required(streams, "streams"))[index];
      const std::optional<Arguments> arguments = argumentsOf((&required(calls, "calls"))[index], stream);
      arguments ? issue(comm, *arguments) : issueBarrier(comm, stream);
    }
  };
  return count <= 1 || inGroup ? guarded(__func__, issueAll) : asGroup(__func__, issueAll);
}

ncclResult_t tuttiAlltoAllv(const void* sendbuff, const size_t* sendcounts, const size_t* senddispls, void* recvbuff,
                            const size_t* recvcounts, const size_t* recvdispls, ncclDataType_t datatype,
                            ncclComm_t comm, cudaStream_t stream) {
  return asGroup(__func__, [&] {
    const int ranks = ranksOf(comm);
    const CommRef use(comm, CommRef::kCall);
    UnevenBlocks sent(sendbuff, sendcounts, senddispls, datatype);
    UnevenBlocks received(recvbuff, recvcounts, recvdispls, datatype);
    Call own{};
    std::vector<Call> transfers;
    for (int peer = 0; peer < ranks; ++peer) {
      const Call send =
          checkedCall({Collective::Send, sent.next(), nullptr, sent.count(peer), datatype, stream, peer}, *use);
      const Call receive =
          checkedCall({Collective::Recv, nullptr, received.next(), received.count(peer), datatype, stream, peer}, *use);
      if (peer != use->rank()) {
        transfers.insert(transfers.end(), {send, receive});
      } else if (send.shape.bytes == receive.shape.bytes) {
        own = {{.bytes = send.shape.bytes, .collective = Collective::Local, .uneven = true},
               send.input,
               receive.output,
               send.stream};
      } else {
        fail(Status::InvalidArgument, "rank {} sends itself {} elements but receives {}", peer, sent.count(peer),
             received.count(peer));
      }
    }
    checkBlocksAreApart(own, transfers);
    submit(comm, *use, own);
    for (Call& transfer : transfers) {
      transfer.shape.uneven = true;
      submit(comm, *use, transfer);
    }
  });
}

ncclResult_t tuttiAllGatherv(const void* sendbuff, void* recvbuff, const size_t* counts, const size_t* displs,
                             ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return asGroup(__func__, [&] {
    UnevenBlocks blocks(recvbuff, counts, displs, datatype);
    for (int root = 0, ranks = ranksOf(comm); root < ranks; ++root) {
      issue(comm, {Collective::Broadcast, sendbuff, blocks.next(), blocks.count(root), datatype, stream, root});
    }
  });
}

ncclResult_t tuttiReduceScatterv(const void* sendbuff, void* recvbuff, const size_t* counts, const size_t* displs,
                                 ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return asGroup(__func__, [&] {
    UnevenBlocks blocks(sendbuff, counts, displs, datatype);
    for (int root = 0, ranks = ranksOf(comm); root < ranks; ++root) {
      issue(comm, {Collective::Reduce, blocks.next(), recvbuff, blocks.count(root), datatype, stream, root, op});
    }
  });
}

TUTTI_API(ncclRedOpCreatePreMulSum, ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
          ncclScalarResidence_t residence, ncclComm_t comm) {
  return guarded(__func__, [&] {
    const CommRef use(comm, CommRef::kCall);
    use->requireSettled();
    ncclRedOp_t& result = required(op, "op");
    result = static_cast<ncclRedOp_t>(use->addOperator(checkedPreMulSum(scalar, datatype, residence)));
  });
}

TUTTI_API(ncclRedOpDestroy, ncclRedOp_t op, ncclComm_t comm) {
  return guarded(__func__, [&] { CommRef(comm, CommRef::kCall)->removeOperator(numberOf(op)); });
}
