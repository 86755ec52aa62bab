#include "plan/call.h"

#include <algorithm>

#include "base/error.h"

namespace tutti {

void poisonOutputs(std::span<const Call> calls, int rank, int ranks) {
  for (const Call& call : calls) {
    for (const PoisonRanges::Part& part : poisonRangesOf(call, rank, ranks).parts)
      std::fill_n(part.start, part.bytes, kPoison);
  }
}

const char* nameOf(Collective collective) {
  constexpr std::array kNames = {"AllReduce", "Reduce",    "ReduceScatter", "Broadcast", "AllGather",
                                 "AlltoAll",  "Gather",    "Scatter",       "Send",      "Recv",
                                 "Copy",      "PutSignal", "WaitSignal"};
  return kNames.at(static_cast<std::size_t>(collective));
}

std::string describe(const Shape& shape) {
  if (shape.collective == Collective::AllReduce && shape.bytes == 0) return "Barrier()";
  if (shape.collective == Collective::Local && shape.uneven) return "AlltoAllv()";
  std::string arguments = shape.op == ReduceOp::Copy
                              ? text("{} bytes", shape.bytes)
                              : text("count {}, type {}, op {}", shape.bytes / elementBytes(shape.type),
                                     nameOf(shape.type), nameOf(shape.op));
  switch (shape.collective) {
    case Collective::Reduce:
    case Collective::Broadcast:
    case Collective::Gather:
    case Collective::Scatter:
      arguments += text(", root {}", shape.peer);
      break;
    case Collective::WaitSignal:
      return text("WaitSignal({} from rank {})", shape.bytes, shape.peer);
    case Collective::PutSignal:
    case Collective::Send:
      arguments += text(" to rank {}", shape.peer);
      break;
    case Collective::Recv:
      arguments += text(" from rank {}", shape.peer);
      break;
    default:
      break;
  }
  return text("{}({})", shape.uneven ? "AlltoAllv" : nameOf(shape.collective), arguments);
}

Error mismatch(std::uint64_t number, int rank, const Shape& shape, int otherRank, Shape other) {
  if (other.isTransfer()) other.peer = static_cast<std::int16_t>(rank);  // A signature leaves it out.
  const auto side = [](int caller, const Shape& passed, const Shape& rival) {
    const bool explains = passed.zeroCounts > rival.zeroCounts;
    const char* reason = passed.isTransfer() || passed.zeroCounts >= kLabelled
                             ? " with another label (for a Kokkos View, other extents)"
                             : " after a call with a zero count";
    return text("rank {} called {}{}", caller, describe(passed), explains ? reason : "");
  };
  const std::string which = number == 0 ? "" : text("{} {}: ", shape.isTransfer() ? "transfer" : "collective", number);
  if (shape.signature() == other.signature()) {
    return {Status::InvalidUsage,
            text("{}rank {} got a message of another call from rank {}, so they disagreed on an earlier one", which,
                 rank, otherRank)};
  }
  return {Status::InvalidUsage, text("{}{} but {}", which, side(rank, shape, other), side(otherRank, other, shape))};
}

}  // namespace tutti
