#include "gpu/lifetime/deferred_freer.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/immortal.h"

namespace tutti::gpu {
namespace {

bool isUnused(const std::shared_ptr<Site>& site) { return site.use_count() == 1; }

bool isIdle(const std::shared_ptr<Site>& site) {
  try {
    return site->idle();
  } catch (const Error&) {
    return true;  // A broken context runs nothing.
  }
}

// Nothing tells when a graph is launched. A free between two ranks' launches would wait for the first, and meanwhile
// keep the second out of the driver.
bool staysIdle(const std::shared_ptr<Site>& site) { return !site->mayReplayForSiblings() && isIdle(site); }

}  // namespace

Custodian::Launch::Launch() {
  Custodian& custodian = get();
  ++custodian.launches_;
  while (custodian.freeing_) std::this_thread::sleep_for(std::chrono::microseconds(20));
}

Custodian::Launch::~Launch() { --get().launches_; }

Custodian& Custodian::get() { return immortal<Custodian>(); }

void Custodian::keep(std::shared_ptr<Site> site) {
  const std::lock_guard lock(mutex_);
  sites_.push_back(std::move(site));
  if (thread_.joinable()) return;
  thread_ = startThread("tutti-custodian", [this](const std::stop_token& stop) { makeRounds(stop); });
  // The thread must not call the GPU runtime while that shuts down.
  if (std::exchange(process_, processToken()) == 0) std::atexit([] { get().stopThread(); });
}

void Custodian::stopThread() {
  if (process_ != processToken()) return;
  std::jthread joinedOutsideTheLock;
  const std::lock_guard lock(mutex_);
  joinedOutsideTheLock = std::move(thread_);
}

void Custodian::keepWhile(Memory memory, std::function<bool()> isMapped) {
  const std::lock_guard lock(mutex_);
  loans_.push_back({std::move(memory), std::move(isMapped)});
}

void Custodian::discard(std::shared_ptr<void> resource) {
  const std::lock_guard lock(mutex_);
  discarded_.push_back(std::move(resource));
}

void Custodian::collect() noexcept {
  std::jthread joinedOutsideTheLock;
  const std::lock_guard lock(mutex_);
  freeIfQuiet();
  if (holdsNothing()) joinedOutsideTheLock = std::move(thread_);
}

// The device may be waiting for the custodian's thread to lift a stream's wait.
void Custodian::freeNow() {
  std::vector<std::shared_ptr<void>> freedOutsideTheLock;
  const std::lock_guard lock(mutex_);
  freedOutsideTheLock.swap(discarded_);
  for (std::shared_ptr<Site>& site : sites_) {
    if (isUnused(site) && isIdle(site)) freedOutsideTheLock.push_back(std::move(site));
  }
  std::erase(sites_, nullptr);
}

bool Custodian::hasWorkBeside(const Site& site) {
  const std::lock_guard lock(mutex_);
  return std::any_of(sites_.begin(), sites_.end(),
                     [&](const auto& other) { return other.get() != &site && !isIdle(other); });
}

void Custodian::freeIfQuiet() {
  const auto isOver = std::mem_fn(&Loan::isOver);
  if (discarded_.empty() && std::none_of(sites_.begin(), sites_.end(), isUnused) &&
      std::none_of(loans_.begin(), loans_.end(), isOver)) {
    return;
  }
  freeing_ = true;
  if (launches_ == 0 && std::all_of(sites_.begin(), sites_.end(), staysIdle)) {
    discarded_.clear();
    std::erase_if(sites_, isUnused);
    std::erase_if(loans_, isOver);
  }
  freeing_ = false;
}

void Custodian::addChore(const void* owner, std::function<void()> chore) {
  const std::lock_guard lock(choresMutex_);
  chores_[owner] = std::move(chore);
}

void Custodian::removeChore(const void* owner) {
  const std::lock_guard lock(choresMutex_);
  chores_.erase(owner);
}

void Custodian::makeRounds(const std::stop_token& stop) {
  std::unique_lock choresLock(choresMutex_);
  while (!wake_.wait_for(choresLock, stop, kRoundInterval, [&] { return stop.stop_requested(); })) {
    for (const auto& [owner, chore] : chores_) {
      try {
        chore();
      } catch (const Error&) {  // The program's next call meets the same fault, and reports it.
      }
    }
    choresLock.unlock();
    {
      const std::lock_guard lock(mutex_);
      freeIfQuiet();
      // No later call may come to collect this thread.
      if (holdsNothing() && thread_.get_id() == std::this_thread::get_id()) return thread_.detach();
    }
    choresLock.lock();
  }
}

}  // namespace tutti::gpu
