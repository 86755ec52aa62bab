#include "net/reactor.h"

#include <sys/epoll.h>

#include <algorithm>
#include <list>
#include <mutex>

#include "base/error.h"
#include "base/shared_by_key.h"

namespace tutti::net {
namespace {

using namespace std::chrono_literals;

constexpr Duration kBusyCheckInterval = 50ms;
constexpr Duration kTimeBeforeParking = 100ms;
constexpr Duration kPauseAfterFault = 20ms;

}  // namespace

// The descriptors of a running task change from round to round, which suits poll(). Those of a parked one do not, so
// they lie in an epoll set, where they cost nothing.
class Reactor {
 public:
  explicit Reactor(const char* name)
      : parked_(checkSystem(epoll_create1(EPOLL_CLOEXEC), "create an epoll set")),
        thread_(startThread(name, [this](const std::stop_token& stop) { run(stop); })) {}

  void add(Task& task) {
    const std::lock_guard lock(mutex_);
    entries_.push_back({&task});
    eventFd_.signal();
  }

  void remove(Task& task) {
    const std::lock_guard lock(mutex_);
    const auto entry = std::ranges::find(entries_, &task, &Entry::task);
    unpark(*entry);
    entries_.erase(entry);
    eventFd_.signal();  // A socket stays open for as long as poll() waits for it.
  }

 private:
  struct Entry {
    Task* task;
    bool isParked = false;
    std::vector<pollfd> watched{};
    Clock::time_point due{};
    Clock::time_point lastActive = Clock::now();
  };

  void run(const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { eventFd_.signal(); });
    Poller poller;
    while (!stop.stop_requested()) {
      try {
        poller.wait(prepare(poller) - Clock::now());
        dispatch(poller);
      } catch (const std::exception&) {  // A shortage of memory. No event is lost, so the next round may do better.
        poller = {};
        std::this_thread::sleep_for(kPauseAfterFault);
      }
    }
  }

  // Gives the time of the next round.
  Clock::time_point prepare(Poller& poller) {
    const std::lock_guard lock(mutex_);
    const Clock::time_point now = Clock::now();
    if (now >= nextBusyCheck_) checkBusy(now);
    poller.add(eventFd_.descriptor());
    poller.add(parked_.get());
    Clock::time_point next = nextBusyCheck_;
    for (Entry& entry : entries_) {
      if (entry.isParked) continue;
      const std::size_t first = poller.watched().size();
      entry.due = std::min(entry.due, now + entry.task->watch(poller));
      const std::span<const pollfd> own = poller.watched().subspan(first);
      entry.watched.assign(own.begin(), own.end());
      next = std::min(next, entry.due);
      if (now - entry.lastActive > kTimeBeforeParking) park(entry);
    }
    return next;
  }

  void checkBusy(Clock::time_point now) {
    nextBusyCheck_ = now + kBusyCheckInterval;
    for (Entry& entry : entries_) {
      if (!entry.task->isBusy(now)) continue;
      entry.lastActive = now;
      unpark(entry);
    }
  }

  void dispatch(const Poller& poller) {
    const std::lock_guard lock(mutex_);
    if (poller.mayBeReady(eventFd_.descriptor())) eventFd_.clear();
    const Clock::time_point now = Clock::now();
    std::array<epoll_event, 64> events{};
    const int count = poller.mayBeReady(parked_.get()) ? epoll_wait(parked_.get(), events.data(), events.size(), 0) : 0;
    for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
      Entry& entry = *static_cast<Entry*>(event.data.ptr);
      entry.lastActive = now;
      unpark(entry);
    }
    const auto isReady = [&](const pollfd& watched) { return poller.mayBeReady(watched.fd); };
    for (Entry& entry : entries_) {
      if (entry.isParked) continue;
      const bool woken = std::ranges::any_of(entry.watched, isReady);
      if (woken) entry.lastActive = now;
      if (!woken && now < entry.due) continue;
      entry.due = Clock::time_point::max();
      entry.task->advance(poller);
    }
  }

  // If the kernel cannot add a descriptor, the task just goes on running.
  void park(Entry& entry) {
    entry.isParked = true;
    for (const pollfd& watched : entry.watched) {
      epoll_event event{.events = EPOLLIN | ((watched.events & POLLOUT) != 0 ? EPOLLOUT : 0U), .data = {.ptr = &entry}};
      if (epoll_ctl(parked_.get(), EPOLL_CTL_ADD, watched.fd, &event) < 0) return unpark(entry);
    }
  }

  void unpark(Entry& entry) {
    if (!std::exchange(entry.isParked, false)) return;
    for (const pollfd& watched : entry.watched) epoll_ctl(parked_.get(), EPOLL_CTL_DEL, watched.fd, nullptr);
    entry.due = {};
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
  Clock::time_point nextBusyCheck_;
  EventFd eventFd_;
  FileDescriptor parked_;
  std::jthread thread_;
};

Registration::Registration(const char* thread, Task& task)
    : reactor_(sharedByKey<Reactor>(hashText(thread), [&] { return std::make_shared<Reactor>(thread); })), task_(task) {
  reactor_->add(task);
}

Registration::~Registration() { reactor_->remove(task_); }

}  // namespace tutti::net
