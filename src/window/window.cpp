#include "window/window.h"

#include <algorithm>

namespace tutti::window {
namespace {

constexpr const char* kOffering = "register its buffer as a window";
constexpr const char* kExporting = "export its window's memory";
constexpr const char* kMapping = "map its peers' windows";

}  // namespace

// CPU and GPU ranks can be in one communicator, so both kinds make the same exchanges.
Window::Window(const WindowTeam& team, std::span<std::byte> buffer, FlatSpace& space)
    : own_(buffer), ranks_(team.layout.ranks()), lsa_(team.lsa) {
  const bool onGpu = team.peerInfo().onGpu;
  share::IpcCache ipcCache(team.interruption);
  Offer own{};
  team.together(
      kOffering, [&] { own = onGpu ? offerOnGpu(team) : offerOnHost(team, ipcCache); },
      ": allocate the buffer with ncclMemAlloc");
  // It opens first, since a peer may put as soon as its own registration has returned.
  opening_ = team.openToPuts(own_);
  const std::vector<Offer> offers = team.allGather(own);
  std::size_t mostSegments = 0;
  for (const Offer& offer : offers) {
    mostSegments = std::max(mostSegments, offer.segments);
    if (team.layout.hosts() > 1) atOwners_.emplace_back(const_cast<std::byte*>(offer.buffer.address), offer.bytes);
  }
  const std::span nearOffers = std::span(offers).subspan(lsa_.first, lsa_.size);
  team.together(kMapping,
                [&] { onGpu ? reserveOnGpu(team, nearOffers, space) : mapOnHost(team, nearOffers, ipcCache); });
  for (std::size_t index = 0; index < mostSegments; ++index) mapSegment(team, index);
}

Window::Offer Window::offerOnHost(const WindowTeam& team, share::IpcCache& ipcCache) const {
  bool far = false;
  for (int rank = lsa_.first; lsa_.has(rank); ++rank) far |= !team.layout.sameProcess(rank, team.rank);
  const std::optional<share::ExportedBuffer> buffer = ipcCache.exportBuffer(own_, far);
  if (!buffer) {
    fail(Status::InvalidArgument, "other processes cannot map this buffer: allocate a window with ncclMemAlloc");
  }
  return {*buffer, own_.size(), 0, 0};
}

void Window::mapOnHost(const WindowTeam& team, std::span<const Offer> offers, share::IpcCache& ipcCache) {
  for (int rank = lsa_.first; const Offer& offer : offers) {
    auto* start = const_cast<std::byte*>(offer.buffer.address);
    if (!team.layout.sameProcess(rank, team.rank)) {
      const std::shared_ptr<std::byte>& segment = ipcCache.segmentOf(rank, offer.buffer);
      start = segment.get() + offer.buffer.offset;
      keep(segment);
    }
    parts_.emplace_back(start, offer.bytes);
    ++rank;
  }
  head_ = std::make_shared<Head>();
}

// A program can map several allocations side by side, as PyTorch's expandable segments do.
Window::Offer Window::offerOnGpu(const WindowTeam& team) {
  const gpu::DeviceScope scope(team.peerInfo().device);
  std::byte* next = own_.data();
  while (next < own_.data() + own_.size()) {
    keep(gpu::driver().trackVirtual(next));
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
void Window::reserveOnGpu(const WindowTeam& team, std::span<const Offer> offers, FlatSpace& space) {
  const gpu::DeviceScope scope(team.peerInfo().device);
  std::size_t before = 0;
  std::size_t after = 0;
  for (int index = 0; const Offer& offer : offers) {
    if ((offer.buffer.offset - offers[0].buffer.offset) % gpu::kAllocationUnit != 0) {
      fail(Status::InvalidArgument, "the window starts {} bytes into its allocation on rank {}, but {} on rank {}",
           offers[0].buffer.offset, lsa_.first, offer.buffer.offset, lsa_.first + index);
    }
    before = std::max(before, offer.buffer.offset);
    after = std::max(after, offer.segmentsBytes - offer.buffer.offset);
    ++index;
  }
  const FlatSpace::Plot plot = space.take(roundUp(before + after, gpu::kAllocationUnit), lsa_.size);
  addresses_ = plot.start;
  for (int index = 0; const Offer& offer : offers) {
    parts_.emplace_back(plot.start.get() + index++ * plot.rowBytes + before, offer.bytes);
  }
  description_ = {nullptr, parts_[0].data(), team.rank - lsa_.first, team.rank,
                  static_cast<std::uint32_t>(plot.rowBytes / FlatSpace::kRowBytes)};
  head_ = space.publish(description_, ranks_, lsa_.size);
}

// Segments go one at a time because each takes a descriptor, and a window can have thousands.
void Window::mapSegment(const WindowTeam& team, std::size_t index) {
  FileDescriptor file;
  std::optional<share::FdOffer> offered;
  std::shared_ptr<share::FdServer> fdServer;
  SegmentOffer own{};
  team.together(kExporting, [&] {
    if (index >= segments_.size()) return;
    const gpu::DeviceScope scope(team.peerInfo().device);
    const gpu::Allocation& segment = segments_[index];
    fdServer = share::FdServer::get();
    reserveStandardDescriptors();
    file = gpu::driver().exportVirtual(segment.base);
    own = {fdServer->handleOf(offered.emplace(std::span(&file, 1))), segment.base - own_.data(), segment.bytes};
  });
  const std::vector<SegmentOffer> offers = team.allGather(own);
  team.together(kMapping, [&] {
    for (int rank = lsa_.first; lsa_.has(rank); ++rank) {
      const auto& [handle, start, bytes] = offers[rank];
      if (bytes == 0) continue;
      const std::vector<FileDescriptor> theirs = share::fetchFiles(handle, rank, team.interruption);
      const gpu::DeviceScope scope(team.peerInfo().device);
      keep(gpu::driver().mapAt(of(rank).data() + start, theirs.front(), bytes));
    }
  });
}

}  // namespace tutti::window
