#include "share/ipc_cache.h"

#include "base/error.h"
#include "share/heap.h"

namespace tutti::share {

std::optional<Exposure> Reach::expose(std::span<const std::byte> buffer, bool toOtherProcesses) {
  if (!toOtherProcesses || buffer.empty()) return Exposure{buffer.data(), {}, 0};
  const std::optional<Whereabouts> place = findInHeap(buffer);
  if (!place) return std::nullopt;
  if (!lender_) lender_ = Lender::get();
  return Exposure{buffer.data(), lender_->ticketFor(place->loan), place->offset};
}

// It keeps no descriptor, of which a rank with many peers would run out.
const std::shared_ptr<std::byte>& Reach::segmentOf(int owner, const Exposure& exposure) {
  if (const auto known = segments_.find(exposure.ticket.loan); known != segments_.end()) return known->second;
  const std::vector<FileDescriptor> files = borrow(exposure.ticket, interruption_);
  if (files.empty()) fail(Status::RemoteError, "rank {} no longer has the buffer that it passed", owner);
  return segments_.emplace(exposure.ticket.loan, SharedMemory::map(files).start).first->second;
}

}  // namespace tutti::share
