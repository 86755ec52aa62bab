#include "transport/plugin_channel.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/timeouts.h"

namespace tutti::cluster {
namespace {

// The newest is preferred, since the memory of an older one may have been freed just before its handle was dropped.
std::shared_ptr<PluginRegion> regionWith(std::span<const std::byte> data, const PluginRegions& regions) {
  for (std::size_t index = regions.size(); index-- > 0;) {
    if (std::shared_ptr<PluginRegion> region = regions[index].lock(); region && region->contains(data)) return region;
  }
  return nullptr;
}

}  // namespace

bool PluginChannel::prepare(MessageQueue& messages, const PluginRegions& regions) {
  const std::uint64_t before = prepared_;
  if (!isWaiting()) eagerAt_.reset();
  while (wholeMessages_ < messages.pending().size() && prepared_ - std::min(completed_, reported_) < kMostPieces &&
         prepareNext(messages.pending()[wholeMessages_], regions)) {
  }
  return prepared_ != before;
}

bool PluginChannel::prepareNext(const Message& message, const PluginRegions& regions) {
  const std::span whole(message.data, message.bytes);
  const bool isSmall = whole.size() <= kSmallBytes;
  const std::shared_ptr<PluginRegion> region = isSmall && !message.mayBeOnGpu ? nullptr : regionWith(whole, regions);
  Piece next;
  next.hasHeader = !preparedData_;
  next.isEager = connection_->sends && isSmall && !(region && region->onGpu);
  const std::size_t offset = preparedData_.value_or(0);
  if (!next.hasHeader || (isSmall && format_.joinsSmallMessages))
    next.data = whole.subspan(offset, std::min(format_.pieceBytes, whole.size() - offset));
  next.endsMessage = offset + next.data.size() == whole.size();

  if (next.hasHeader || (next.data.size() <= kSmallBytes && !(region && region->onGpu))) {
    placeInSlot(next);
  } else if (region) {
    next.region = region;
    next.memory = next.data;
  } else if (!placeInBounceBuffer(next)) {
    return false;
  }
  if (!connection_->sends) orderAfterCheck(next, message);
  if (connection_->sends && next.isCopied) {
    if (next.hasHeader) std::memcpy(next.memory.data(), &message.header, sizeof message.header);
    std::ranges::copy(next.data, next.memory.last(next.data.size()).begin());
  }
  preparedData_ = next.endsMessage ? std::nullopt : std::optional(offset + next.data.size());
  wholeMessages_ += next.endsMessage ? 1 : 0;
  piece(prepared_++) = std::move(next);
  return true;
}

void PluginChannel::orderAfterCheck(Piece& next, const Message& message) {
  if (next.memory.size() < format_.pieceBytes) next.awaitedReports = lastCallsSecondPiece_;
  const std::pair call(message.call->number, message.call->shape);
  if (std::exchange(lastCall_, call) != call) lastCallsSecondPiece_ = prepared_ + 1;
}

// A peer whose call differs may send more with its header than is expected. That must reach the check of the header,
// and not fail in the plug-in.
void PluginChannel::placeInSlot(Piece& next) {
  constexpr std::size_t kStride = roundUp(kSlotBytes, kFalseSharingBytes);
  if (!slots_) slots_ = std::make_shared<PluginRegion>(roundUp(kMostPieces * kStride, kPageBytes));
  const std::size_t bytes = !next.hasHeader      ? next.data.size()
                            : connection_->sends ? sizeof(MessageHeader) + next.data.size()
                                                 : kSlotBytes;
  next.region = slots_;
  next.memory = slots_->memory.subspan(prepared_ % kMostPieces * kStride, bytes);
  next.isCopied = true;
}

// They grow with the pieces, because a rank with many peers sends each of them only small ones.
bool PluginChannel::placeInBounceBuffer(Piece& next) {
  if (bouncesPrepared_ - bouncesReported_ == kBounceBuffers) return false;
  const std::size_t needed = std::max(kBounceBuffers * std::bit_ceil(next.data.size()), kPageBytes);
  if (!bounceBuffers_ || bounceBuffers_->memory.size() < needed)
    bounceBuffers_ = std::make_shared<PluginRegion>(needed);
  const std::size_t stride = bounceBuffers_->memory.size() / kBounceBuffers;
  next.region = bounceBuffers_;
  next.memory = bounceBuffers_->memory.subspan(bouncesPrepared_++ % kBounceBuffers * stride, next.data.size());
  next.isCopied = next.isBounced = true;
  return true;
}

std::shared_ptr<PluginRegion> PluginChannel::missingRegion() const {
  if (posted_ == prepared_) return nullptr;
  const std::shared_ptr<PluginRegion>& region = piece(posted_).region;
  return connection_->registrationOf(*region) ? nullptr : region;
}

bool PluginChannel::advance() {
  const std::uint64_t before = completed_;
  while (posted_ < prepared_ && posted_ - completed_ < format_.mostRequests && post(piece(posted_))) ++posted_;
  while (completed_ < posted_ && complete(piece(completed_))) ++completed_;
  return completed_ != before;
}

bool PluginChannel::post(Piece& next) {
  if (reported_ < next.awaitedReports) return false;
  const std::optional<void*> registration = connection_->registrationOf(*next.region);
  if (!registration) return false;
  PluginContext& context = connection_->context;
  next.request = connection_->sends ? context.send(connection_->comm(), next.memory, *registration)
                                    : context.receive(connection_->comm(), next.memory, *registration);
  return next.request != nullptr;
}

// On some GPUs, what a NIC has written may still be on its way until it is flushed.
bool PluginChannel::complete(Piece& oldest) {
  PluginContext& context = connection_->context;
  const std::optional<std::size_t> bytes = context.test(oldest.request);
  if (!bytes) return false;
  if (!oldest.isFlushing) oldest.arrivedBytes = *bytes;
  if (!connection_->sends && oldest.region->onGpu && format_.flushesGpuWrites &&
      !std::exchange(oldest.isFlushing, true)) {
    oldest.request = context.flush(connection_->comm(), oldest.memory,
                                   connection_->registrationOf(*oldest.region).value_or(nullptr));
    return oldest.request == nullptr || complete(oldest);
  }
  return true;
}

bool PluginChannel::report(MessageQueue& messages, bool isImpatient) {
  const std::uint64_t before = reported_;
  for (; reported_ < prepared_; ++reported_) {
    Piece& oldest = piece(reported_);
    if (reported_ < completed_) {
      if (!connection_->sends)
        deliver(oldest, oldest.memory.first(std::min(oldest.arrivedBytes, oldest.memory.size())), messages);
      eagerAt_.reset();
    } else if (const auto found = supplied_.find(reported_); found != supplied_.end() && oldest.isCopied) {
      deliver(oldest, std::as_bytes(std::span(found->second)), messages);
    } else if (!mayReportEarly(oldest, isImpatient)) {
      break;
    }
    if (oldest.isBounced) ++bouncesReported_;
    // The rank may end the registration as soon as its message is finished.
    if (reported_ < completed_) oldest.region.reset();
    if (!oldest.endsMessage) continue;
    --wholeMessages_;
    messages.finishOldest();
  }
  return reported_ != before;
}

// The rank polls for a moment first, since it would complete the send sooner than the background thread.
bool PluginChannel::mayReportEarly(const Piece& oldest, bool isImpatient) {
  if (!oldest.isEager) return false;
  if (!eagerAt_) eagerAt_ = Clock::now() + timeouts::kEagerSend;
  return isImpatient || Clock::now() >= *eagerAt_;
}

void PluginChannel::deliver(const Piece& oldest, std::span<const std::byte> arrived, MessageQueue& messages) {
  const std::size_t headerBytes = oldest.hasHeader ? sizeof(MessageHeader) : 0;
  if (oldest.hasHeader && arrived.size() >= headerBytes) {
    MessageHeader header;
    std::memcpy(static_cast<void*>(&header), arrived.data(), sizeof header);
    messages.checkOldest(header);
  }
  if (arrived.size() != headerBytes + oldest.data.size()) {
    fail(Status::SystemError, "the net plug-in delivered {} bytes where {} were expected", arrived.size(),
         headerBytes + oldest.data.size());
  }
  if (oldest.isCopied) std::ranges::copy(arrived.subspan(headerBytes), oldest.data.begin());
}

std::map<std::uint64_t, std::span<const std::byte>> PluginChannel::unconfirmed() const {
  std::map<std::uint64_t, std::span<const std::byte>> found;
  for (std::uint64_t number = completed_; number < reported_; ++number) found[number] = piece(number).memory;
  return found;
}

}  // namespace tutti::cluster
