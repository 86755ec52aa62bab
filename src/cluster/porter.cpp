#include "cluster/porter.h"

#include <algorithm>

namespace tutti::cluster {
namespace {

constexpr int kPutsInATurn = 64;

}  // namespace

bool Porter::Windows::cover(const std::byte* address, std::size_t bytes) const {
  return std::any_of(bytesByStart.lower_bound(address), bytesByStart.end(), [&](const auto& window) {
    const auto offset = reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(window.first);
    return offset <= window.second && bytes <= window.second - offset;
  });
}

Porter::Porter(const Membership& member, net::Switchboard& switchboard)
    : switchboard_(switchboard),
      bell_(member.doorbells[member.rank]),
      holdsDeliveries_(member.layout[member.rank].onGpu) {
  switchboard_.forwardPuts([this](net::Connected line) { admit(std::move(line)); });
}

Porter::~Porter() { switchboard_.forwardPuts({}); }

std::shared_ptr<void> Porter::open(std::span<std::byte> window) {
  std::unique_lock lock(windows_->mutex);
  const auto entry = windows_->bytesByStart.emplace(window.data(), window.size());
  lock.unlock();
  return {nullptr, [windows = windows_, entry](void*) {
            const std::lock_guard closing(windows->mutex);
            windows->bytesByStart.erase(entry);
          }};
}

Porter::Tally Porter::tallyOf(int sender) const {
  fault_.check();
  const std::lock_guard lock(mutex_);
  const auto found = accounts_.find(sender);
  return found != accounts_.end() ? found->second.tally : Tally{};
}

std::vector<Porter::Delivery> Porter::takeDeliveries(int sender, std::uint64_t signal) {
  const std::scoped_lock lock(mutex_, windows_->mutex);
  std::vector<Delivery> taken;
  for (auto& held = accounts_[sender].deliveries; !held.empty() && held.front().first <= signal; held.pop_front()) {
    Delivery& delivery = held.front().second;
    if (windows_->cover(delivery.address, delivery.bytes.size())) taken.push_back(std::move(delivery));
  }
  return taken;
}

// Most communicators never get a put, and so need neither the thread nor its descriptor.
void Porter::admit(net::Connected line) {
  try {
    const std::lock_guard lock(mutex_);
    accounts_[line.peer].tally.line = {.mayStillBring = true};
    admitted_.push_back({line.peer, std::move(line.socket)});
    if (!buzzer_) buzzer_.emplace();
    if (!thread_.joinable()) thread_ = startThread("tutti-porter", [this](const std::stop_token& stop) { run(stop); });
    buzzer_->press();
  } catch (...) {
    fault_.report(currentError());
  }
}

void Porter::run(const std::stop_token& stop) try {
  const std::stop_callback wakeToStop(stop, [this] { buzzer_->press(); });
  std::list<Inlet> inlets;
  for (net::Poller poller; !stop.stop_requested(); poller.wait(std::chrono::hours(1))) {
    if (poller.mayBeReady(buzzer_->descriptor())) {
      buzzer_->clear();
      const std::lock_guard lock(mutex_);
      inlets.splice(inlets.end(), admitted_);
    }
    if (stop.stop_requested()) return;
    poller.add(buzzer_->descriptor());
    inlets.remove_if([&](Inlet& inlet) {
      if (poller.mayBeReady(inlet.socket.descriptor())) serve(inlet);
      if (!inlet.socket.ended()) poller.add(inlet.socket.descriptor());
      return inlet.socket.ended();
    });
  }
} catch (...) {
  fault_.report(currentError());
}

void Porter::serve(Inlet& inlet) {
  for (int turn = 0; turn < kPutsInATurn; ++turn) {
    const PutHeader* header = inlet.header.readFrom(inlet.socket);
    if (header == nullptr || !receivePayload(inlet, *header)) break;
    std::unique_lock lock(mutex_);
    Account& account = accounts_[inlet.sender];
    if (!inlet.held.empty())
      account.deliveries.emplace_back(account.tally.signals + 1, Delivery{header->address, std::move(inlet.held)});
    account.tally.signals += header->signals;
    lock.unlock();
    bell_.ring();
    inlet = {inlet.sender, std::move(inlet.socket)};
  }
  if (!inlet.socket.ended()) return;
  const std::lock_guard lock(mutex_);
  accounts_[inlet.sender].tally.line = {.hasEnded = true, .isCutOff = inlet.socket.isCutOff()};
}

// Gives whether all of it has come. The lock keeps a window from closing in the middle of a read.
bool Porter::receivePayload(Inlet& inlet, const PutHeader& header) {
  if (header.bytes == 0) return true;
  const std::size_t left = header.bytes - inlet.received;
  const std::lock_guard lock(windows_->mutex);
  if (!windows_->cover(header.address, header.bytes)) {
    std::array<std::byte, 16 * kKiB> dropped;
    inlet.held.clear();
    inlet.received += inlet.socket.read(dropped.data(), std::min(left, dropped.size()));
  } else {
    if (holdsDeliveries_) inlet.held.resize(header.bytes);
    inlet.received += inlet.socket.read((holdsDeliveries_ ? inlet.held.data() : header.address) + inlet.received, left);
  }
  return inlet.received == header.bytes;
}

}  // namespace tutti::cluster
