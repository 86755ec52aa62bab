// Collectives among ranks on one GPU. Each rank posts its buffers, and the last to call runs one kernel for all.
//
// Threads join their streams to the server's with events, which needs them all to be in the call at once. The driver's
// calls cost a fraction when one thread makes them all, so the others lend it their streams, and it serves again if it
// can. Processes, and threads that do not wait, say Ready on a flag and leave their stream waiting for Done.
//
// A rank posts a group's collectives as one series, with one Ready and one Done. Ranks may group differently, so a
// server runs calls only up to where some rank's series ends. It serves on if all have come that far, or else
// the last to come does.
#pragma once

#include "gpu/shared/fusion.h"
#include "gpu/shared/shared_gpu.h"

namespace tutti::gpu {

struct CollectiveBoard {
  // Of a thread's stream, or of an event that it recorded there.
  enum class Offer : std::uint8_t { None, Open, Claimed };

  struct alignas(kFalseSharingBytes) Post {
    Shape shape;
    ExportedBuffer input;
    ExportedBuffer output;
    Factor factor;
    std::uint64_t capture;
    std::uint64_t end;         // Of the series that the rank's flag is for.
    std::uint64_t offeredEnd;  // How far a server that claims the offer may go.
    std::optional<Stream> lent;
    bool staged;
    std::atomic<Offer> offer;
  };

  struct alignas(kFalseSharingBytes) Counter {
    std::atomic<std::uint64_t> count;
    int server;  // Of the latest collective, beside the count of those served.
  };

  CollectiveBoard(BumpAllocator& allocator, int ranks)
      : served(allocator.take<Counter>(1).data()),
        taken(allocator.take<Counter>(1).data()),
        passed(allocator.take<Counter>(ranks)),
        reached(allocator.take<std::atomic<std::uint64_t>>(ranks)),
        posts(allocator.take<Post>(ranks * kPostDepth)) {}

  Counter* served;
  Counter* taken;                                 // One more than the call at which the latest server began.
  std::span<Counter> passed;                      // Collectives that each rank has left to others, or served.
  std::span<std::atomic<std::uint64_t>> reached;  // The end of each rank's latest series.
  std::span<Post> posts;
};

class SharedCollectives {
 public:
  SharedCollectives(SharedGpu& gpu, const CollectiveBoard& board)
      : gpu_(gpu), context_(gpu.context), board_(board), fusion_(gpu.context) {}

  void begin(std::span<const Call> batch);
  Progress advance(Duration stalled);
  bool waitsForSiblings(Duration stalled) const {
    if (phase_ == Phase::Posting) return holdsBack(stalled);
    return phase_ == Phase::Lingering && gpu_.hostWait.isSureToWait(expected_, stalled);
  }
  void abandon() noexcept;
  const Event* ending() const { return ending_; }

 private:
  enum class Phase { Posting, Contending, Lingering, Following, Serving };
  using Post = CollectiveBoard::Post;
  using Offer = CollectiveBoard::Offer;

  // A staged rank's buffers pass through its arena in rounds, a chunk of every block at a time.
  struct Staging {
    std::size_t chunkBytes;
    std::size_t outputOffset;
    std::size_t rounds;
  };

  std::uint64_t batchEnd() const { return batchStart_ + batch_.size(); }
  const Call& callAt(std::uint64_t number) const { return batch_[number - batchStart_]; }
  const Call& call() const { return callAt(number_); }
  Post& postOf(int rank, std::uint64_t number) const { return board_.posts[rank * kPostDepth + number % kPostDepth]; }
  Post& postOf(int rank) const { return postOf(rank, number_); }
  Flag& flagOf(int rank) const { return context_.flags.ranks[rank].collective; }
  std::uint64_t servedCount() const { return board_.served->count.load(std::memory_order_acquire); }
  Staging staging() const;
  std::size_t bytesThisRound() const;

  Progress post(Duration stalled);
  bool holdsBack(Duration stalled) const { return servedThreads_ && stalled == Duration::zero() && !othersHaveCome(); }
  bool othersHaveCome() const;
  bool fillPost(std::uint64_t number);
  void offer(std::uint64_t limit);
  void commit(std::uint64_t limit);
  bool isAlone() const { return context_.calls.size() == 1 && staged_ == 0; }
  void sayReady();
  Progress contend();
  void pass(std::uint64_t count);
  Progress startLingering();
  void expectSiblings();
  Progress linger(Duration stalled);
  bool isServed() const { return servedCount() > number_; }
  const Event& servedEvent(int server) const;
  void joinServer();
  Progress follow();
  void copyChunks(bool inward);

  void gatherPosts();
  void awaitOffer(int rank) const;
  void answerOffers();
  void checkPosts(std::uint64_t number) const;
  void describeWork(std::uint64_t number);
  CopyReduceWork::Buffers buffersOf(int rank, const Post& post);
  Progress serve();
  void launchRound(bool isLast);
  void launchSeries();
  Progress finish(std::uint64_t end);

  SharedGpu& gpu_;
  RankContext& context_;
  CollectiveBoard board_;
  Fusion fusion_;

  std::span<const Call> batch_;
  std::uint64_t batchStart_ = 0;
  std::uint64_t filledEnd_ = 0;
  bool offers_ = false;
  bool servedThreads_ = false;  // At the latest collective.

  std::uint64_t number_ = 0;
  std::uint64_t postedEnd_ = 0;  // No more than `number_` if the rank has not posted.
  std::uint64_t expectedEnd_ = 0;
  std::uint64_t servingEnd_ = 0;
  Phase phase_ = Phase::Posting;
  std::size_t round_ = 0;
  std::uint32_t waiting_ = 0;    // The ranks that said Ready, a bit each.
  std::uint32_t finishing_ = 0;  // Those of them whose series end with what is being served.
  std::uint32_t staged_ = 0;
  bool postedAlone_ = false;
  std::uint32_t claimed_ = 0;
  const Event* ending_ = nullptr;
  bool publishedFactors_ = false;
  CopyReduceWork work_{};
  std::vector<HostWaitPolicy::Expectation> expected_;
  std::vector<Copy> copies_;
};

}  // namespace tutti::gpu
