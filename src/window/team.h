// The ranks that register a window together, and all that they ask of their communicator.
#pragma once

#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/os/system.h"
#include "plan/layout.h"

namespace tutti::window {

// The ranks that can load and store each other's memory: NCCL's LSA team.
struct LsaTeam {
  int first;
  int size;

  bool has(int rank) const { return rank >= first && rank < first + size; }
};

// NCCL's LSA teams are consecutive ranks, and all of one size. So that size is the greatest that divides every rank
// number at which a rank cannot reach the one before it.
inline LsaTeam lsaTeamOf(const Layout& layout, int rank, bool gpusReachEachOther) {
  int size = layout.ranks();
  for (int next = 1; next < layout.ranks(); ++next) {
    const PeerInfo& left = layout[next - 1];
    const PeerInfo& right = layout[next];
    const bool peerAccess = gpusReachEachOther && left.peerAccessAllowed && right.peerAccessAllowed;
    const bool reaches =
        layout.sameHost(next - 1, next) && left.onGpu == right.onGpu && (peerAccess || left.gpu == right.gpu);
    if (!reaches) size = std::gcd(size, next);
  }
  return {rank / size * size, size};
}

// Thrown on all ranks if one cannot share or map its memory where that gives a null window. See
// WindowTeam::mayGiveNull.
class Unmappable : public Error {
 public:
  explicit Unmappable(const Error& cause) : Error(cause) {}
};

struct WindowTeam {
  // Every rank's value, once all have called.
  template <class Value>
  std::vector<Value> allGather(const Value& own) const {
    using Words = std::array<std::uint64_t, sizeof(Value) / sizeof(std::uint64_t)>;
    std::vector<Value> values(layout.ranks());
    for (std::size_t index = 0; const std::uint64_t word : std::bit_cast<Words>(own)) {
      for (std::size_t peer = 0; const std::uint64_t theirs : exchange(word)) {
        std::memcpy(reinterpret_cast<std::byte*>(&values[peer++]) + index * sizeof word, &theirs, sizeof word);
      }
      ++index;
    }
    return values;
  }

  // Runs `step` on every rank, and fails on all if it does on any. `advice` goes with a peer's InvalidArgument.
  void runOnAll(const char* purpose, const std::function<void()>& step, const char* advice = "") const {
    // Other operations, such as a split, use the same exchange. The tag exposes a rank that is in one of those.
    const std::uint64_t tag = hashText(purpose) << 8;
    constexpr std::uint64_t kUnmappable = 0xff;
    std::optional<Error> failure;
    try {
      step();
    } catch (...) {
      failure = currentError();
    }
    const Status status = failure ? failure->status() : Status::Success;
    const bool givesNull = mayGiveNull && (status == Status::InvalidArgument || status == Status::DeviceError);
    const auto outcomes = exchange(tag + (givesNull ? kUnmappable : static_cast<std::uint64_t>(status)));
    if (failure && !givesNull) throw Error(*failure);
    for (int peer = 0; peer < layout.ranks(); ++peer) {
      const std::uint64_t outcome = outcomes[peer] - tag;
      if (outcome > kUnmappable) fail(Status::InvalidUsage, "rank {} made another call than to {}", peer, purpose);
      if (outcome == 0) continue;
      const auto theirs = static_cast<Status>(outcome);
      if (outcome != kUnmappable) {
        fail(theirs, "rank {} could not {}{}", peer, purpose, theirs == Status::InvalidArgument ? advice : "");
      }
      if (!failure) failure.emplace(Status::InvalidArgument, text("rank {} could not {}", peer, purpose));
    }
    if (failure) throw Unmappable(*failure);
  }

  const PeerInfo& peerInfo() const { return layout[rank]; }

  int rank;
  const Layout& layout;
  LsaTeam lsa;
  std::function<std::vector<std::uint64_t>(std::uint64_t)> exchange;  // An all-gather of one word.
  std::function<void()> interruption;                                 // Ends a wait by throwing.
  std::function<std::shared_ptr<void>(std::span<std::byte>)> openToPuts;
  // Whether memory that this rank cannot share or map means a null window, instead of an error.
  bool mayGiveNull = false;
};

}  // namespace tutti::window
