#include "symbolic.h"

#include <deque>
#include <map>
#include <numeric>
#include <span>
#include <stdexcept>

#include "base/text.h"
#include "plan/copy_reduce.h"

namespace tutti::symbolic {
namespace {

using Chunk = std::vector<Symbol>;

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::logic_error(otherwise);
}

Chunk reduceInOrder(const std::vector<Chunk>& sources, bool reduces) {
  require(!sources.empty() && (reduces || sources.size() == 1), "a step has the wrong number of sources");
  Chunk total = sources[0];
  for (const Chunk& source : std::span(sources).subspan(1)) {
    for (std::size_t index = 0; index < total.size(); ++index) {
      Symbol& sum = total[index];
      const Symbol next{sum.offset, static_cast<std::int16_t>(sum.firstRank + sum.count), 1};
      require(source[index] == next, "a reduction is not of whole inputs in rank order");
      ++sum.count;
    }
  }
  return total;
}

// A slot is taken from when it is written until it is read, or until its reply is.
struct Link {
  std::deque<std::pair<Chunk, Route>> messages;
  std::deque<Chunk> replies;

  int taken() const { return static_cast<int>(messages.size() + replies.size()); }
};

class Rank {
 public:
  Rank(const Trial& trial, const Schedule& toRun) : schedule(toRun), pipeline(toRun.stageCount, toRun.passes) {
    const Extent extent = extentOf(trial.shape, toRun.rank, toRun.ranks);
    const std::size_t inputBytes = extent.inputBlocks * trial.shape.bytes;
    const std::size_t outputBytes = extent.outputBlocks * trial.shape.bytes;
    memory_.resize(inputBytes + outputBytes);
    const std::size_t own = toRun.rank * trial.shape.bytes;
    const bool inPlace = trial.inPlace && inputBytes != 0 && outputBytes != 0;
    input = std::span(memory_).subspan(inPlace && inputBytes < outputBytes ? own : 0, inputBytes);
    output = std::span(memory_).subspan(!inPlace ? inputBytes : outputBytes < inputBytes ? own : 0, outputBytes);
    for (std::uint32_t offset = 0; offset < inputBytes; ++offset) {
      input[offset] = {offset, static_cast<std::int16_t>(toRun.rank), 1};
    }
  }

  const Stage& stage() const { return schedule.stages[pipeline.stage()]; }

  void checkOutput(const Shape& shape) const {
    for (std::size_t offset = 0; offset < output.size(); ++offset)
      require(output[offset] == expectedOutput(shape, schedule.ranks, schedule.rank, offset), "a wrong output");
  }

  Schedule schedule;
  Pipeline pipeline;
  std::span<Symbol> input;
  std::span<Symbol> output;

 private:
  Chunk memory_;
};

class Machine {
 public:
  Machine(const Trial& trial, const std::vector<Schedule>& schedules) : trial_(trial) {
    ranks_.reserve(schedules.size());
    for (const Schedule& schedule : schedules) ranks_.emplace_back(trial, schedule);
  }

  void run(std::mt19937& random) {
    std::vector<Rank*> unfinished;
    for (Rank& rank : ranks_) unfinished.push_back(&rank);
    while (!unfinished.empty()) {
      std::shuffle(unfinished.begin(), unfinished.end(), random);
      const auto next = std::find_if(unfinished.begin(), unfinished.end(), [&](Rank* rank) { return ready(*rank); });
      require(next != unfinished.end(), "deadlock");
      Rank& rank = **next;
      // Running as far as possible fills the links.
      for (int stages = random() % 2 == 0 ? 1 : 1000; stages > 0 && !rank.pipeline.done() && ready(rank); --stages) {
        forEachOwner(rank.schedule, rank.stage(),
                     [&](int owner) { execute(rank, rank.schedule.step(rank.stage(), rank.pipeline.pass(), owner)); });
        rank.pipeline.next();
      }
      if (rank.pipeline.done()) unfinished.erase(next);
    }
  }

  void checkResults() const {
    for (const auto& [key, link] : links_) require(link.taken() == 0, "a message was never read");
    for (const Rank& rank : ranks_) rank.checkOutput(trial_.shape);
  }

 private:
  Link& link(int sender, int receiver, Route route) {
    if (route == Route::Reply) std::swap(sender, receiver);
    return links_[{sender, receiver, route == Route::Multicast}];
  }

  bool ready(const Rank& rank) {
    const int self = rank.schedule.rank;
    const Ends& from = rank.stage().from;
    const Ends& to = rank.stage().to;
    for (int peer = 0; peer < rank.schedule.ranks; ++peer) {
      if (from.peers.has(peer, self)) {
        const Link& in = link(peer, self, from.route);
        if (from.route == Route::Reply ? in.replies.empty() : in.messages.empty()) return false;
      }
      if (to.peers.has(peer, self) && to.route != Route::Reply &&
          link(self, peer, to.route).taken() >= trial_.linkDepth) {
        return false;
      }
    }
    return true;
  }

  Chunk receive(int self, int peer, const Step& step) {
    Link& in = link(peer, self, step.from.route);
    Chunk chunk;
    if (step.from.route == Route::Reply) {
      chunk = std::move(in.replies.front());
      in.replies.pop_front();
    } else {
      const bool replies = step.to.route == Route::Reply && step.to.peers.has(peer, self);
      require(replies == (in.messages.front().second == Route::Request), "a request and its reply do not pair up");
      chunk = std::move(in.messages.front().first);
      in.messages.pop_front();
    }
    require(chunk.size() == step.bytes, "the ends of a link disagree on a chunk's size");
    return chunk;
  }

  void execute(Rank& rank, const Step& step) {
    const int self = rank.schedule.rank;
    std::vector<Chunk> sources;
    for (int peer = 0; peer < rank.schedule.ranks; ++peer) {
      if (step.from.peers.has(peer, self)) sources.push_back(receive(self, peer, step));
      if (peer != self || !step.from.local) continue;
      require(step.inputOffset + step.bytes <= rank.input.size(), "a read outside the input");
      const auto part = rank.input.subspan(step.inputOffset, step.bytes);
      sources.emplace_back(part.begin(), part.end());
    }
    const Chunk result = reduceInOrder(sources, step.reduces);
    if (step.to.local) {
      require(step.outputOffset + step.bytes <= rank.output.size(), "a write outside the output");
      std::copy(result.begin(), result.end(), rank.output.subspan(step.outputOffset).begin());
    }
    for (int peer = 0; peer < rank.schedule.ranks; ++peer) {
      if (step.to.peers.has(peer, self)) {
        send(link(self, peer, step.to.route), result, step.to.route);
      } else {
        require(peer == self || step.to.route != Route::Multicast, "a multicast leaves a peer out");
      }
    }
  }

  void send(Link& out, const Chunk& chunk, Route route) const {
    const LinkGeometry& geometry = trial_.geometry;
    require(route == Route::Direct || geometry.multicastSlotBytes != 0, "a route that the links lack");
    require(chunk.size() <= (route == Route::Multicast ? geometry.multicastSlotBytes : geometry.collectiveSlotBytes),
            "a chunk is larger than its slot");
    if (route == Route::Reply) {
      out.replies.push_back(chunk);
    } else {
      out.messages.emplace_back(chunk, route);
    }
  }

  const Trial& trial_;
  std::vector<Rank> ranks_;
  std::map<std::tuple<int, int, bool>, Link> links_;
};

}  // namespace

Symbol expectedOutput(const Shape& shape, int ranks, int rank, std::size_t offset) {
  const auto symbol = [](std::size_t at, std::size_t firstRank, int count) {
    return Symbol{static_cast<std::uint32_t>(at), static_cast<std::int16_t>(firstRank),
                  static_cast<std::int16_t>(count)};
  };
  const std::size_t ownBlock = rank * shape.bytes + offset % shape.bytes;
  switch (shape.collective) {
    case Collective::ReduceScatter:
      return symbol(ownBlock, 0, ranks);
    case Collective::Broadcast:
      return symbol(offset, shape.peer, 1);
    case Collective::AllGather:
    case Collective::Gather:
      return symbol(offset % shape.bytes, offset / shape.bytes, 1);
    case Collective::AllToAll:
      return symbol(ownBlock, offset / shape.bytes, 1);
    case Collective::Scatter:
      return symbol(ownBlock, shape.peer, 1);
    case Collective::AllReduce:
    case Collective::Reduce:
      return symbol(offset, 0, ranks);
    case Collective::Scan:
      return symbol(offset, 0, rank + 1);
    case Collective::Exscan:
      return symbol(offset, 0, rank);
    case Collective::Send:
    case Collective::Recv:
    case Collective::Local:
    case Collective::PutSignal:
    case Collective::WaitSignal:
      break;
  }
  throw std::logic_error("not a collective");
}

std::vector<Collective> allCollectives() {
  std::vector<Collective> all;
  for (unsigned value = 0; value < kMostCollectives; ++value) {
    if (const Shape shape{0, static_cast<Collective>(value)}; shape.isCollective()) all.push_back(shape.collective);
  }
  return all;
}

std::vector<Schedule> schedulesFor(const Trial& trial) {
  std::vector<Schedule> schedules(trial.geometry.ranks);
  for (int rank = 0; rank < trial.geometry.ranks; ++rank)
    schedules[rank] = scheduleFor(trial.shape, rank, trial.geometry);
  return schedules;
}

std::string verifyPeerReads(const Trial& trial, std::mt19937& random) {
  const int ranks = trial.geometry.ranks;
  std::vector<Rank> all;
  all.reserve(ranks);
  for (const Schedule& schedule : schedulesFor(trial)) all.emplace_back(trial, schedule);
  std::vector<int> readsDone(ranks);
  const auto tryRead = [&](int rank) {
    if (readsDone[rank] == peerReadCount(trial.shape, rank, ranks)) return false;
    const PeerRead read = peerReadOf(trial.shape, rank, ranks, readsDone[rank], 8);
    if (read.ofResult && readsDone[read.sources.first] == 0) return false;
    std::vector<Chunk> sources;
    for (const Rank& source : std::span(all).subspan(read.sources.first, read.sources.count())) {
      const std::span<Symbol> buffer = read.ofResult ? source.output : source.input;
      require(read.blockOffset + read.range.start + read.range.bytes <= buffer.size(), "a read outside a buffer");
      const auto part = buffer.subspan(read.blockOffset + read.range.start, read.range.bytes);
      sources.emplace_back(part.begin(), part.end());
    }
    const std::size_t at = read.outputOffset + read.range.start;
    require(at + read.range.bytes <= all[rank].output.size(), "a write outside the output");
    std::ranges::copy(reduceInOrder(sources, trial.shape.is<Data::Reduced>()), all[rank].output.subspan(at).begin());
    ++readsDone[rank];
    return true;
  };
  try {
    std::vector<int> order(ranks);
    std::iota(order.begin(), order.end(), 0);
    do {
      std::ranges::shuffle(order, random);
    } while (std::ranges::any_of(order, tryRead));
    for (const Rank& rank : all) rank.checkOutput(trial.shape);
    return {};
  } catch (const std::logic_error& error) {
    return text("{} in {} on {} ranks", error.what(), describe(trial.shape), ranks);
  }
}

std::string verify(const Trial& trial, const std::vector<Schedule>& schedules, std::mt19937& random) {
  try {
    Machine machine(trial, schedules);
    machine.run(random);
    machine.checkResults();
    return {};
  } catch (const std::logic_error& error) {
    return text("{} in {} on {} ranks{}", error.what(), describe(trial.shape), trial.geometry.ranks,
                trial.inPlace ? ", in place" : "");
  }
}

}  // namespace tutti::symbolic
