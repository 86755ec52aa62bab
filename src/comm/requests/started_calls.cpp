#include "comm/requests/started_calls.h"

#include <algorithm>

namespace tutti {

CallKinds StartedCalls::kinds() const {
  CallKinds kinds = kInRequests;
  for (const Queue& queue : queues_) kinds |= kindOf(queue.first->call.shape);
  return kinds;
}

StartedCalls::Queue* StartedCalls::find(Queue::Kind kind, int peer) {
  const auto found = std::find_if(queues_.begin(), queues_.end(),
                                  [&](const Queue& queue) { return queue.kind == kind && queue.peer == peer; });
  return found != queues_.end() ? &*found : nullptr;
}

void StartedCalls::start(Communicator& communicator, StartedCall& started) {
  CommResources& resources = communicator.resources();
  const Shape& shape = started.call.shape;
  const bool toSelf = shape.isTransfer() && shape.peer == communicator.rank();
  const Queue::Kind kind = !shape.isTransfer()                    ? Queue::kCollectives
                           : shape.collective == Collective::Send ? Queue::kSends
                                                                  : Queue::kReceives;
  const int peer = shape.isTransfer() ? shape.peer : Queue::kNoPeer;
  if (Queue* queue = find(kind, peer)) {
    queue->last = queue->last->next = &started;
  } else {
    queues_.push_back({kind, peer, &started, &started});
  }
  if (toSelf) return;
  // The peers see the call from now on, but this rank counts as waiting only while the program waits.
  resources.control().enter({&started.call, 1}, kInRequests);
  resources.control().exit();
}

bool StartedCalls::advance(Communicator& communicator, Duration stalled, Scope scope) {
  bool moved = false;
  stalled_ = stalled;
  try {
    CommResources& resources = communicator.resources();
    for (Queue& queue : queues_) {
      if (queue.kind == Queue::kReceives && scope == Scope::AllButReceives) continue;
      if (queue.peer != communicator.rank()) {
        moved |= advanceFirst(resources.executor(), queue);
      } else if (queue.kind == Queue::kReceives) {
        moved |= copyToSelf(queue);
      }
    }
    resources.control().notePoll(moved);
    if (moved) std::erase_if(queues_, [](const Queue& queue) { return queue.first == nullptr; });
    if (!empty()) resources.health().check();
  } catch (...) {
    failAll(communicator.anyResources());
    return true;
  }
  return moved;
}

bool StartedCalls::advanceFirst(Executor& executor, Queue& queue) {
  if (!queue.step && queue.kind == Queue::kCollectives) {
    executor.begin({&queue.first->call, 1});
    queue.step = [this, &executor] { return executor.advance(stalled_); };
  } else if (!queue.step) {
    queue.step = executor.beginIndependent(queue.first->call);
  }
  const Progress progress = queue.step();
  if (progress == Progress::Done) finishFirst(queue);
  return progress != Progress::Blocked;
}

bool StartedCalls::copyToSelf(Queue& receives) {
  Queue* sends = find(Queue::kSends, receives.peer);
  if (sends == nullptr) return false;
  const Call& send = sends->first->call;
  const Call& receive = receives.first->call;
  if (send.shape.signature() != receive.shape.signature()) {
    throw mismatch(0, receives.peer, send.shape, receives.peer, receive.shape);
  }
  std::copy_n(send.input, send.shape.bytes, receive.output);
  finishFirst(*sends);
  finishFirst(receives);
  return true;
}

void StartedCalls::finishFirst(Queue& queue) {
  queue.step = nullptr;
  std::exchange(queue.first, queue.first->next)->done.store(true, std::memory_order_release);
}

void StartedCalls::failAll(CommResources& resources) {
  resources.executor().abandon();
  const Error error = resources.failCall(currentError());
  for (Queue& queue : queues_) {
    for (; queue.first != nullptr; finishFirst(queue)) {
      queue.first->failure = error;
      poisonOutputs({&queue.first->call, 1}, resources.control().rank(), resources.control().rankCount());
    }
  }
  queues_.clear();
}

}  // namespace tutti
