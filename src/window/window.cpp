#include "window/window.h"

#include <algorithm>

#include "share/heap.h"

namespace tutti::window {
namespace {

constexpr const char* kOffering = "register its buffer as a window";
constexpr const char* kMapping = "map its peers' windows";

}  // namespace

Window::Window(const Party& party, std::span<std::byte> buffer, FlatSpace& space)
    : own_(buffer), ranks_(party.layout.ranks()), near_(party.near) {
  party.place().onGpu ? joinOnGpu(party, space) : joinOnHost(party);
}

// It opens first, since a peer may put as soon as its own registration has returned.
std::vector<Window::Offer> Window::exchange(const Party& party, const Offer& own) {
  opening_ = party.openToPuts(own_);
  std::vector<Offer> offers = party.allGather(own);
  if (party.layout.hosts() == 1) return offers;
  for (const Offer& offer : offers) atOwners_.emplace_back(const_cast<std::byte*>(offer.exposure.address), offer.bytes);
  return offers;
}

void Window::joinOnHost(const Party& party) {
  share::Reach reach(party.interruption, 0);
  Offer own{{}, own_.size(), 0};
  party.together(kOffering, [&] {
    bool far = false;
    for (int rank = near_.first; near_.has(rank); ++rank) far |= !party.layout.sameProcess(rank, party.rank);
    if (far && !share::findInHeap(own_)) {
      const std::shared_ptr<share::Adoption> adoption = share::Adoption::of(own_);
      if (!adoption || share::wholePagesOf(own_).size() != own_.size()) {
        fail(Status::InvalidArgument,
             "a window between processes must come from ncclMemAlloc, or be whole pages of private memory");
      }
      keep(adoption);
    }
    const std::optional<share::Exposed> exposed = reach.expose(own_, far);
    if (!exposed)
      fail(Status::InvalidArgument,
           "a window must come from ncclMemAlloc while the process has a device or an io_uring open");
    own.exposure = exposed->exposure;
  });
  const std::vector<Offer> offers = exchange(party, own);
  party.together(kMapping, [&] {
    for (int rank = near_.first; near_.has(rank); ++rank) {
      const auto& [exposure, bytes, allocationBytes] = offers[rank];
      if (party.layout.sameProcess(rank, party.rank)) {
        parts_.emplace_back(const_cast<std::byte*>(exposure.address), bytes);
        continue;
      }
      const std::shared_ptr<std::byte>& segment = reach.segmentOf(rank, exposure);
      parts_.emplace_back(segment.get() + exposure.offset, bytes);
      keep(segment);
    }
    head_ = std::make_shared<Head>();
  });
}

void Window::joinOnGpu(const Party& party, FlatSpace& space) {
  const gpu::DeviceScope scope(party.place().device);
  FileDescriptor file;
  std::optional<share::Loan> loan;
  std::shared_ptr<share::Lender> lender;
  Offer own{{}, own_.size(), 0};
  party.together(kOffering, [&] {
    keep(gpu::driver().adoptVirtual(own_.data()));
    const gpu::Allocation allocation = gpu::driver().inspect(own_.data());
    if (allocation.kind != gpu::MemoryKind::Virtual) {
      fail(Status::InvalidArgument,
           "a window must come from ncclMemAlloc, or from a cuMemCreate that asked for POSIX file descriptors");
    }
    if (!share::contains({allocation.base, allocation.bytes}, own_)) {
      fail(Status::InvalidArgument, "the window's {} bytes go past the end of their allocation", own_.size());
    }
    file = gpu::driver().exportVirtual(allocation.base);
    lender = share::Lender::get();
    const auto offset = static_cast<std::uint64_t>(own_.data() - allocation.base);
    own.exposure = {own_.data(), lender->ticketFor(loan.emplace(file).id()), offset};
    own.allocationBytes = allocation.bytes;
    allocationId_ = allocation.id;
  });
  const std::vector<Offer> offers = exchange(party, own);
  party.together(kMapping, [&] { mapOnGpu(party, std::span(offers).subspan(near_.first, near_.size), space); });
}

// Only whole allocations can be mapped, so each is shifted until its window lines up with the others.
void Window::mapOnGpu(const Party& party, std::span<const Offer> offers, FlatSpace& space) {
  std::size_t before = 0;
  std::size_t after = 0;
  for (int index = 0; const Offer& offer : offers) {
    if ((offer.exposure.offset - offers[0].exposure.offset) % gpu::kAllocationUnit != 0) {
      fail(Status::InvalidArgument, "the window starts {} bytes into its allocation on rank {}, but {} on rank {}",
           offers[0].exposure.offset, near_.first, offer.exposure.offset, near_.first + index);
    }
    before = std::max(before, offer.exposure.offset);
    after = std::max(after, offer.allocationBytes - offer.exposure.offset);
    ++index;
  }
  const FlatSpace::Plot plot = space.take(roundUp(before + after, gpu::kAllocationUnit), near_.size);
  addresses_ = plot.start;
  for (int index = 0; const Offer& offer : offers) {
    const FileDescriptor file = share::borrow(offer.exposure.ticket, party.interruption);
    if (!file) fail(Status::RemoteError, "rank {} no longer has its window", near_.first + index);
    std::byte* start = plot.start.get() + index++ * plot.rowBytes + before;
    keep(gpu::driver().mapAt(start - offer.exposure.offset, file, offer.allocationBytes));
    parts_.emplace_back(start, offer.bytes);
  }
  description_ = {nullptr, parts_[0].data(), party.rank - near_.first, party.rank,
                  static_cast<std::uint32_t>(plot.rowBytes / FlatSpace::kRowBytes)};
  head_ = space.publish(description_);
}

}  // namespace tutti::window
