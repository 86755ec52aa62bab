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
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::unique_ptr<Convener>> conveners;  // By process and name.
};

Error asConveners(const Error& fault) {
  return {fault.status(), text("the process that convenes the hosts: {}", fault.what())};
}

}  // namespace

Convener::Convener(const JobId& id, const Settings& settings, std::function<void()> onEnd)
    : id_(id), onEnd_(std::move(onEnd)) {
  room_.emplace(settings, id.kind == JobId::Kind::Fixed ? id.contact : net::Contact{}, id.secret, id.name, hooks());
}

Convener::Convener(const JobId& id, const Settings& settings, int ownRank) : id_(id), ownRank_(ownRank) {
  room_.emplace(settings, net::Contact{}, id.secret, id.name, hooks());
}

Convener::Convener(const JobId& id, const net::Room& neighbour) : id_(id) {
  room_.emplace(neighbour, id.name, hooks());
}

Convener::~Convener() { room_.reset(); }

void Convener::setLastWord(const Error& error) {
  const std::lock_guard lock(mutex_);
  lastWord_ = error;
}

void Convener::admit(net::Line line, Frame enrolment) {
  const std::lock_guard lock(mutex_);
  try {
    if (!buzzer_) {
      raiseDescriptorLimit();  // Each host takes one.
      buzzer_.emplace();
    }
    if (!thread_.joinable())
      thread_ = startThread("tutti-convener", [this](const std::stop_token& stop) { run(stop); });
  } catch (const std::exception&) {
    return line.send(Frame(Motion::Failure).putError(asConveners(currentError())));
  }
  callers_.emplace_back(std::move(line), std::move(enrolment));
  buzzer_->press();
}

net::Room::Hooks Convener::hooks() {
  return {[this](net::Line line, Frame enrolment) { admit(std::move(line), std::move(enrolment)); },
          [this](const Error& error) {
            const std::lock_guard lock(mutex_);
            if (thread_.joinable()) fault_ = error;
          }};
}

void Convener::run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { buzzer_->press(); });
  try {
    Assembly assembly(id_, ownRank_);
    net::Poller poller;
    for (auto deadline = Clock::time_point::max(); !assembly.isOver() && Clock::now() < deadline;) {
      // This process's own rank may be through before the other hosts have been told.
      const bool stopping = stop.stop_requested();
      poller.add(buzzer_->descriptor());
      assembly.watch(poller);
      poller.wait(stopping && assembly.canStop() ? 0ms : assembly.longestWait());
      buzzer_->clear();
      std::unique_lock lock(mutex_);
      auto callers = std::exchange(callers_, {});
      if (fault_) assembly.breakOff(asConveners(*fault_));
      // After the roll, only a volunteer need not wait for the outcome: its own rank tells a convener above.
      if (lastWord_ && (ownRank_ || !assembly.hasRolled())) assembly.breakOff(*lastWord_);
      lock.unlock();
      for (auto& [line, enrolment] : callers) assembly.admit(std::move(line), std::move(enrolment));
      assembly.advance(poller);
      if (stopping && assembly.canStop()) return;
      if (stopping) deadline = std::min(deadline, Clock::now() + kTimeToFlush);
    }
    if (!stop.stop_requested()) onEnd_();
  } catch (const std::exception&) {  // The hosts see their lines end.
  }
}

JobId issue(const JobId& id) {
  const Settings settings;
  try {
    // A convener cannot wait for the end of its own thread.
    auto convener = std::make_unique<Convener>(id, settings, [id] { std::thread(retire, id).detach(); });
    JobId issued = id.convenedAt(JobId::Kind::Issued, convener->contact());
    issued.host = hostToken(settings);
    auto& ids = immortal<IssuedIds>();
    const std::lock_guard lock(ids.mutex);
    ids.conveners.try_emplace({processToken(), id.name}, std::move(convener));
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
  return ids.conveners.contains({processToken(), id.name});
}

void retire(const JobId& id) {
  auto& ids = immortal<IssuedIds>();
  decltype(ids.conveners)::node_type destroyedOutsideTheLock;
  const std::lock_guard lock(ids.mutex);
  destroyedOutsideTheLock = ids.conveners.extract({processToken(), id.name});
}

}  // namespace tutti
