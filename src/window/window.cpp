#include "window/window.h"

#include <algorithm>

namespace tutti::window {
namespace {

constexpr const char* kOffering = "register its buffer as a window";
constexpr const char* kExporting = "export its window's memory";
constexpr const char* kMapping = "map its peers' windows";

}  // namespace

// CPU and GPU ranks can be in one communicator, so both kinds make the same exchanges.
Window::Window(const Party& party, std::span<std::byte> buffer, FlatSpace& space)
    : own_(buffer), ranks_(party.layout.ranks()), near_(party.near) {
  const bool onGpu = party.place().onGpu;
  share::Reach reach(party.interruption);
  Offer own{};
  party.together(
      kOffering, [&] { own = onGpu ? offerOnGpu(party) : offerOnHost(party, reach); },
      ": allocate the buffer with ncclMemAlloc");
  // It opens first, since a peer may put as soon as its own registration has returned.
  opening_ = party.openToPuts(own_);
  const std::vector<Offer> offers = party.allGather(own);
  std::size_t mostSegments = 0;
  for (const Offer& offer : offers) {
    mostSegments = std::max(mostSegments, offer.segments);
    if (party.layout.hosts() > 1) atOwners_.emplace_back(const_cast<std::byte*>(offer.exposure.address), offer.bytes);
  }
  const std::span nearOffers = std::span(offers).subspan(near_.first, near_.size);
  party.together(kMapping,
                 [&] { onGpu ? reserveOnGpu(party, nearOffers, space) : mapOnHost(party, nearOffers, reach); });
  for (std::size_t index = 0; index < mostSegments; ++index) mapSegment(party, index);
}

Window::Offer Window::offerOnHost(const Party& party, share::Reach& reach) const {
  bool far = false;
  for (int rank = near_.first; near_.has(rank); ++rank) far |= !party.layout.sameProcess(rank, party.rank);
  const std::optional<share::Exposure> exposure = reach.expose(own_, far);
  if (!exposure) {
    fail(Status::InvalidArgument, "other processes cannot map this buffer: allocate a window with ncclMemAlloc");
  }
  return {*exposure, own_.size(), 0, 0};
}

void Window::mapOnHost(const Party& party, std::span<const Offer> offers, share::Reach& reach) {
  for (int rank = near_.first; const Offer& offer : offers) {
    auto* start = const_cast<std::byte*>(offer.exposure.address);
    if (!party.layout.sameProcess(rank, party.rank)) {
      const std::shared_ptr<std::byte>& segment = reach.segmentOf(rank, offer.exposure);
      start = segment.get() + offer.exposure.offset;
      keep(segment);
    }
    parts_.emplace_back(start, offer.bytes);
    ++rank;
  }
  head_ = std::make_shared<Head>();
}

// A program can map several allocations side by side, as PyTorch's expandable segments do.
Window::Offer Window::offerOnGpu(const Party& party) {
  const gpu::DeviceScope scope(party.place().device);
  std::byte* next = own_.data();
  while (next < own_.data() + own_.size()) {
    keep(gpu::driver().adoptVirtual(next));
    const gpu::Allocation segment = gpu::driver().inspect(next);
    if (segment.kind != gpu::MemoryKind::Virtual && segments_.empty()) {
      fail(Status::InvalidArgument,
           "a window must come from ncclMemAlloc, or from a cuMemCreate that asked for POSIX file descriptors");
    }
    if (segment.kind != gpu::MemoryKind::Virtual) {
      fail(Status::InvalidArgument, "the window's {} bytes go past the end of their allocation", own_.size());
    }
    segments_.push_back(segment);
    next = segment.base + segment.bytes;
  }
  const auto into = [&](const std::byte* address) { return static_cast<std::uint64_t>(address - segments_[0].base); };
  return {{own_.data(), {}, into(own_.data())}, own_.size(), segments_.size(), into(next)};
}

// Only whole allocations can be mapped, so each rank's are shifted until its window lines up with the others.
void Window::reserveOnGpu(const Party& party, std::span<const Offer> offers, FlatSpace& space) {
  const gpu::DeviceScope scope(party.place().device);
  std::size_t before = 0;
  std::size_t after = 0;
  for (int index = 0; const Offer& offer : offers) {
    if ((offer.exposure.offset - offers[0].exposure.offset) % gpu::kAllocationUnit != 0) {
      fail(Status::InvalidArgument, "the window starts {} bytes into its allocation on rank {}, but {} on rank {}",
           offers[0].exposure.offset, near_.first, offer.exposure.offset, near_.first + index);
    }
    before = std::max(before, offer.exposure.offset);
    after = std::max(after, offer.segmentsBytes - offer.exposure.offset);
    ++index;
  }
  const FlatSpace::Plot plot = space.take(roundUp(before + after, gpu::kAllocationUnit), near_.size);
  addresses_ = plot.start;
  for (int index = 0; const Offer& offer : offers) {
    parts_.emplace_back(plot.start.get() + index++ * plot.rowBytes + before, offer.bytes);
  }
  description_ = {nullptr, parts_[0].data(), party.rank - near_.first, party.rank,
                  static_cast<std::uint32_t>(plot.rowBytes / FlatSpace::kRowBytes)};
  head_ = space.publish(description_, ranks_, near_.size);
}

// Segments go one at a time because each takes a descriptor, and a window can have thousands.
void Window::mapSegment(const Party& party, std::size_t index) {
  FileDescriptor file;
  std::optional<share::Loan> loan;
  std::shared_ptr<share::Lender> lender;
  SegmentOffer own{};
  party.together(kExporting, [&] {
    if (index >= segments_.size()) return;
    const gpu::DeviceScope scope(party.place().device);
    const gpu::Allocation& segment = segments_[index];
    lender = share::Lender::get();
    reserveStandardDescriptors();
    file = gpu::driver().exportVirtual(segment.base);
    own = {lender->ticketFor(loan.emplace(std::span(&file, 1)).id()), segment.base - own_.data(), segment.bytes};
  });
  const std::vector<SegmentOffer> offers = party.allGather(own);
  party.together(kMapping, [&] {
    for (int rank = near_.first; near_.has(rank); ++rank) {
      const auto& [ticket, start, bytes] = offers[rank];
      if (bytes == 0) continue;
      const std::vector<FileDescriptor> theirs = share::borrow(ticket, party.interruption);
      if (theirs.empty()) fail(Status::RemoteError, "rank {} no longer has its window", rank);
      const gpu::DeviceScope scope(party.place().device);
      keep(gpu::driver().mapAt(of(rank).data() + start, theirs.front(), bytes));
    }
  });
}

}  // namespace tutti::window
