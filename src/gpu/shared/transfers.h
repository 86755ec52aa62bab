// Sends and receives among ranks on one GPU.
//
// Of a transfer's two ends, the first to call is the poster: it posts its buffer, and its stream writes Ready and waits
// for Done. The second is the copier: its stream waits for Ready, copies, and writes Done. One atomic counter for each
// sender and receiver decides who is first, so each transfer has exactly one of each. If the poster's buffer cannot be
// mapped, the transfer is "linked": both ends move it through a link in the staging arena, run by the proxy.
#pragma once

#include "gpu/proxy/link_proxy.h"
#include "gpu/shared/shared_gpu.h"

namespace tutti::gpu {

// The transfers from one rank to another.
struct TransferQueue {
  struct alignas(64) Post {
    // 2k while the slot is free for its k-th transfer, and 2k + 1 while it holds that transfer.
    std::atomic<std::uint64_t> stamp;
    std::uint64_t bytes;
    ExportedBuffer buffer;
    std::uint64_t batch;  // The poster's count. All of a batch becomes ready at once.
    std::uint16_t label;
    bool uneven;
    bool captured;
    bool linked;
    bool opens;  // As in PeerCopy.
    bool closes;
  };

  std::atomic<std::int64_t> sendsAhead;  // Sends made, less receives made.
  // For the receiver and the sender as copier: it has enqueued the copies of all transfers before this number.
  std::array<std::atomic<std::uint64_t>, 2> enqueuedUpTo;
  std::array<Post, kPostDepth> posts;
};

struct TransferRegion {
  TransferRegion(BumpAllocator& allocator, int ranks)
      : queues(allocator.take<TransferQueue>(ranks * ranks)), control(allocator, ranks) {}

  std::span<TransferQueue> queues;
  LinkControl control;
};

class SharedTransfers {
 public:
  SharedTransfers(SharedGpu& gpu, const TransferRegion& region);

  void begin(std::span<const Call> batch);
  Progress advance(Duration stalled);

 private:
  enum class Phase { Matching, Proxying, AwaitingSiblings };

  // This batch's transfers with one peer in one direction: `toTake` that the peer posts, then some to post.
  struct Chain {
    TransferQueue* queue;
    int peer;
    bool sends;
    int next;
    std::size_t toTake;
    std::uint64_t enqueuedUpTo = 0;
    int firstExported = Chains::kEnd;
    int lastExported = Chains::kEnd;
    std::vector<PeerCopy> copies{};
  };

  Chain claim(int head);
  std::uint64_t& numberOf(const Chain& chain) { return numbers_[chain.peer][chain.sends ? 1 : 0]; }
  Flag& flagOf(int poster, int copier, bool posterSends) const {
    return context_.flags.ranks[poster].transfers[copier][posterSends ? 1 : 0];
  }

  Progress match();
  bool matchNext(Chain& chain);
  void take(Chain& chain, const Call& call, const TransferQueue::Post& post);
  void launchCopiesNow();
  void startProxy();
  Progress announceEnqueued();
  Progress awaitSiblings(Duration stalled);

  SharedGpu& gpu_;
  StreamWriter& writer_ = gpu_.writer;
  const RankContext& context_ = gpu_.context;
  TransferRegion region_;
  std::optional<LinkProxy> linkProxy_;
  std::vector<std::array<std::uint64_t, 2>> numbers_;
  std::uint64_t batchNumber_ = 0;

  std::span<const Call> batch_;
  Phase phase_ = Phase::Matching;
  Chains order_;
  std::vector<Chain> chains_;
  std::vector<std::optional<ExportedBuffer>> exportedBuffers_;
  std::vector<Call> linked_;
  std::optional<std::pair<int, std::uint64_t>> firstSource_;  // A peer and one of its batches.
  bool hasSeveralSources_ = false;
  std::vector<Copy> copies_;
  std::vector<HostWaitPolicy::Expectation> expected_;
};

}  // namespace tutti::gpu
