#include "api/arguments.h"

namespace tutti::api {

std::optional<Arguments> argumentsOf(const tuttiCall_t& call, cudaStream_t stream) {
  static_assert(static_cast<int>(Collective::AllReduce) == tuttiCallAllReduce &&
                static_cast<int>(Collective::Recv) == tuttiCallRecv);
  const int kind = numberOf(call.kind);
  if (kind < 0 || kind > tuttiCallBarrier) fail(Status::InvalidArgument, "there is no kind of call {}", kind);
  if (kind == tuttiCallBarrier) return std::nullopt;
  const bool hasPeer = kind != tuttiCallAllReduce && kind != tuttiCallReduceScatter && kind != tuttiCallAllGather &&
                       kind != tuttiCallAlltoAll;
  return Arguments{static_cast<Collective>(kind), call.sendbuff, call.recvbuff, call.count, call.datatype, stream,
                   hasPeer ? call.peer : 0,       call.op,       call.label};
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
