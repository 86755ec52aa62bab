#include "monitor/status_snapshot.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/os/system.h"
#include "base/shared_by_key.h"
#include "monitor/waits.h"
#include "state/rank_locations.h"

namespace tutti {
namespace {

namespace fs = std::filesystem;

class Reader {
 public:
  Reader(const Records& records, std::size_t recentCalls) : records_(records), recentCalls_(recentCalls) {}

  CommunicatorView read() const {
    const Layout layout(records_.places);
    const PathAccount path = accountOfPath(layout, records_.preamble->stagesThroughHost);
    CommunicatorView view{records_.preamble->name, path.name, path.reason, {}, {}};
    if (layout.hosts() > 1) {
      const auto offersFabric = [](const net::Listing& listing) { return listing.offersFabric; };
      const bool formed = records_.preamble->formation == Preamble::Formation::Formed;
      const auto offers = formed ? std::ranges::count_if(records_.directory, offersFabric) : 0;
      view.path = text("shared memory within hosts, {} between", offers < 2                 ? "TCP"
                                                                 : offers == layout.ranks() ? "UCX"
                                                                                            : "UCX or TCP");
    }
    if (records_.health->failed()) view.failure = withRankLocations(records_.health->failure(), records_.places);
    for (int rank = 0; rank < records_.rankCount(); ++rank) {
      const RankRecord& record = records_.ranks[rank];
      view.ranks.push_back({layout[rank], record.presence, record.thread, isStopped(record, now_), isStuck(record),
                            record.inCall != 0, record.collectives, record.transfers,
                            recent(rank, records_.collectiveLog(rank)), recent(rank, records_.transferLog(rank)),
                            waitOf(records_, rank, now_), records_.isRemote(rank)});
      if (records_.isRemote(rank)) view.ranks.back().place.pid = 0;
    }
    return view;
  }

 private:
  template <class Log>
  std::vector<CallView> recent(int rank, const Log& log) const {
    std::vector<CallView> calls;
    if (records_.isRemote(rank)) return calls;
    for (std::uint64_t number = log.count(); calls.size() < recentCalls_; --number) {
      const std::optional<LoggedCall> call = log.read(number);
      if (!call) break;
      const Seconds start = timeOf(call->startTicks);
      calls.push_back(
          {number, call->shape, start, call->endTicks > call->startTicks ? timeOf(call->endTicks) - start : Seconds()});
    }
    std::reverse(calls.begin(), calls.end());
    return calls;
  }

  // The ticks since the communicator was made give the counter's rate.
  Seconds timeOf(std::uint64_t ticks) const {
    const Preamble& preamble = *records_.preamble;
    const double share =
        static_cast<double>(ticks - preamble.bornTicks) / static_cast<double>(nowTicks_ - preamble.bornTicks);
    return preamble.born.time_since_epoch() + share * Seconds(now_ - preamble.born);
  }

  const Records& records_;
  std::size_t recentCalls_;
  Clock::time_point now_ = Clock::now();
  std::uint64_t nowTicks_ = ticksNow();
};

class Surveyor {
 public:
  explicit Surveyor(std::size_t recentCalls) : recentCalls_(recentCalls) {}

  Survey run() {
    // Closing a second descriptor of its own shared memory would drop this process's marks, so that memory is read
    // through the mappings that it has, and it may not gain any meanwhile.
    auto& own = immortal<SharedTable<SharedMemory>>();
    const std::lock_guard lock(own.mutex);
    for (const auto& [key, held] : own.entries) {
      const std::shared_ptr<SharedMemory> memory = held.lock();
      struct stat status {};
      if (memory && fstat(memory->file().get(), &status) == 0 && seen_.insert(status.st_ino).second) add(*memory);
    }
    for (const std::filesystem::path process : entriesOf("/proc")) {
      if (process.filename().string().find_first_not_of("0123456789") != std::string::npos) continue;
      for (const std::filesystem::path descriptor : entriesOf(process / "fd")) visit(descriptor);
    }
    std::sort(survey_.communicators.begin(), survey_.communicators.end(),
              [](const CommunicatorView& left, const CommunicatorView& right) { return left.name < right.name; });
    survey_.taken = Clock::now().time_since_epoch();
    return std::move(survey_);
  }

 private:
  void visit(const fs::path& descriptor) {
    std::error_code error;
    if (fs::read_symlink(descriptor, error) != text("/memfd:{} (deleted)", kRecordsFileName)) return;
    // This opens nothing that closing could affect, and keeps the file even if the descriptor is reused.
    const FileDescriptor pinned(open(descriptor.c_str(), O_PATH | O_CLOEXEC));
    struct stat status {};
    if (fstat(pinned.get(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid()) return;
    if (status.st_size < static_cast<off_t>(sizeof(Preamble)) || !seen_.insert(status.st_ino).second) return;
    FileDescriptor file(open(text("/proc/self/fd/{}", pinned.get()).c_str(), O_RDONLY | O_CLOEXEC));
    if (file) add(SharedMemory(std::move(file), SharedMemory::kReadOnly));
  }

  void add(const SharedMemory& memory) {
    const Preamble& preamble = *reinterpret_cast<const Preamble*>(memory.data());
    const std::uint32_t protocol = preamble.protocol;
    if (protocol == 0) return;
    if (protocol != net::kProtocol || preamble.ranks < 1 || preamble.ranks > kMaxRanks ||
        measure<Records>(preamble.ranks) > memory.size()) {
      ++survey_.unreadable;
      return;
    }
    CommunicatorView view = Reader(Records::at(memory.data(), preamble.ranks), recentCalls_).read();
    for (int rank = 0; rank < preamble.ranks; ++rank) {
      RankView& seen = view.ranks[rank];
      // A rank in a container knows only its pid there. The kernel translates that of a lock's holder.
      if (!seen.isRemote && seen.place.pidNamespace != pidNamespace_)
        seen.place.pid = memory.holderOfMark(rank).value_or(0);
      // A forked child can keep the memory after every rank that would have noted a death is gone.
      if (seen.stopped && !seen.isRemote && seen.place.process != processToken() && !memory.markedByAnother(rank)) {
        seen.presence = Presence::Died;
        seen.stopped = false;
        seen.wait.reset();
      }
    }
    survey_.communicators.push_back(std::move(view));
  }

  std::size_t recentCalls_;
  std::uint64_t pidNamespace_ = pidNamespace();
  std::set<ino_t> seen_;
  Survey survey_;
};

using Thread = std::pair<std::uint64_t, int>;

Thread threadOf(const RankView& rank) { return {rank.place.process, rank.thread}; }

}  // namespace

Survey takeSurvey(std::size_t recentCalls) { return Surveyor(recentCalls).run(); }

std::vector<RankIndex> findCircle(const Survey& survey, RankIndex start) {
  const auto at = [&](RankIndex index) -> const RankView& {
    return survey.communicators[index.communicator].ranks[index.rank];
  };
  if (!at(start).wait) return {};
  std::multimap<Thread, RankIndex> waitersOfThread;
  for (std::size_t communicator = 0; communicator < survey.communicators.size(); ++communicator) {
    for (int rank = 0; rank < std::ssize(survey.communicators[communicator].ranks); ++rank) {
      if (at({communicator, rank}).wait)
        waitersOfThread.emplace(threadOf(at({communicator, rank})), RankIndex{communicator, rank});
    }
  }
  // Breadth first, for the shortest circle. Each entry is a waiter and the entry that led to it.
  std::vector<std::pair<RankIndex, std::size_t>> reached = {{start, 0}};
  std::set<Thread> visited;
  for (std::size_t next = 0; next < reached.size(); ++next) {
    const RankIndex waiter = reached[next].first;
    if (!at(waiter).wait->needsTheirCalls) continue;
    for (const int awaited : at(waiter).wait->awaited) {
      const Thread thread = threadOf(at({waiter.communicator, awaited}));
      if (thread == threadOf(at(start))) {
        std::vector<RankIndex> circle;
        for (std::size_t entry = next; entry != 0; entry = reached[entry].second)
          circle.push_back(reached[entry].first);
        circle.push_back(start);
        return {circle.rbegin(), circle.rend()};
      }
      if (!visited.insert(thread).second) continue;
      const auto [first, end] = waitersOfThread.equal_range(thread);
      for (auto found = first; found != end; ++found) reached.emplace_back(found->second, next);
    }
  }
  return {};
}

std::string describeWait(int rank, int ranks, Seconds waited, std::string_view awaited, std::string_view call) {
  return text("rank {} of {} has waited {:.1f} s for {} in {}", rank, ranks, waited.count(), awaited, call);
}

std::string describeWait(int rank, int ranks, const WaitView& wait) {
  const bool forItself = wait.awaited == std::vector{rank} && !wait.needsTheirCalls;
  return describeWait(rank, ranks, wait.waited, forItself ? "its own thread" : nameRanks(wait.awaited), wait.what);
}

std::string describeWait(const Survey& survey, RankIndex waiter) {
  const std::vector<RankView>& ranks = survey.communicators[waiter.communicator].ranks;
  return ranks[waiter.rank].wait ? describeWait(waiter.rank, static_cast<int>(ranks.size()), *ranks[waiter.rank].wait)
                                 : "";
}

}  // namespace tutti
