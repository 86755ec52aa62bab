// The start of a communicator's shared memory: what its ranks tell each other apart from data.
#pragma once

#include <atomic>
#include <bit>
#include <memory>
#include <vector>

#include "base/carver.h"
#include "base/health.h"
#include "base/system.h"
#include "base/waiting.h"
#include "plan/call.h"
#include "plan/layout.h"

namespace tutti {

enum class Presence : std::uint32_t { Joining, Present, Left, Aborted, Died };

// What a rank has called. Only that rank writes it, save to note its death.
struct alignas(kFalseSharingBytes) RankRecord {
  static constexpr std::uint64_t kRecentCalls = 2048;
  using ShapeWords = std::array<std::uint64_t, 2>;

  Shape recentCall(std::uint64_t number) const {
    const auto& words = recent[number % kRecentCalls];
    return std::bit_cast<Shape>(
        ShapeWords{words[0].load(std::memory_order_acquire), words[1].load(std::memory_order_acquire)});
  }

  std::atomic<Presence> presence;
  std::atomic<bool> busy;  // Peers may be relying on work that it has begun.
  std::atomic<std::uint64_t> collectives;
  std::array<std::array<std::atomic<std::uint64_t>, 2>, kRecentCalls> recent;
};

struct TransferCounts {
  std::atomic<std::uint64_t> sends;
  std::atomic<std::uint64_t> receives;
};

struct CommonsRegion {
  struct alignas(kFalseSharingBytes) Notice {
    std::atomic<std::uint64_t> round;
    std::array<std::uint64_t, 2> words;  // By the round's parity: a rank may be one round ahead of its readers.
  };

  CommonsRegion(Carver& carver, int ranks);

  Health* health;
  std::span<Place> places;
  std::span<Doorbell> doorbells;
  std::span<RankRecord> records;
  std::span<Notice> notices;
  std::size_t transfersStride;
  std::span<TransferCounts> transfers;
  std::byte* rest;  // Where the executors' memory begins.
};

class Commons {
 public:
  Commons(std::shared_ptr<SharedMemory> memory, int rank, int ranks);

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(region_.records.size()); }
  const SharedMemory& memory() const { return *memory_; }
  Health& health() const { return *region_.health; }
  std::span<Place> places() const { return region_.places; }
  std::span<Doorbell> doorbells() const { return region_.doorbells; }
  std::shared_ptr<std::byte> executorMemory() const { return {memory_, region_.rest}; }

  RankRecord& record(int rank) const { return region_.records[rank]; }
  TransferCounts& transfers(int rank, int peer) const {
    return region_.transfers[rank * region_.transfersStride + peer];
  }
  std::uint64_t exchanges(int rank) const { return region_.notices[rank].round.load(); }

  void note(const Shape& shape) const {
    if (shape.isTransfer()) {
      TransferCounts& counts = transfers(rank_, shape.peer);
      increment(shape.collective == Collective::Send ? counts.sends : counts.receives);
    } else if (shape.isCollective()) {
      RankRecord& own = record(rank_);
      auto& entry = own.recent[own.collectives.load(std::memory_order_relaxed) % RankRecord::kRecentCalls];
      const auto words = std::bit_cast<RankRecord::ShapeWords>(shape);
      entry[0].store(words[0], std::memory_order_release);
      entry[1].store(words[1], std::memory_order_release);
      increment(own.collectives);
    }
  }

  // Gives every rank's word, once all have called. `cancelled` ends the wait with an error.
  std::vector<std::uint64_t> exchange(std::uint64_t word, const std::atomic<bool>& cancelled) const;
  // Makes this the communicator's failure unless it has one, and wakes every rank.
  void report(const Error& error) const;

 private:
  static void increment(std::atomic<std::uint64_t>& counter) {
    counter.store(counter.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  std::shared_ptr<SharedMemory> memory_;
  CommonsRegion region_;
  int rank_;
};

}  // namespace tutti
