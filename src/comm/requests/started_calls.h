// Runs the calls of a CPU rank's requests. Unlike those of a group, each ends by itself, and more may start at any
// time. Calls that must match in order share a queue: the collectives, the sends to one peer, or the receives from one
// peer. Only the first call of each queue runs, and the queues progress independently.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "comm/communicator.h"

namespace tutti {

struct StartedCall {
  explicit StartedCall(const Call& wanted) : call(wanted) {}

  Call call;
  std::optional<Error> failure;
  std::atomic<bool> done = false;  // From then on its owner may destroy it.
  StartedCall* next = nullptr;     // In its queue.
};

// For one thread at a time. It must be the only user of the communicator's executor until it is empty.
class StartedCalls {
 public:
  bool empty() const { return queues_.empty(); }
  // The kinds of call that are running, for the watchdog.
  CallKinds kinds() const;

  void start(Communicator& communicator, StartedCall& started);
  enum class Scope { All, AllButReceives };
  // Returns whether anything moved.
  bool advance(Communicator& communicator, Duration stalled, Scope scope);

 private:
  struct Queue {
    enum Kind { kCollectives, kSends, kReceives };
    static constexpr int kNoPeer = -1;  // For the collectives.

    Kind kind;
    int peer;
    StartedCall* first;
    StartedCall* last;
    std::function<Progress()> step{};  // Advances the first call. Empty until that has begun.
  };

  Queue* find(Queue::Kind kind, int peer);
  bool advanceFirst(Executor& executor, Queue& queue);
  bool copyToSelf(Queue& receives);
  static void finishFirst(Queue& queue);
  void failAll(CommResources& resources);

  std::vector<Queue> queues_;
  Duration stalled_{};
};

}  // namespace tutti
