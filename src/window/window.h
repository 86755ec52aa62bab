// A buffer on every rank, of which each rank has its neighbours' mapped.
#pragma once

#include "share/ipc_cache.h"
#include "window/flat_space.h"
#include "window/team.h"

namespace tutti::window {

class Window {
 public:
  // All ranks make theirs together, and either all succeed or none does.
  Window(const WindowTeam& team, std::span<std::byte> buffer, FlatSpace& space);

  void* handle() const { return head_.get(); }
  const Head& head() const { return description_; }
  std::span<std::byte> own() const { return own_; }
  int ranks() const { return ranks_; }
  const LsaTeam& lsa() const { return lsa_; }
  // Where a neighbour's buffer is for this rank.
  std::span<std::byte> of(int rank) const { return parts_[rank - lsa_.first]; }
  // Where this rank's puts to any rank go: with several hosts, to an address in that rank's own process.
  std::span<std::byte> targetOf(int rank) const { return atOwners_.empty() ? of(rank) : atOwners_[rank]; }

  // A program may free a window's GPU memory without deregistering it, and get other memory at that address. A call
  // has time to ask about one allocation only, so a window of several does not count as intact either.
  bool isIntact() const { return segments_.size() == 1 && gpu::driver().inspect(own_.data()).id == segments_[0].id; }

  // Puts from other hosts land for as long as the result lives.
  std::shared_ptr<void> takeOpening() { return std::move(opening_); }

  // For as long as the window lasts.
  void keep(std::shared_ptr<void> resource) { kept_.push_back(std::move(resource)); }

 private:
  struct Offer {
    share::ExportedBuffer buffer;  // On a GPU its offset is into the first segment.
    std::uint64_t bytes;
    std::uint64_t segments;
    std::uint64_t segmentsBytes;
  };

  struct SegmentOffer {
    share::FdHandle file;
    std::int64_t start;  // From the window's, so the first one's can be negative.
    std::uint64_t bytes;
  };

  Offer offerOnHost(const WindowTeam& team, share::IpcCache& ipcCache) const;
  Offer offerOnGpu(const WindowTeam& team);
  void mapOnHost(const WindowTeam& team, std::span<const Offer> offers, share::IpcCache& ipcCache);
  void reserveOnGpu(const WindowTeam& team, std::span<const Offer> offers, FlatSpace& space);
  void mapSegment(const WindowTeam& team, std::size_t index);

  std::span<std::byte> own_;
  int ranks_;
  LsaTeam lsa_;
  std::vector<std::span<std::byte>> parts_;
  std::vector<std::span<std::byte>> atOwners_;
  std::vector<gpu::Allocation> segments_;  // That hold this rank's buffer, on a GPU.
  Head description_{};
  std::shared_ptr<void> head_;
  gpu::Memory addresses_;  // Outlives what is mapped there.
  std::vector<std::shared_ptr<void>> kept_;
  std::shared_ptr<void> opening_;
};

}  // namespace tutti::window
