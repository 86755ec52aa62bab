// Tutti on host memory, compared only with itself.
#include <cstring>

#include "busy_loops.h"
#include "host_rank.h"
#include "perf/job.h"

namespace tutti::cli::bench {
namespace {

void timeSizes(const Library& library, Member& member, const Plan& plan) {
  HostRank rank(library, member, plan, plan.mostBytes());
  for (const Call& call : plan.calls()) rank.add({rank.tutti("Tutti", call)});
  rank.measure();
}

void compareTypes(const Library& library, Member& member, const Plan& plan) {
  HostRank rank(library, member, plan, plan.mostBytes());
  for (const Call& call : plan.calls()) {
    std::vector<Variant> variants;
    for (const DataType type : {DataType::Float32, DataType::Bfloat16, DataType::Float16}) {
      Call typed = call;
      typed.type = type;
      variants.push_back(rank.tutti(std::string(labelOf(type)), typed.sizedTo(call.bytes())));
    }
    rank.add(variants);
  }
  rank.measure();
}

void compareGrouping(const Library& library, Member& member, const Plan& plan) {
  HostRank rank(library, member, plan, Batching::kGroupCalls * plan.mostBytes());
  for (const Call& call : plan.calls()) {
    rank.add({rank.tutti("one by one", call), {"group", call, rank.areas(), inOneGroup(rank.communicator())}},
             Batching::ofGroup());
  }
  rank.measure();
}

void compareWithBusyMachine(const Library& library, Member& member, const Plan& plan) {
  BusyLoops loops(member);
  HostRank rank(library, member, plan, plan.mostBytes());
  for (const Call& call : plan.calls()) {
    std::vector<Variant> variants{rank.tutti("quiet", call), rank.tutti("busy", call)};
    variants[0].beforeTurn = [&] { loops.pause(); };
    variants[1].beforeTurn = [&] { loops.start(); };
    rank.add(variants, Batching::lasting(0.15));
  }
  rank.measure();
}

// The first communicator of new processes: its creation, its memory once it has made the plan's calls, and a split.
void measureStart(const Library& library, Member& member, const Plan& plan) {
  const std::unique_ptr<Device> device = openDevice(Memory::Host, 0);
  const Areas areas = ordinaryAreas(*device, plan.mostBytes());
  for (const Buffer& area : {areas.send, areas.receive}) std::memset(area.get(), 0, plan.mostBytes());
  const auto jobBytes = [&] {
    member.barrier();
    return member.sum(residentHostBytes());
  };
  const double bytesBefore = jobBytes();

  const int rank = member.firstRank();
  std::optional<Communicator> world;
  const Interval init = timeTogether(member, [&] {
    world.emplace(library, *device, member.fromLeader([&] { return library.newId(); }), rank, plan.ranks);
  });
  report(member, "init", init.seconds());

  for (const Call& call : plan.calls()) world->issue(call, areas.operands());
  report(member, "memory", (jobBytes() - bytesBefore) / plan.ranks);

  ncclComm_t half = nullptr;
  const Interval split =
      timeTogether(member, [&] { library.commSplit(world->handle(), rank % 2, rank, &half, nullptr); });
  int members = 1;
  library.allReduce(&members, &members, 1, ncclInt32, ncclSum, half, nullptr);
  if (members != (plan.ranks + 1 - rank % 2) / 2) throw std::runtime_error("a split gave the wrong ranks");
  report(member, "split", split.seconds());
  member.barrier();
  library.commDestroy(half);
}

using Subject = void (*)(const Library&, Member&, const Plan&);
constexpr std::array<Named<Subject>, 5> kSubjects{{{"sizes", timeSizes},
                                                   {"types", compareTypes},
                                                   {"group", compareGrouping},
                                                   {"busy", compareWithBusyMachine},
                                                   {"start", measureStart}}};

int run(std::span<char*> arguments) {
  const Flags flags(arguments, {{"--subject", "sizes"}});
  if (flags.wantsHelp()) return 0;
  const Subject subject = parseChoice("--subject", flags.text("--subject"), kSubjects).value;
  const Plan plan(flags);
  announceMemory(Memory::Host);
  const Library library(Library::tuttiPath());
  int status = 0;
  for (int job = 0; job < (subject == measureStart ? plan.passes : 1); ++job) {
    status |= runJob({{plan.ranks, 1, 1}, std::nullopt, kStallSeconds}, [&](Member& member) {
      subject(library, member, plan);
      return 0;
    });
  }
  return status;
}

}  // namespace
}  // namespace tutti::cli::bench

int main(int argc, char** argv) {
  return tutti::cli::exitStatusOf(argv[0], [&] { return tutti::cli::bench::run({argv + 1, argv + argc}); });
}
