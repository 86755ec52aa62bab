#include "cluster/operation.h"

namespace tutti::cluster {
namespace {

constexpr std::size_t kMostHopsKept = 16384;
constexpr std::size_t kTransferDepth = 2;

}  // namespace

Depot::Depot(const Membership& member, const Rings& rings, Liaison liaison)
    : rank(member.rank),
      layout(member.layout),
      tree(layout.hostOfRank()),
      cuts(tree, layout.anyOnGpu()),
      routes(member, rings, std::move(liaison)) {}

std::size_t Depot::Hash::operator()(const Key& key) const {
  const auto words = std::bit_cast<std::array<std::uint64_t, 2>>(key.shape);
  return (words[0] * 31 + words[1]) * 31 + key.bytes;
}

std::shared_ptr<const Itinerary> Depot::itinerary(const Shape& shape, std::size_t bytes) {
  if (const auto found = itineraries_.find({shape, bytes}); found != itineraries_.end()) return found->second;
  if (hopsKept_ > kMostHopsKept) {
    itineraries_.clear();
    hopsKept_ = 0;
  }
  auto made = std::make_shared<const Itinerary>(itineraryFor(shape, bytes, rank, tree, cuts));
  for (const Leg& leg : made->legs) hopsKept_ += 1 + leg.sends.size() + leg.receives.size();
  return itineraries_[{shape, bytes}] = std::move(made);
}

std::byte* Depot::scratch(std::size_t bytes) {
  if (bytes > scratchBytes_) {
    scratchEnrolment_.reset();
    scratch_ = {};
    scratch_.resize(roundUp(bytes, 256 * kKiB) / sizeof(ScratchLine));
    // A GPU rank's pacing thread leaves it to UCX's own cache.
    if (!layout[rank].onGpu) scratchEnrolment_ = routes.enrol(std::as_writable_bytes(std::span(scratch_)));
    scratchBytes_ = std::span(scratch_).size_bytes();
  }
  return reinterpret_cast<std::byte*>(scratch_.data());
}

Passes::Passes(const Shape& shape, const Depot& depot, std::size_t windowBytes)
    : totalBytes(shape.bytes), chunkBytes(depot.cuts.chunkBytes(shape)), staged{} {
  if (windowBytes != 0 && shape.bytes != 0) staged = extentOf(shape, depot.rank, depot.layout.ranks());
  if (windowBytes != 0 && shape.isTransfer()) {
    chunkBytes = roundDown(std::min(4 * chunkBytes, windowBytes / kTransferDepth), depot.cuts.transferMessageBytes);
  }
  count = std::max<std::size_t>(1, divideUp(totalBytes, chunkBytes));
}

std::size_t Passes::stagingCount() const {
  return count *
         (divideUp(staged.inputBlocks, Staging::kMostBlocks) + divideUp(staged.outputBlocks, Staging::kMostBlocks));
}

void Journey::start(const Call& call, Depot& depot, std::span<std::byte> windows) {
  call_ = &call;
  depot_ = &depot;
  const Passes& passes = passes_.emplace(call.shape, depot, windows.size());
  last_ = depot.itinerary(call.shape, passes.bytesOf(passes.count - 1));
  whole_ = passes.count == 1 ? last_ : depot.itinerary(call.shape, passes.chunkBytes);
  const auto legs = static_cast<int>(last_->legs.size());
  depth_ = std::min<std::size_t>(passes.count, legs + 1);
  if (slots_.size() < depth_) slots_.resize(depth_);
  scratchStride_ = std::max(whole_->scratchBytes, last_->scratchBytes);
  // In an all-to-all in place, a peer's block can arrive before the one that lay there has left.
  copiesInput_ = call.shape.collective == Collective::AllToAll && call.input == call.output && windows.empty() &&
                 call.shape.bytes != 0;
  if (copiesInput_) scratchStride_ = depot.layout.ranks() * passes.bytesOf(0);
  scratch_ = scratchStride_ == 0 ? nullptr : depot.scratch(depth_ * scratchStride_);
  windows_ = windows.data();
  mayBeOnGpu_ = windows.empty() && depot.layout[depot.rank].onGpu;
  posting_ = completing_ = Pipeline(legs, passes.count);
  loaded_ = passes.staged.inputBlocks == 0 ? passes.count : 0;
  completed_ = retired_ = legsUnderWay_ = 0;
  blocksStaged_ = 0;
}

const Leg& Journey::legAt(const Pipeline& cursor) const {
  return (cursor.pass() + 1 == passes_->count ? last_ : whole_)->legs[cursor.stage()];
}

std::byte* Journey::window(std::size_t pass, Spot::Area area) const {
  const Extent& staged = passes_->staged;
  const std::size_t blocks =
      pass % depth_ * (staged.inputBlocks + staged.outputBlocks) + (area == Spot::Output ? staged.inputBlocks : 0);
  return windows_ + blocks * passes_->chunkBytes;
}

Operand Journey::locate(const Spot& spot, std::size_t pass) const {
  if (spot.area == Spot::Scratch) return {scratch_ + pass % depth_ * scratchStride_ + spot.offset, spot.wide};
  if (spot.area == Spot::Input && copiesInput_) {
    return {scratch_ + pass % depth_ * scratchStride_ + spot.block * passes_->bytesOf(0) + spot.offset, false};
  }
  if (windows_ != nullptr) return {window(pass, spot.area) + spot.block * passes_->chunkBytes + spot.offset, false};
  std::byte* buffer = spot.area == Spot::Input ? const_cast<std::byte*>(call_->input) : call_->output;
  return {buffer + spot.block * passes_->totalBytes + pass * passes_->chunkBytes + spot.offset, false};
}

bool Journey::advance() {
  for (bool moved = false;; moved = true) {
    if (canPost()) {
      post();
    } else if (legsUnderWay_ > 0 && slotOf(completing_.pass()).outstanding == 0) {
      complete();
    } else {
      return moved;
    }
  }
}

bool Journey::canPost() {
  if (posting_.done()) return false;
  const std::size_t pass = posting_.pass();
  return posting_.stage() == 0 ? pass < loaded_ && pass < retired_ + depth_ : slotOf(pass).legsDone == posting_.stage();
}

void Journey::post() {
  const std::size_t pass = posting_.pass();
  Slot& slot = slotOf(pass);
  if (posting_.stage() == 0) {
    slot.legsDone = 0;
    for (int block = 0; copiesInput_ && block < depot_->layout.ranks(); ++block) {
      std::copy_n(locate({.area = Spot::Output, .block = block}, pass).address, passes_->bytesOf(pass),
                  locate({.area = Spot::Input, .block = block}, pass).address);
    }
    if (call_->shape.op == ReduceOp::PreMulSum) slot.factors.assign(depot_->tree.mostChildren(0), call_->factor.bits);
  }
  const Leg& leg = legAt(posting_);
  const Envelope envelope = Envelope::of(*call_);
  for (const Hop& hop : leg.sends) {
    depot_->routes.outTo(hop.peer, call_->shape)
        .add({call_, envelope, locate(hop.spot, pass).address, hop.bytes, mayBeOnGpu_, &slot.outstanding,
              pass + 2 >= passes_->count});
  }
  for (const Hop& hop : leg.receives) {
    ScalarBits* factor = hop.factor < 0 ? nullptr : &slot.factors[hop.factor];
    depot_->routes.inFrom(hop.peer, call_->shape)
        .add({call_, {}, locate(hop.spot, pass).address, hop.bytes, mayBeOnGpu_, &slot.outstanding, false, factor});
  }
  posting_.next();
  ++legsUnderWay_;
}

void Journey::complete() {
  const std::size_t pass = completing_.pass();
  Slot& slot = slotOf(pass);
  std::vector<Operand>& sources = depot_->operands;
  for (const Fold& step : legAt(completing_).folds) {
    sources.clear();
    for (const Spot& source : step.sources) sources.push_back(locate(source, pass));
    fold({call_->shape.type, step.op, sources, locate(step.destination, pass), step.elements, slot.factors.data(),
          depot_->tree.ranks()});
  }
  if (++slot.legsDone == std::ssize(last_->legs)) {
    ++completed_;
    if (passes_->staged.outputBlocks == 0) ++retired_;
  }
  completing_.next();
  --legsUnderWay_;
}

std::optional<Staging> Journey::nextStaging() {
  const Passes& passes = *passes_;
  const bool canLoad = loaded_ < std::min(passes.count, retired_ + depth_);
  if (!canLoad && retired_ == completed_) return std::nullopt;
  if (blocksStaged_ == 0) stagesInput_ = canLoad;
  const std::size_t pass = stagesInput_ ? loaded_ : retired_;
  std::byte* staged = window(pass, stagesInput_ ? Spot::Input : Spot::Output) + blocksStaged_ * passes.chunkBytes;
  const std::size_t offset = blocksStaged_ * passes.totalBytes + pass * passes.chunkBytes;
  const int blocks = std::min(Staging::kMostBlocks,
                              (stagesInput_ ? passes.staged.inputBlocks : passes.staged.outputBlocks) - blocksStaged_);
  if (stagesInput_)
    return Staging{call_->input + offset, staged, passes.totalBytes, passes.chunkBytes, passes.bytesOf(pass), blocks};
  return Staging{staged, call_->output + offset, passes.chunkBytes, passes.totalBytes, passes.bytesOf(pass), blocks};
}

void Journey::finishStaging() {
  blocksStaged_ += Staging::kMostBlocks;
  if (blocksStaged_ < (stagesInput_ ? passes_->staged.inputBlocks : passes_->staged.outputBlocks)) return;
  blocksStaged_ = 0;
  ++(stagesInput_ ? loaded_ : retired_);
}

}  // namespace tutti::cluster
