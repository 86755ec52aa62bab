// Collectives in which each rank fills its output straight from its peers' buffers, by the PeerReads of the planner.
//
// Every rank first offers its buffers in its Notice, or declines. One that declines goes on to the links at once, and
// the others follow when they see that, so ranks may differ in what memory they use. If all offer, each does its reads
// and says that it has finished. None returns before all have, since peers may still be reading its buffers.
#pragma once

#include <vector>

#include "cpu/zero_copy_reader.h"
#include "plan/copy_reduce.h"

namespace tutti::cpu {

class ZeroCopyCollectives {
 public:
  struct alignas(kFalseSharingBytes) Notice {
    std::atomic<std::uint64_t> state;         // The collective's number, with a Stage in the low bits.
    std::atomic<std::uint64_t> reducedBytes;  // Of this rank's part, in two shots.
    Shape shape;
    ScalarBits factor;
    share::ExportedBuffer input;
    share::ExportedBuffer output;
  };

  ZeroCopyCollectives(ZeroCopyReader& reader, std::span<Notice> notices);

  // The same on every rank.
  bool suits(const Shape& shape) const;
  // Nothing if the call has to go through the links.
  std::optional<Progress> advance(const Call& call);
  void abandon();

 private:
  enum Stage : std::uint64_t { kDeclined, kOffered, kFinished, kStageCount = 4 };
  enum class Phase { AwaitingOffers, Reading, Leaving, Over };

  std::uint64_t stateFor(Stage stage) const { return number_ * kStageCount + stage; }
  void announce(Stage stage);
  void notifyAll() const;
  void offer(const Call& call);
  bool readOffers(const Call& call);
  void findBuffers(const Call& call);
  bool readChunk(const Call& call, const PeerRead& read, ByteRange chunk);
  Progress readPeers(const Call& call);
  bool allFinished();

  ZeroCopyReader& reader_;
  std::span<Notice> notices_;
  int rank_;
  int ranks_;

  std::uint64_t number_ = 0;
  Phase phase_ = Phase::Over;
  int seen_ = 0;  // The ranks before this one have reached the stage that is awaited.
  std::vector<const std::byte*> inputs_;
  std::vector<const std::byte*> outputs_;
  std::vector<const std::byte*> sources_;
  std::vector<ScalarBits> factors_;
  std::vector<std::size_t> doneBytes_;  // Of each PeerRead.
};

}  // namespace tutti::cpu
