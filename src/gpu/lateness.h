// Keeps a resident kernel from spinning while a peer has not even made its call: the stream waits instead, which takes
// no multiprocessor.
//
// Threads that are forced onto one GPU wait on the host instead, both before and after each launch. Whatever follows a
// spinning kernel on its stream can keep another stream's kernel from starting, so it must come after theirs.
#pragma once

#include "gpu/patience.h"

namespace tutti::gpu {

class Lateness {
 public:
  explicit Lateness(Station& station) : station_(station), patience_(station) {}

  void arrive(std::span<const Call> batch);
  // Once it gives true, the stream has any waits that it needs.
  bool mayLaunch(Duration stalled);
  void launched(std::span<const Call> batch);
  bool mayGoOn(Duration stalled);
  void abandon() noexcept { patience_.stopWaiting(); }

 private:
  void count(std::span<const Call> batch, Arrivals RankSignals::*counts);
  void expect(int peer, const std::atomic<std::uint64_t>& count, std::uint64_t least);

  Station& station_;
  Patience patience_;
  bool sharesContext_ = station_.ranksInContext() > 1;
  bool streamMayWait_ = driver().hardwareQueues() > 1;  // A wait would hold up every stream in its queue.
  std::vector<Patience::Expectation> onThisGpu_;
  std::vector<Patience::Expectation> elsewhere_;
};

}  // namespace tutti::gpu
