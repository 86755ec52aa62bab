// What every path knows of its rank, and the few things that paths put on a stream.
#pragma once

#include <vector>

#include "executor/executor.h"
#include "gpu/lifetime/process_resources.h"
#include "gpu/stream/in_flight_tracker.h"

namespace tutti::gpu {

class RankContext : public Membership {
 public:
  // `world` is `member`, unless GPUs do nothing for each other. Then `member` has this rank alone.
  RankContext(const Membership& member, const Membership& world, const Flags& allFlags);

  // Of all the stations that this process has made.
  static bool anyHasHadSiblings();

  int ranks() const { return layout.ranks(); }
  int device() const { return layout[rank].device; }
  bool sharesContextWith(int peer) const { return layout.sameProcess(peer, rank) && layout[peer].device == device(); }
  int ranksInContext() const;
  RankFlags& ownFlags() const { return flags.ranks[rank]; }
  FailedWord failedWord() const { return onDevice(flags.failed); }

  // For anything within the signals.
  template <class T>
  T* onDevice(T* host) const {
    return reinterpret_cast<T*>(flagsOnDevice_ + (reinterpret_cast<const std::byte*>(host) - flags.pages.data()));
  }

  // The stream for the calls now being launched, and the graph that it is capturing or 0.
  Stream stream = nullptr;
  std::uint64_t capture = 0;
  bool streamBlocks = true;  // Outside a capture: whether it and the legacy stream wait for each other.
  std::span<const Call> calls;

  // These gather until flush() or a launch, so that the driver gets them in one call. A group that uses the first two
  // ends at a gate (see Poisoner).
  void write(Flag& flag, std::uint32_t state);
  void await(Flag& flag, std::uint32_t state);
  // A group of one collective needs no gate on the shared GPU. A posting rank's flag is its gate, and a serving rank's
  // kernel spoils its output.
  void postAlone();
  void serveAfterAll();  // For a rank that posted alone and then came last.
  void awaitPostAlone(Flag& flag);
  // Nor does a group of resident kernels, which tell the position and spoil the outputs.
  void awaitCount(const std::atomic<std::uint64_t>& count, std::uint64_t least);
  void attachPosition(ResidentLinks& links, bool isLastKernel);
  // Comes after any waits for the flags of peers, and before any kernel that touches their buffers.
  void beginPeerAccess();
  // After those kernels, unless the last gives an answer, which does the same.
  void endPeerAccess() { writePosition(Flag::kReady); }
  // After the last of the calls. Gives whether the group's stream waits for flags or sets them.
  bool endGroup();
  // The same for a group that could not be put on the stream whole. Its outputs are then poisoned in any case.
  void failGroup();
  void flush();

  void launch(Kernel kernel, Grid grid, const void* work);
  // `afterWait` if a stream wait on a peer comes before it. It then says Done to the ranks in `completed`.
  void launchServe(CopyReduceWork& work, bool afterWait, std::uint32_t completed = 0, bool publishedFactors = false);
  // For several kernels after one wait, which one answer follows.
  FailedWord mirrorFailedWord(bool withFactors = false, const WorkDescriptor* descriptor = nullptr);
  void launchWithoutCompletion(CopyReduceWork work, FailedWord failed);
  void launchCompletion(FailedWord failed, std::uint32_t completed);
  void launchCopies(std::span<const Copy> copies);
  void launchDescribed(int blocks);
  // Blocks for each of `rows` rows that take `bytes` each.
  int blocksFor(std::size_t bytes, int rows) const;
  // Copies a factor from device memory to this rank's signals, where the host and other processes can read it.
  void publishFactor(const Call& call);
  // Where this rank's kernels find the factor that a rank published.
  const std::byte* publishedFactor(int publisher) const {
    return reinterpret_cast<std::byte*>(&mirror_->factors[publisher]);
  }

  const int worldRank;
  const int worldRanks;
  const Crowding crowding;
  const bool hasSiblings;  // Other ranks in this process.
  // Whether a kernel follows each gate, to poison the group's outputs if it has failed. On a shared GPU that would cost
  // every call a switch between processes, so a spare stream does it instead, if there is a hardware queue for one.
  const bool poisonsInStream;
  Flags flags;
  std::shared_ptr<InFlightTracker> inFlightTracker;
  mutable Health helperFault{};  // What one of this rank's own threads ran into, for the control thread to pass on.
  std::shared_ptr<ProcessResources> processResources;

 private:
  enum class Form { Unseen, Gated, Posted, Ungated };

  void add(FlagAction::Kind kind, const void* word, std::uint64_t value);
  void addAwait(Flag& flag, std::uint32_t state, std::uint32_t overrides);
  void enter(Form form);
  void writePosition(std::uint32_t state) { add(FlagAction::Write, &ownFlags().position, tag_ | state); }
  // With no `gate` it poisons in any case. Gives false if the calls have no outputs.
  bool launchPoison(Flag* gate);
  CompletionWork answerTo(std::uint32_t completed, FailedWord failed) const;
  Grid gridFor(const CopyReduceWork& work) const;
  // Gives whether its last kernel also answers.
  bool launchCopyReduces(const CopyReduceWork& work, Grid grid);
  FailedWord failedWordFor(Grid grid, bool withFactors = false, const WorkDescriptor* descriptor = nullptr);

  std::byte* flagsOnDevice_;
  Mirror* mirror_;
  std::size_t cacheBytes_ = driver().facts(device()).cacheBytes;
  std::vector<FlagAction> actions_;
  std::vector<FlagAction> applying_;
  Form form_ = Form::Unseen;
  std::uint32_t tag_ = 0;
};

}  // namespace tutti::gpu
