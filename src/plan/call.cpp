#include "plan/call.h"

#include "base/text.h"

namespace tutti {

const char* nameOf(Collective collective) {
  constexpr std::array kNames = {"AllReduce", "Reduce",  "ReduceScatter", "Broadcast", "AllGather", "AlltoAll",
                                 "Gather",    "Scatter", "Send",          "Recv",      "Copy"};
  return kNames.at(static_cast<std::size_t>(collective));
}

std::string describe(const Shape& shape) {
  if (shape.collective == Collective::AllReduce && shape.bytes == 0) return "Barrier()";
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

std::string describeMismatch(int rank, const Shape& shape, int otherRank, const Shape& other) {
  Shape theirs = other;
  if (theirs.isTransfer()) theirs.peer = rank;  // A signature leaves it out.
  return text("rank {} called {} but rank {} called {}", rank, describe(shape), otherRank, describe(theirs));
}

}  // namespace tutti
