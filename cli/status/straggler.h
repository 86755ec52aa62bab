// Finds the rank that keeps the others waiting, from when each rank started the same collectives.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "monitor/status_snapshot.h"

namespace tutti::cli::status {

struct Straggler {
  int rank;
  Seconds delay;  // The median over its late calls.
  std::size_t lateCalls;
  std::size_t comparedCalls;
};

class Arrivals {
 public:
  static constexpr std::uint64_t kWindow = 128;

  // Only this host's ranks share a clock.
  explicit Arrivals(const CommunicatorView& communicator) {
    std::uint64_t newest = UINT64_MAX;
    for (int number = 0; number < std::ssize(communicator.ranks); ++number) {
      const RankView& rank = communicator.ranks[number];
      if (rank.isRemote) continue;
      numbers_.push_back(number);
      newest = std::min(newest, rank.recentCollectives.empty() ? 0 : rank.recentCollectives.back().number);
    }
    if (numbers_.size() < 2) return;
    for (std::uint64_t back = std::min(newest, kWindow); back > 0; --back) addRound(communicator, newest - back + 1);
  }

  // The worst, if there are several.
  std::optional<Straggler> straggler() const {
    std::optional<Straggler> worst;
    for (int rank = 0; rank < std::ssize(numbers_); ++rank) {
      const std::optional<Straggler> suspect = judge(rank);
      if (suspect && (!worst || suspect->delay > worst->delay)) worst = suspect;
    }
    return worst;
  }

 private:
  static constexpr Seconds kLeastDelay{1e-3};
  static constexpr double kLeastShareOfStep = 0.02;
  static constexpr std::size_t kLeastLateCalls = 5;
  static constexpr std::size_t kLateCallsPerCounterexample = 3;

  struct Round {
    std::vector<Seconds> starts;
    Seconds usualStart;
    Seconds longestDelay;
  };

  // The lower of two middles, so that of two ranks the earlier sets the pace.
  static Seconds median(std::vector<Seconds> values) {
    const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
    std::nth_element(values.begin(), middle, values.end());
    return *middle;
  }

  void addRound(const CommunicatorView& communicator, std::uint64_t number) {
    std::vector<Seconds> starts;
    for (const RankView& rank : communicator.ranks) {
      if (rank.isRemote) continue;
      const auto call = std::ranges::lower_bound(rank.recentCollectives, number, {}, &CallView::number);
      if (call == rank.recentCollectives.end() || call->number != number) return;
      starts.push_back(call->start);
    }
    const Seconds usual = median(starts);
    const Seconds last = std::ranges::max(starts);
    rounds_.push_back({std::move(starts), usual, last - usual});
  }

  static bool isLate(int rank, const Round& round) {
    return round.starts[rank] - round.usualStart >= std::max(kLeastDelay, round.longestDelay / 2);
  }

  // Calls at which nobody was late prove nothing: a rank that is slow between steps is late only for the first call
  // of each. A counterexample is a call at which another rank was about as late in its place.
  std::optional<Straggler> judge(int rank) const {
    std::vector<Seconds> delays;
    std::vector<Seconds> steps;
    Seconds previous{};
    for (const Round& round : rounds_) {
      if (!isLate(rank, round)) continue;
      if (!delays.empty()) steps.push_back(round.usualStart - previous);
      delays.push_back(round.starts[rank] - round.usualStart);
      previous = round.usualStart;
    }
    if (delays.size() < kLeastLateCalls) return std::nullopt;
    const Seconds delay = median(delays);
    const std::size_t counterexamples = std::ranges::count_if(
        rounds_, [&](const Round& round) { return !isLate(rank, round) && round.longestDelay >= delay / 2; });
    if (delays.size() < kLateCallsPerCounterexample * counterexamples || delay < kLeastShareOfStep * median(steps))
      return std::nullopt;
    return Straggler{numbers_[rank], delay, delays.size(), rounds_.size()};
  }

  std::vector<int> numbers_;
  std::vector<Round> rounds_;
};

}  // namespace tutti::cli::status
