// Memory for packed Views. None is freed while the pool lives, because Kokkos then waits for the whole device, which
// may be waiting for a peer. Instead blocks of all sizes are cut from a few chunks, and reused.
#pragma once

#include <Kokkos_Core.hpp>
#include <algorithm>
#include <list>
#include <memory>
#include <vector>

namespace tutti::kokkos::detail {

class ScratchPool {
  class Chunk {
   public:
    template <class MemorySpace>
    Chunk(const MemorySpace& space, std::size_t bytes)
        : data_(static_cast<char*>(space.allocate(kLabel, bytes))), bytes_(bytes), free_(freeIn<MemorySpace>) {}
    Chunk(const Chunk&) = delete;
    Chunk& operator=(const Chunk&) = delete;
    ~Chunk() { free_(data_, bytes_); }

    std::size_t bytes() const { return bytes_; }

    template <class MemorySpace>
    bool isIn() const {
      return free_ == &freeIn<MemorySpace>;
    }

    // Gives the first gap that is large enough, or null.
    char* take(std::size_t bytes) {
      char* start = data_;
      auto next = taken_.begin();
      for (; next != taken_.end() && static_cast<std::size_t>(next->start - start) < bytes; ++next) start = next->end;
      if (static_cast<std::size_t>(data_ + bytes_ - start) < bytes) return nullptr;
      taken_.insert(next, Part{start, start + bytes});
      return start;
    }

    void release(const char* start) {
      taken_.erase(
          std::find_if(taken_.begin(), taken_.end(), [start](const Part& part) { return part.start == start; }));
    }

   private:
    struct Part {
      char* start;
      char* end;
    };

    static constexpr const char* kLabel = "tutti::kokkos scratch";

    template <class MemorySpace>
    static void freeIn(void* data, std::size_t bytes) {
      MemorySpace().deallocate(kLabel, data, bytes);
    }

    char* data_;
    std::size_t bytes_;
    void (*free_)(void*, std::size_t);
    std::vector<Part> taken_;  // By address.
  };

 public:
  // Owns a block of the pool. Destroy it only once nothing on any stream uses the block.
  class Allocation {
   public:
    Allocation() = default;
    Allocation(std::shared_ptr<Chunk> chunk, char* data) : chunk_(std::move(chunk)), data_(data) {}
    Allocation(Allocation&&) noexcept = default;
    Allocation& operator=(Allocation other) noexcept {
      std::swap(chunk_, other.chunk_);
      std::swap(data_, other.data_);
      return *this;
    }
    ~Allocation() {
      if (chunk_) chunk_->release(data_);
    }

    void* data() const { return data_; }

   private:
    std::shared_ptr<Chunk> chunk_;  // Keeps the whole pool alive.
    char* data_ = nullptr;
  };

  template <class MemorySpace>
  static Allocation acquire(const std::shared_ptr<ScratchPool>& pool, std::size_t wanted) {
    const std::size_t bytes = (wanted + kAlignment - 1) / kAlignment * kAlignment;
    std::size_t held = 0;
    for (Chunk& chunk : pool->chunks_) {
      if (!chunk.isIn<MemorySpace>()) continue;
      if (char* data = chunk.take(bytes)) return {std::shared_ptr<Chunk>(pool, &chunk), data};
      held += chunk.bytes();
    }
    // Each new chunk at least doubles the pool. So one chunk holds half of it, and fragments cause little growth.
    Chunk& added = pool->chunks_.emplace_back(MemorySpace(), std::max(bytes, held));
    return {std::shared_ptr<Chunk>(pool, &added), added.take(bytes)};
  }

 private:
  static constexpr std::size_t kAlignment = 256;

  std::list<Chunk> chunks_;
};

}  // namespace tutti::kokkos::detail
