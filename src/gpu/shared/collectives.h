// Collectives among ranks on one GPU. Each rank posts its buffers, and the last to call runs one kernel for all.
//
// Threads join their streams to the server's with events, which needs them all to be in the call at once. Processes,
// and threads that do not wait for that, say Ready on a flag and leave their stream waiting for Done.
#pragma once

#include "gpu/shared/shared_gpu.h"

namespace tutti::gpu {

struct CollectiveBoard {
  // Of the event that a thread recorded, for the server to wait on.
  enum class Offer : std::uint8_t { None, Open, Claimed };

  struct alignas(kFalseSharingBytes) Post {
    Shape shape;
    Exposure input;
    Exposure output;
    Factor factor;
    std::uint64_t capture;
    bool staged;
    std::atomic<Offer> offer;
  };

  struct alignas(kFalseSharingBytes) Counter {
    std::atomic<std::uint64_t> count;
    int server;  // Of the latest collective, beside the count of those served.
  };

  CollectiveBoard(Carver& carver, int ranks)
      : served(carver.take<Counter>(1).data()),
        passed(carver.take<Counter>(ranks)),
        arrivals(carver.take<std::atomic<int>>(kPostDepth)),
        posts(carver.take<Post>(ranks * kPostDepth)) {}

  Counter* served;
  std::span<Counter> passed;  // Collectives that each rank has posted, or served.
  std::span<std::atomic<int>> arrivals;
  std::span<Post> posts;
};

class SharedCollectives {
 public:
  SharedCollectives(SharedGpu& gpu, const CollectiveBoard& board) : gpu_(gpu), station_(gpu.station), board_(board) {}

  void begin(const Call& call);
  Progress advance(Duration stalled);
  bool waitsForThreads(Duration stalled) const {
    return phase_ == Phase::Lingering && gpu_.patience.isSureToWait(expected_, stalled);
  }
  void abandon() noexcept;

 private:
  enum class Phase { Posting, Lingering, Following, Serving };
  using Post = CollectiveBoard::Post;
  using Offer = CollectiveBoard::Offer;

  // A staged rank's buffers pass through its arena in rounds, a chunk of every block at a time.
  struct Staging {
    std::size_t chunkBytes;
    std::size_t outputOffset;
    std::size_t rounds;
  };

  Post& postOf(int rank) const { return board_.posts[rank * kPostDepth + number_ % kPostDepth]; }
  Flag& flagOf(int rank) const { return station_.signals.ranks[rank].collective; }
  Staging staging() const;
  std::size_t bytesThisRound() const;

  Progress post();
  void fillPost();
  bool isAlone() const { return station_.calls.size() == 1 && staged_ == 0; }
  void sayReady();
  void pass();
  Progress linger(Duration stalled);
  bool isServed() const { return board_.served->count.load(std::memory_order_acquire) > number_; }
  void joinServer() const;
  Progress follow();
  void copyChunks(bool inward);
  void gatherPosts();
  ServeWork::Buffers buffersOf(int rank, const Post& post);
  Progress serve();
  Progress finish();

  SharedGpu& gpu_;
  Station& station_;
  CollectiveBoard board_;

  std::uint64_t number_ = 0;
  const Call* call_ = nullptr;
  Phase phase_ = Phase::Posting;
  std::size_t round_ = 0;
  std::uint32_t waiting_ = 0;  // The ranks that said Ready, a bit each.
  std::uint32_t staged_ = 0;
  bool postedAlone_ = false;
  std::uint32_t claimed_ = 0;
  bool publishedFactors_ = false;
  ServeWork work_{};
  std::vector<Patience::Expectation> expected_;
  std::vector<Copy> copies_;
};

}  // namespace tutti::gpu
