#include "bootstrap/root.h"

#include <algorithm>
#include <map>

#include "base/immortal.h"
#include "base/log.h"
#include "bootstrap/root_state.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;
using net::Frame;

constexpr Duration kTimeToFlush = 5s;

struct IssuedIds {
  std::mutex mutex;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::unique_ptr<BootstrapRoot>>
      bootstrapRoots;  // By process and name.
};

Error asBootstrapRoots(const Error& fault) {
  return {fault.status(), text("the process that convenes the hosts: {}", fault.what())};
}

}  // namespace

BootstrapRoot::BootstrapRoot(const JobId& id, const Settings& settings, std::function<void()> onEnd)
    : id_(id), onEnd_(std::move(onEnd)) {
  service_.emplace(settings, id.kind == JobId::Kind::Fixed ? id.addressList : net::AddressList{}, id.secret, id.name,
                   hooks());
}

BootstrapRoot::BootstrapRoot(const JobId& id, const Settings& settings, int ownRank) : id_(id), ownRank_(ownRank) {
  service_.emplace(settings, net::AddressList{}, id.secret, id.name, hooks());
}

BootstrapRoot::BootstrapRoot(const JobId& id, const net::Service& neighbour) : id_(id) {
  service_.emplace(neighbour, id.name, hooks());
}

BootstrapRoot::~BootstrapRoot() { service_.reset(); }

void BootstrapRoot::setFinalError(const Error& error) {
  const std::lock_guard lock(mutex_);
  finalError_ = error;
}

void BootstrapRoot::admit(net::FrameSocket line, Frame join) {
  const std::lock_guard lock(mutex_);
  try {
    if (!eventFd_) {
      raiseDescriptorLimit();  // Each host takes one.
      eventFd_.emplace();
    }
    if (!thread_.joinable())
      thread_ = startThread("tutti-bootstrap", [this](const std::stop_token& stop) { run(stop); });
  } catch (const std::exception&) {
    return line.send(Frame(BootstrapMessage::Failure).putError(asBootstrapRoots(currentError())));
  }
  callers_.emplace_back(std::move(line), std::move(join));
  eventFd_->signal();
}

net::Service::Hooks BootstrapRoot::hooks() {
  return {[this](net::FrameSocket line, Frame join) { admit(std::move(line), std::move(join)); },
          [this](const Error& error) {
            const std::lock_guard lock(mutex_);
            if (thread_.joinable()) fault_ = error;
          }};
}

void BootstrapRoot::run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { eventFd_->signal(); });
  try {
    RootState rootState(id_, ownRank_);
    net::Poller poller;
    for (auto deadline = Clock::time_point::max(); !rootState.isOver() && Clock::now() < deadline;) {
      // This process's own rank may be through before the other hosts have been told.
      const bool stopping = stop.stop_requested();
      poller.add(eventFd_->descriptor());
      rootState.watch(poller);
      poller.wait(stopping && rootState.canStop() ? 0ms : rootState.longestWait());
      eventFd_->clear();
      std::unique_lock lock(mutex_);
      auto callers = std::exchange(callers_, {});
      if (fault_) rootState.breakOff(asBootstrapRoots(*fault_));
      // After the roll, only a volunteer need not wait for the outcome: its own rank tells a bootstrap root above.
      if (finalError_ && (ownRank_ || !rootState.hasSentPeerTable())) rootState.breakOff(*finalError_);
      lock.unlock();
      for (auto& [line, join] : callers) rootState.admit(std::move(line), std::move(join));
      rootState.advance(poller);
      if (stopping && rootState.canStop()) return;
      if (stopping) deadline = std::min(deadline, Clock::now() + kTimeToFlush);
    }
    if (!stop.stop_requested()) onEnd_();
  } catch (const std::exception&) {  // The hosts see their lines end.
  }
}

JobId issue(const JobId& id) {
  const Settings settings;
  try {
    // A bootstrap root cannot wait for the end of its own thread.
    auto bootstrapRoot = std::make_unique<BootstrapRoot>(id, settings, [id] { std::thread(retire, id).detach(); });
    JobId issued = id.withRootAt(JobId::Kind::Issued, bootstrapRoot->addressList());
    issued.host = hostToken(settings);
    auto& ids = immortal<IssuedIds>();
    const std::lock_guard lock(ids.mutex);
    ids.bootstrapRoots.try_emplace({processToken(), id.name}, std::move(bootstrapRoot));
    return issued;
  } catch (const Error& error) {
    if (error.status() == Status::InvalidArgument) throw;
    log::warn(text("this unique id is good only on this host: {}", error.what()));
    return id.confined(JobId::Kind::Unheard, error.what());
  }
}

bool wasIssuedHere(const JobId& id) {
  auto& ids = immortal<IssuedIds>();
  const std::lock_guard lock(ids.mutex);
  return ids.bootstrapRoots.contains({processToken(), id.name});
}

void retire(const JobId& id) {
  auto& ids = immortal<IssuedIds>();
  decltype(ids.bootstrapRoots)::node_type destroyedOutsideTheLock;
  const std::lock_guard lock(ids.mutex);
  destroyedOutsideTheLock = ids.bootstrapRoots.extract({processToken(), id.name});
}

}  // namespace tutti
