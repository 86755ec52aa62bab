// One thread that waits for the descriptors of many tasks, such as those of all the communicators of a process.
#pragma once

#include <memory>

#include "net/socket.h"

namespace tutti::net {

// Its methods run on the reactor's thread, and must not block for long.
class Task {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  // Adds its descriptors, which must stay open until the next advance(). Gives the longest wait until that.
  virtual Duration watch(Poller& poller) = 0;
  virtual void advance(const Poller& poller) = 0;
  // A task that has been neither busy nor woken for a moment is parked: it advances again only when a descriptor is
  // ready or this returns true. A data call makes no system call to say that it has begun, so this is polled 20 times a
  // second, and must be cheap.
  virtual bool isBusy(Clock::time_point now) = 0;
};

class Reactor;

// Keeps a task running for as long as it lives. The tasks of a process that name the same thread share it.
class Registration {
 public:
  Registration(const char* thread, Task& task);
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration();

 private:
  std::shared_ptr<Reactor> reactor_;
  Task& task_;
};

}  // namespace tutti::net
