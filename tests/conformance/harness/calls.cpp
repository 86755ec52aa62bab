#include "calls.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <map>

namespace conformance {
namespace {

// Beyond this count there are no NaNs, so that a result can be compared with memcmp.
constexpr size_t kAwkwardLimit = 1 << 16;

// Fills a range whose first period is already there.
void repeatPeriod(std::byte* data, size_t count, size_t width) {
  for (size_t done = kPeriod; done < count;) {
    const size_t more = std::min({done, count - done, 64 * kPeriod});
    std::memcpy(data + done * width, data, more * width);
    done += more;
  }
}

}  // namespace

std::vector<Kind> allCollectives() {
  std::vector<Kind> kinds(static_cast<size_t>(Kind::Message));
  for (size_t kind = 0; kind < kinds.size(); ++kind) kinds[kind] = static_cast<Kind>(kind);
  return kinds;
}

bool reduces(Kind kind) { return kind <= Kind::ReduceScatterv; }

bool hasBlocks(Kind kind) {
  return kind == Kind::ReduceScatter || kind == Kind::ReduceScatterv || (kind >= Kind::AllGather && kind < Kind::Shift);
}

bool isUneven(Kind kind) { return kind == Kind::AlltoAllv || kind == Kind::AllGatherv || kind == Kind::ReduceScatterv; }

BufferOfEachRank resultsOf(const Call& call) {
  std::vector<std::vector<std::byte>> results;
  results.reserve(call.members.size());
  for (int rank = 0; rank < std::ssize(call.members); ++rank) {
    const Part part(call, rank, static_cast<int>(call.members.size()));
    part.writeResult(results.emplace_back(part.recvLength() * widthOf(call.type), std::byte{kUntouched}).data());
  }
  return std::make_shared<const decltype(results)>(std::move(results));
}

std::string describe(const Call& call) {
  constexpr std::array kNames = {"AllReduce", "Reduce",  "Scan",      "Exscan",     "ReduceScatter", "ReduceScatterv",
                                 "Broadcast", "Bcast",   "AllGather", "AllGatherv", "AlltoAll",      "AlltoAllv",
                                 "Gather",    "Scatter", "Shift",     "Message",    "Barrier"};
  std::string text = kNames.at(static_cast<size_t>(call.kind));
  if (call.kind == Kind::Barrier) return text;
  text.append(call.withConfig ? "(config) " : " ").append(nameOf(call.type));
  if (reduces(call.kind)) text.append(" ").append(nameOf(call.op));
  text.append(isUneven(call.kind) ? " count<=" : " count=").append(std::to_string(call.count));
  text.append(call.kind == Kind::Shift ? " by=" : " root=").append(std::to_string(call.root));
  if (call.kind == Kind::Message) text.append(" to=").append(std::to_string(call.peer));
  if (call.inPlace) text += " in-place";
  if (call.outOfPlaceRanks != 0) text += " outOfPlaceRanks=" + std::to_string(call.outOfPlaceRanks);
  if (call.misaligned) text += " misaligned";
  if (call.reuse == Reuse::ReadsOutput) text += " from the last call's output";
  if (call.reuse == Reuse::OverwritesInput) text += " over the last call's input";
  if (call.round != 0) text.append(" round=").append(std::to_string(call.round));
  return text;
}

Part::Part(const Call& call, int rank, int size) : call_(call), rank_(rank), size_(size) {
  if (isUneven(call.kind)) {
    planUneven();
  } else {
    planEven();
  }
  for (const Piece& piece : pieces_) recvLength_ = std::max(recvLength_, piece.at + piece.count);
  const bool hasInPlaceForm = call.kind != Kind::AlltoAllv && call.kind < Kind::Shift;
  const bool wantsInPlace = call.inPlace && (call.outOfPlaceRanks >> rank % 64 & 1) == 0;
  inPlace_ = (wantsInPlace || call.kind == Kind::Bcast) && hasInPlaceForm && sendLength_ > 0 && recvLength_ > 0;
}

void Part::planEven() {
  const size_t count = call_.count;
  const size_t own = rank_ * count;
  const Kind kind = call_.kind;
  const bool isRoot = rank_ == call_.root;
  sendLength_ = count;
  if (kind == Kind::AllReduce || (kind == Kind::Reduce && isRoot) || (isScan(kind) && ranksReduced() > 0)) {
    pieces_ = {{0, count, std::nullopt, 0}};
  } else if (kind == Kind::ReduceScatter) {
    sendLength_ = size_ * count;
    recvStart_ = own;
    pieces_ = {{0, count, std::nullopt, own}};
  } else if (kind == Kind::Broadcast || kind == Kind::Bcast) {
    sendLength_ = isRoot ? count : 0;
    pieces_ = {{0, count, call_.root, 0}};
  } else if (kind == Kind::AllGather || (kind == Kind::Gather && isRoot)) {
    sendStart_ = own;
    for (int peer = 0; peer < size_; ++peer) pieces_.push_back({peer * count, count, peer, 0});
  } else if (kind == Kind::AlltoAll) {
    sendLength_ = size_ * count;
    for (int peer = 0; peer < size_; ++peer) pieces_.push_back({peer * count, count, peer, own});
  } else if (kind == Kind::Scatter) {
    sendLength_ = isRoot ? size_ * count : 0;
    recvStart_ = own;
    pieces_ = {{0, count, call_.root, own}};
  } else if (kind == Kind::Shift) {
    sendsTo_ = (rank_ + call_.root) % size_;
    pieces_ = {{0, count, (rank_ + size_ - call_.root) % size_, 0}};
  } else if (kind == Kind::Message) {
    sendLength_ = isRoot ? count : 0;
    if (isRoot) sendsTo_ = call_.peer;
    if (rank_ == call_.peer) pieces_ = {{0, count, call_.root, 0}};
  }
}

void Part::planUneven() {
  const Blocks sent = blocksOf(rank_, true);
  const Blocks received = blocksOf(rank_, false);
  if (call_.kind == Kind::ReduceScatterv) {
    sendLength_ = sent.length;
    recvStart_ = sent.starts[rank_];
    pieces_ = {{0, sent.counts[rank_], std::nullopt, recvStart_}};
    return;
  }
  const bool allToAll = call_.kind == Kind::AlltoAllv;
  sendLength_ = allToAll ? sent.length : received.counts[rank_];
  sendStart_ = allToAll ? 0 : received.starts[rank_];
  for (int peer = 0; peer < size_; ++peer) {
    const size_t from = allToAll ? blocksOf(peer, true).starts[rank_] : 0;
    pieces_.push_back({received.starts[peer], received.counts[peer], peer, from});
  }
}

// A quarter of the blocks are empty. Unless packed, they lie in reverse order with gaps between them.
Part::Blocks Part::blocksOf(int rank, bool ofSend) const {
  Blocks blocks{std::vector<size_t>(size_), std::vector<size_t>(size_)};
  for (int i = 0; i < size_; ++i) {
    const int peer = packed() ? i : size_ - 1 - i;
    const int pair = ofSend ? rank * size_ + peer : peer * size_ + rank;
    const uint64_t random = mix(call_.seed, call_.kind == Kind::AlltoAllv ? pair : peer);
    blocks.counts[peer] = random % 4 == 0 ? 0 : random % 4 == 1 ? call_.count : (random >> 8) % (call_.count + 1);
    blocks.starts[peer] = blocks.length + (packed() || call_.count == 0 ? 0 : 3);
    blocks.length = blocks.starts[peer] + blocks.counts[peer];
  }
  return blocks;
}

size_t Part::misalignment(bool ofSend) const {
  return call_.misaligned ? mix(call_.seed, 1000 + 2 * rank_ + (ofSend && !inPlace_ ? 1 : 0)) % 16 : 0;
}

Bits Part::inputAt(int rank, size_t position) const {
  if (call_.inputs) {
    Bits value = 0;
    std::memcpy(&value, &call_.inputs->at(rank).at(position * widthOf(call_.type)), widthOf(call_.type));
    return value;
  }
  const uint64_t element = mix(mix(call_.seed, call_.round), position % kPeriod);
  const uint64_t random = mix(element, rank);
  const bool awkward = element % 8 == 0 && (!reduces(call_.kind) || call_.count <= kAwkwardLimit);
  return awkward ? awkwardValue(call_.type, random) : ordinaryValue(call_.type, random);
}

Bits Part::scalarOf(int rank) const {
  return ordinaryValue(call_.type, mix(call_.seed + (call_.op == Op::PreMulDevice ? call_.round : 0), 2000 + rank));
}

void Part::writeInput(std::byte* send) const {
  const size_t width = widthOf(call_.type);
  for (size_t i = 0; i < std::min(sendLength_, kPeriod); ++i) {
    const Bits value = inputAt(rank_, i);
    std::memcpy(send + i * width, &value, width);
  }
  repeatPeriod(send, sendLength_, width);
}

void Part::writeScalar(std::byte* scalar) const {
  const Bits value = scalarOf(rank_);
  std::memcpy(scalar, &value, widthOf(call_.type));
}

void Part::writeResult(std::byte* recv) const {
  const size_t width = widthOf(call_.type);
  const int ranks = ranksReduced();
  std::vector<Bits> values(ranks);
  std::vector<Bits> scalars(ranks);
  for (int rank = 0; rank < ranks; ++rank) scalars[rank] = scalarOf(rank);
  // A scan has the bits of one host wherever its ranks are, as if all were the job's rank 0.
  const std::vector<int> members = isScan(call_.kind) ? std::vector<int>(ranks) : call_.members;
  const auto reducedAt = [&](size_t position) {
    for (int rank = 0; rank < ranks; ++rank) values[rank] = inputAt(rank, position);
    return reduce(call_.type, call_.op, values, scalars, members);
  };
  for (const Piece& piece : pieces_) {
    for (size_t i = 0; i < (call_.inputs ? piece.count : std::min(piece.count, kPeriod)); ++i) {
      const Bits value = piece.source ? inputAt(*piece.source, piece.from + i) : reducedAt(piece.from + i);
      std::memcpy(recv + (piece.at + i) * width, &value, width);
    }
    if (!call_.inputs) repeatPeriod(recv + piece.at * width, piece.count, width);
  }
}

ncclResult_t Part::issue(const void* send, void* recv, void* deviceScalar, ncclComm_t comm, cudaStream_t stream,
                         Half half) const {
  if (sendLength_ == 0) send = nullptr;
  if (recvLength_ == 0) recv = nullptr;
  if (isTransfer(call_.kind)) return issueMessages(send, recv, comm, stream, half);
  if (half == Half::Receives) return ncclSuccess;
  if (!reduces(call_.kind) || !isPreMul(call_.op))
    return issueCollective(send, recv, builtInOp(call_.op), comm, stream);

  // The host scalar has exactly one element's room, and both it and the operator are gone before a group ends.
  std::vector<std::byte> hostScalar(widthOf(call_.type));
  writeScalar(hostScalar.data());
  const bool onHost = call_.op == Op::PreMulHost;
  ncclRedOp_t op = ncclSum;
  ncclResult_t result = ncclRedOpCreatePreMulSum(&op, onHost ? hostScalar.data() : deviceScalar, call_.type,
                                                 onHost ? ncclScalarHostImmediate : ncclScalarDevice, comm);
  hostScalar.front() = ~hostScalar.front();
  if (result == ncclSuccess) result = issueCollective(send, recv, op, comm, stream);
  return result == ncclSuccess ? ncclRedOpDestroy(op, comm) : result;
}

ncclResult_t Part::issueCollective(const void* send, void* recv, ncclRedOp_t op, ncclComm_t comm,
                                   cudaStream_t stream) const {
  const size_t count = call_.count;
  const ncclDataType_t type = call_.type;
  const int root = call_.root;
  ncclCollConfig_t hints = NCCL_COLLCONFIG_INITIALIZER;
  hints.maxCTAs = 4;
  const ncclCollConfig_t* config = call_.seed % 3 == 0 ? nullptr : &hints;
  const Blocks sent = isUneven(call_.kind) ? blocksOf(rank_, true) : Blocks{};
  const Blocks received = isUneven(call_.kind) ? blocksOf(rank_, false) : Blocks{};

#define EITHER_FORM(name, ...)                                                    \
  (call_.withConfig ? name##Config(send, recv, __VA_ARGS__, comm, stream, config) \
                    : name(send, recv, __VA_ARGS__, comm, stream))
  switch (call_.kind) {
    case Kind::AllReduce:
      return EITHER_FORM(ncclAllReduce, count, type, op);
    case Kind::Reduce:
      return EITHER_FORM(ncclReduce, count, type, op, root);
    case Kind::ReduceScatter:
      return EITHER_FORM(ncclReduceScatter, count, type, op);
    case Kind::Broadcast:
      return EITHER_FORM(ncclBroadcast, count, type, root);
    case Kind::AllGather:
      return EITHER_FORM(ncclAllGather, count, type);
    case Kind::AlltoAll:
      return EITHER_FORM(ncclAlltoAll, count, type);
    case Kind::Gather:
      return EITHER_FORM(ncclGather, count, type, root);
    case Kind::Scatter:
      return EITHER_FORM(ncclScatter, count, type, root);
    case Kind::Scan:
      return tuttiScan(send, recv, count, type, op, comm, stream);
    case Kind::Exscan:
      return tuttiExscan(send, recv, count, type, op, comm, stream);
    case Kind::Bcast:
      return ncclBcast(recv, count, type, root, comm, stream);
    case Kind::ReduceScatterv:
      return tuttiReduceScatterv(send, recv, sent.counts.data(), sent.displacements(packed()), type, op, comm, stream);
    case Kind::AllGatherv:
      return tuttiAllGatherv(send, recv, received.counts.data(), received.displacements(packed()), type, comm, stream);
    case Kind::AlltoAllv:
      return tuttiAlltoAllv(send, sent.counts.data(), sent.displacements(packed()), recv, received.counts.data(),
                            received.displacements(packed()), type, comm, stream);
    default:
      return tuttiBarrier(comm, stream);
  }
#undef EITHER_FORM
}

ncclResult_t Part::issueMessages(const void* send, void* recv, ncclComm_t comm, cudaStream_t stream, Half half) const {
  const bool sends = sendsTo_ && half != Half::Receives;
  const bool receives = !pieces_.empty() && half != Half::Sends;
  ncclResult_t result = sends && receives ? ncclGroupStart() : ncclSuccess;
  if (result == ncclSuccess && sends) result = ncclSend(send, call_.count, call_.type, *sendsTo_, comm, stream);
  if (result == ncclSuccess && receives) {
    result = ncclRecv(recv, call_.count, call_.type, *pieces_.front().source, comm, stream);
  }
  return sends && receives ? ncclGroupEnd() : result;
}

std::vector<tuttiCall_t> Part::descriptions(const void* send, void* recv) const {
  const auto as = [&](tuttiCallKind_t kind, int peer) {
    return tuttiCall_t{kind,
                       sendLength_ == 0 ? nullptr : send,
                       recvLength_ == 0 ? nullptr : recv,
                       call_.count,
                       call_.type,
                       builtInOp(call_.op),
                       peer,
                       0};
  };
  if (isTransfer(call_.kind)) {
    std::vector<tuttiCall_t> transfers;
    if (sendsTo_) transfers.push_back(as(tuttiCallSend, *sendsTo_));
    if (!pieces_.empty()) transfers.push_back(as(tuttiCallRecv, pieces_.front().source.value_or(0)));
    return transfers;
  }
  const std::map<Kind, tuttiCallKind_t> kinds = {{Kind::AllReduce, tuttiCallAllReduce},
                                                 {Kind::Reduce, tuttiCallReduce},
                                                 {Kind::Scan, tuttiCallScan},
                                                 {Kind::Exscan, tuttiCallExscan},
                                                 {Kind::ReduceScatter, tuttiCallReduceScatter},
                                                 {Kind::Broadcast, tuttiCallBroadcast},
                                                 {Kind::Bcast, tuttiCallBroadcast},
                                                 {Kind::AllGather, tuttiCallAllGather},
                                                 {Kind::AlltoAll, tuttiCallAlltoAll},
                                                 {Kind::Gather, tuttiCallGather},
                                                 {Kind::Scatter, tuttiCallScatter},
                                                 {Kind::Barrier, tuttiCallBarrier}};
  return {as(kinds.at(call_.kind), call_.root)};
}

ncclRedOp_t builtInOp(Op op) {
  if (op == Op::And) return tuttiBitAnd;
  if (op == Op::Or) return tuttiBitOr;
  if (op == Op::Xor) return tuttiBitXor;
  return op == Op::Prod  ? ncclProd
         : op == Op::Max ? ncclMax
         : op == Op::Min ? ncclMin
         : op == Op::Avg ? ncclAvg
                         : ncclSum;
}

std::string firstDifference(const std::byte* got, const std::byte* expected, size_t count, ncclDataType_t type,
                            bool anyNan, size_t origin) {
  const size_t width = widthOf(type);
  if (count == 0 || std::memcmp(got, expected, count * width) == 0) return {};
  std::array<char, 128> first{};
  size_t wrong = 0;
  for (size_t i = 0; i < count; ++i) {
    Bits a = 0;
    Bits b = 0;
    std::memcpy(&a, got + i * width, width);
    std::memcpy(&b, expected + i * width, width);
    if (a == b || (anyNan && isNan(type, a) && isNan(type, b)) || wrong++ > 0) continue;
    std::snprintf(first.data(), first.size(), "[%ld] is 0x%lx, expected 0x%lx", static_cast<int64_t>(i - origin), a, b);
  }
  return wrong == 0 ? "" : first.data() + (" (" + std::to_string(wrong)) + " wrong)";
}

}  // namespace conformance
