#include "gpu/memory/arenas.h"

#include <algorithm>

#include "base/log.h"
#include "gpu/lifetime/deferred_freer.h"

namespace tutti::gpu {

// An arena takes whole blocks. If it shared one with the program's memory, a peer's late write could land there.
Arenas::Arenas(Station& station, std::span<Notice> notices, std::size_t bytes)
    : station_(&station),
      notices_(notices),
      addresses_(station.ranks()),
      use_{.deviceBytes = roundUp(bytes, kAllocationUnit)} {}

Arenas::Arenas(Station& station, std::span<Notice> notices, std::size_t bytes, std::size_t zeroedBytes)
    : Arenas(station, notices, bytes) {
  Memory arena = allocateOwn(zeroedBytes);
  try {
    exportOwn(std::move(arena));
  } catch (const Error& error) {
    fail(error.status(),
         "processes that share a GPU map each other's memory, but {}. TUTTI_GPU_PATH=paced goes through host memory",
         error.what());
  }
}

Arenas::Arenas(Station& station, std::span<std::byte> pages)
    : station_(&station), use_{.hostBytes = pages.size() / station.ranks(), .stagesThroughHost = true} {
  std::byte* first = station.site->pin(pages);
  for (int rank = 0; rank < station.ranks(); ++rank) addresses_.push_back(first + rank * use_.hostBytes);
}

std::optional<Arenas> Arenas::tryOnDevices(Station& station, std::span<Notice> notices, std::size_t bytes,
                                           std::size_t zeroedBytes, const Barrier& barrier) {
  if (!station.layout.peerAccessAllowed()) return std::nullopt;
  Arenas arenas(station, notices, bytes);
  const auto attempt = [&](const auto& step) {
    try {
      step();
    } catch (const Error& error) {
      log::info(log::Topic::Init, text("staging through host memory: {}", error.what()));
      notices[station.rank].cannotReachAll = true;
    }
  };
  const auto allReach = [&] {
    barrier();
    return std::none_of(notices.begin(), notices.end(),
                        [](const Notice& notice) { return notice.cannotReachAll.load(); });
  };
  Memory own = arenas.allocateOwn(zeroedBytes);
  attempt([&] {
    arenas.checkPeers();
    arenas.exportOwn(std::move(own));
  });
  own.reset();
  // A rank that sees a quicker one's failure to map only skips its own attempt, and meets the same barriers.
  if (allReach()) {
    attempt([&] {
      for (int rank = 0; rank < station.ranks(); ++rank) arenas.of(rank);
    });
  }
  if (allReach()) {
    arenas.tryWrites(bytes, barrier);
    arenas.use_.hasPeerAtomics = std::ranges::none_of(notices, &Notice::lacksAtomics);
    if (allReach()) return arenas;
  }
  for (int rank = 0; rank < station.ranks(); ++rank) {
    const bool held = rank == station.rank || !station.layout.sameProcess(rank, station.rank);
    if (held) station.site->drop(arenas.addresses_[rank]);
  }
  return std::nullopt;
}

Memory Arenas::allocateOwn(std::size_t zeroedBytes) {
  Memory arena = driver().allocate(use_.deviceBytes, zeroedBytes);
  addresses_[station_->rank] = notices_[station_->rank].address = station_->site->hold(arena);
  return arena;
}

void Arenas::exportOwn(Memory arena) {
  if (station_->layout.oneProcess()) return;
  notices_[station_->rank].exported = exportAllocation(arena.get(), use_.deviceBytes);
  // A peer still writes here as it takes what this rank sent before leaving.
  Custodian::get().keepWhile(std::move(arena), watchImporters(importersOf(station_->rank), *station_));
}

// tryWrites() reads in a later kernel, so it cannot find memory that is coherent only between kernels.
void Arenas::checkPeers() {
  for (int rank = 0; rank < station_->ranks(); ++rank) {
    const PeerFacts peer = driver().peerFacts(station_->layout[rank].gpu);
    if (!peer.coherent)
      fail(Status::DeviceError, "kernels on the GPU of rank {} would not see this rank's writes", rank);
    notices_[station_->rank].lacksAtomics |= !peer.nativeAtomics;
  }
}

// Some machines offer peer access and then lose the writes. Each rank writes a token at the end of every arena, where
// payload later goes, and looks for the others' in its own.
void Arenas::tryWrites(std::size_t arenaBytes, const Barrier& barrier) {
  Station& station = *station_;
  auto& tokens = station.ownSignals().tokens;
  auto* const tokensOnDevice = reinterpret_cast<std::byte*>(station.onDevice(tokens.data()));
  const std::size_t offset = arenaBytes - sizeof tokens;
  const OwnedStream stream = driver().createStream();
  const Event copied = driver().createEvent();
  const auto copyNow = [&](std::span<const Copy> copies) {
    station.stream = stream.get();
    station.launchCopies(copies);
    driver().record(stream.get(), copied, false);
    for (Waiter waiter(station.doorbells[station.rank], true); !driver().finished(copied); station.health.check()) {
      waiter.pause(std::chrono::microseconds(100));
    }
  };

  notices_[station.rank].token = tokens[0] = randomWord();
  std::vector<Copy> writes;
  for (std::byte* arena : addresses_)
    writes.push_back({tokensOnDevice, arena + offset + station.rank * sizeof tokens[0], sizeof tokens[0]});
  copyNow(writes);
  barrier();
  const Copy readBack{of(station.rank) + offset, tokensOnDevice, station.ranks() * sizeof tokens[0]};
  copyNow({&readBack, 1});
  for (int rank = 0; rank < station.ranks(); ++rank) {
    if (tokens[rank] == notices_[rank].token) continue;
    log::alert(
        text("writes from rank {} do not reach the GPU of rank {}; staging through host memory", rank, station.rank));
    notices_[station.rank].cannotReachAll = true;
    return;
  }
}

std::byte* Arenas::of(int rank) {
  std::byte*& address = addresses_[rank];
  if (address != nullptr) return address;
  const Layout& layout = station_->layout;
  if (!layout.sameProcess(rank, station_->rank)) {
    Memory mapping = listImporter(importAllocation(notices_[rank].exported), importersOf(rank), station_->rank);
    return address = station_->site->hold(std::move(mapping));
  }
  if (layout[rank].device != station_->device() && !driver().enablePeerAccess(layout[rank].device)) {
    fail(Status::DeviceError, "GPU {} has no peer access to GPU {}", station_->device(), layout[rank].device);
  }
  return address = notices_[rank].address;
}

}  // namespace tutti::gpu
