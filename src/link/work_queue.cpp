#include "link/work_queue.h"

namespace tutti {

void Chains::link(std::span<const Call> calls) {
  heads_.clear();
  if (following_.size() < calls.size()) {
    heads_.reserve(calls.size());
    following_.resize(calls.size());
  }
  for (int call = 0; call < std::ssize(calls); ++call) {
    following_[call] = kEnd;
    int& last = lastOfChain_[chainOf(calls[call].shape)];
    if (last == kEnd) {
      heads_.push_back(call);
    } else {
      following_[last] = call;
    }
    last = call;
  }
  for (const int head : heads_) lastOfChain_[chainOf(calls[head].shape)] = kEnd;
}

void WorkQueue::load(std::span<const Call> calls) {
  calls_ = calls;
  runs_.clear();
  waiting_.clear();
  if (calls.size() == 1) {
    runs_.emplace_back(calls[0], rank_, geometry_);
    return;
  }
  chains_.link(calls);
  dependencies_.find(calls);
  waiting_ = chains_.heads();
  startWhatMay();
}

void WorkQueue::startWhatMay() {
  std::erase_if(waiting_, [&](int call) {
    if (!dependencies_.mayStart(call)) return false;
    runs_.emplace_back(calls_[call], rank_, geometry_);
    return true;
  });
}

bool WorkQueue::renew() {
  for (std::size_t index = runs_.size(); index-- > 0;) {
    ActiveCall& run = runs_[index];
    if (!run.pipeline.done()) continue;
    if (calls_.size() > 1) {
      const auto call = static_cast<int>(run.call - calls_.data());
      dependencies_.noteDone(call);
      const int next = chains_.after(call);
      if (next != Chains::kEnd && dependencies_.mayStart(next)) {
        run = ActiveCall(calls_[next], rank_, geometry_);
        continue;
      }
      if (next != Chains::kEnd) waiting_.push_back(next);
    }
    if (index + 1 < runs_.size()) run = runs_.back();
    runs_.pop_back();
  }
  if (!waiting_.empty()) startWhatMay();
  return !runs_.empty();
}

}  // namespace tutti
