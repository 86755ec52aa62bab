// Sends and receives among ranks on one GPU. Of a transfer's two ends the first to call posts its buffer and leaves
// its stream waiting, and the second copies. If the first end's buffer cannot be mapped, both ends use a link instead.
#pragma once

#include "gpu/proxy/link_proxy.h"
#include "gpu/shared/shared_gpu.h"

namespace tutti::gpu {

// The transfers from one rank to another.
struct TransferLane {
  struct alignas(64) Post {
    // Even while the slot is free for the transfer of its turn, odd while it holds that transfer.
    std::atomic<std::uint64_t> stamp;
    std::uint64_t bytes;
    ExportedBuffer buffer;
    std::uint64_t batch;  // The poster's count. All of a batch becomes ready at once.
    std::uint16_t label;
    bool uneven;
    bool captured;
    bool linked;
    bool opens;
    bool closes;
  };

  std::atomic<std::int64_t> sendsAhead;
  // For the receiver and the sender: it has put its side of all transfers before this number on its stream.
  std::array<std::atomic<std::uint64_t>, 2> servedUpTo;
  std::array<Post, kPostDepth> posts;
};

struct TransferBoard {
  TransferBoard(BumpAllocator& allocator, int ranks)
      : lanes(allocator.take<TransferLane>(ranks * ranks)), control(allocator, ranks) {}

  std::span<TransferLane> lanes;
  LinkControl control;
};

class SharedTransfers {
 public:
  SharedTransfers(SharedGpu& gpu, const TransferBoard& board);

  void begin(std::span<const Call> batch);
  Progress advance(Duration stalled);

 private:
  enum class Phase { Matching, Pacing, Lingering };

  // This batch's transfers with one peer in one direction: some that the peer has posted, then some to post.
  struct Chain {
    TransferLane* lane;
    int peer;
    bool sends;
    int next;
    std::size_t toServe;
    std::uint64_t servedUpTo = 0;
    int firstExposed = Chains::kEnd;
    int lastExposed = Chains::kEnd;
    std::vector<ServedCopy> copies{};
  };

  Chain claim(int head);
  std::uint64_t& numberOf(const Chain& chain) { return numbers_[chain.peer][chain.sends ? 1 : 0]; }
  Flag& flagOf(int poster, int server, bool posterSends) const {
    return context_.signals.ranks[poster].transfers[server][posterSends ? 1 : 0];
  }

  Progress match();
  bool matchNext(Chain& chain);
  void take(Chain& chain, const Call& call, const TransferLane::Post& post);
  void serveAtOnce();
  void startPacing();
  Progress pace();
  Progress announceServed();
  Progress linger(Duration stalled);

  SharedGpu& gpu_;
  RankContext& context_;
  TransferBoard board_;
  std::optional<LinkProxy> linkProxy_;
  std::vector<std::array<std::uint64_t, 2>> numbers_;
  std::uint64_t batchNumber_ = 0;

  std::span<const Call> batch_;
  Phase phase_ = Phase::Matching;
  Chains order_;
  std::vector<Chain> chains_;
  std::vector<std::optional<ExportedBuffer>> exportedBuffers_;
  std::vector<Call> linked_;
  std::optional<std::pair<int, std::uint64_t>> firstServed_;  // A peer and one of its batches.
  bool servesSeveral_ = false;
  std::vector<Copy> copies_;
  std::vector<HostWaitPolicy::Expectation> expected_;
};

}  // namespace tutti::gpu
