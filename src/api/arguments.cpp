#include "api/arguments.h"

namespace tutti::api {
namespace {

std::optional<Collective> collectiveOf(const tuttiCallKind_t& kind) {
  constexpr unsigned kReadableValues = 16;  // C++ may read an enum only if the value fits its enumerators' bits.
  if (static_cast<unsigned>(numberOf(kind)) < kReadableValues) {
    switch (kind) {
      case tuttiCallAllReduce:
        return Collective::AllReduce;
      case tuttiCallReduce:
        return Collective::Reduce;
      case tuttiCallReduceScatter:
        return Collective::ReduceScatter;
      case tuttiCallBroadcast:
        return Collective::Broadcast;
      case tuttiCallAllGather:
        return Collective::AllGather;
      case tuttiCallAlltoAll:
        return Collective::AllToAll;
      case tuttiCallGather:
        return Collective::Gather;
      case tuttiCallScatter:
        return Collective::Scatter;
      case tuttiCallScan:
        return Collective::Scan;
      case tuttiCallExscan:
        return Collective::Exscan;
      case tuttiCallSend:
        return Collective::Send;
      case tuttiCallRecv:
        return Collective::Recv;
      case tuttiCallBarrier:
        return std::nullopt;
    }
  }
  fail(Status::InvalidArgument, "there is no kind of call {}", numberOf(kind));
}

}  // namespace

std::optional<Arguments> argumentsOf(const tuttiCall_t& call, cudaStream_t stream) {
  const std::optional<Collective> collective = collectiveOf(call.kind);
  if (!collective) return std::nullopt;
  const int peer = is<From::Root, To::Root, Family::Transfer>(*collective) ? call.peer : 0;
  return Arguments{*collective, call.sendbuff, call.recvbuff, call.count, call.datatype,
                   stream,      peer,          call.op,       call.label};
}

void resolveRareReduction(int op, DataType type, const Communicator& communicator, Call& call) {
  if (op >= tuttiBitAnd && op <= tuttiBitXor) {
    call.shape.op = static_cast<ReduceOp>(static_cast<int>(ReduceOp::BitAnd) + (op - tuttiBitAnd));
    if (!isInteger(type)) fail(Status::InvalidArgument, "a bitwise op needs an integer datatype, not {}", nameOf(type));
  } else {
    const PreMulSum& definition = communicator.findOperator(op);
    if (definition.type != type) {
      fail(Status::InvalidArgument, "op was made for datatype {}, not {}", nameOf(definition.type), nameOf(type));
    }
    call.shape.op = ReduceOp::PreMulSum;
    call.factor = definition.factor;
  }
}

PreMulSum checkedPreMulSum(const void* scalar, ncclDataType_t datatype, ncclScalarResidence_t residence) {
  PreMulSum definition{checkedType(datatype), {}};
  if (scalar == nullptr) fail(Status::InvalidArgument, "scalar is NULL");
  if (numberOf(residence) == ncclScalarHostImmediate) {
    std::memcpy(&definition.factor.bits, scalar, elementBytes(definition.type));
  } else if (numberOf(residence) == ncclScalarDevice) {
    definition.factor.address = static_cast<const std::byte*>(scalar);
  } else {
    fail(Status::InvalidArgument, "there is no scalar residence {}", numberOf(residence));
  }
  return definition;
}

}  // namespace tutti::api
