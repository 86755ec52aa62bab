#include "cluster/one_sided.h"

#include <cstring>

namespace tutti::cluster {

OneSided::OneSided(const Membership& member, ControlCallbacks controlCallbacks)
    : rank_(member.rank),
      layout_(member.layout),
      bell_(member.doorbells[member.rank]),
      controlCallbacks_(std::move(controlCallbacks)),
      rmaReceiver_(member, *controlCallbacks_.connectionManager) {}

// Null until the connection stands.
net::Socket* OneSided::lineTo(int peer) {
  const auto [entry, isNew] = lines_.try_emplace(peer);
  std::optional<net::Connected>& line = entry->second;
  if (isNew) controlCallbacks_.connectionManager->connect(peer, net::Use::Puts);
  if (!line) line = controlCallbacks_.connectionManager->takeConnection(peer, net::Use::Puts, true);
  if (line && !wasRefused(*line, layout_)) return &line->socket;
  wait_.forBufferSpace(peer);
  failureDetector_.review(controlCallbacks_, layout_, peer, {.wasRefused = line.has_value()});
  return nullptr;
}

// The kernel throws away what an ended process has left unsent for long, so a put ends only once all has left.
Progress OneSided::put(int peer, const PutHeader& header, const std::byte* payload) {
  if (controlCallbacks_.isGone(peer)) {
    if (controlCallbacks_.hasDied(peer)) throw controlCallbacks_.absenceOf(peer);
    return finishPut();  // As on one host, nobody misses it.
  }
  net::Socket* socket = lineTo(peer);
  if (socket == nullptr) return Progress::Blocked;
  const std::size_t whole = sizeof header + header.bytes;
  const std::size_t before = sent_;
  if (sent_ < whole) {
    const std::size_t ofHeader = std::min(sent_, sizeof header);
    const std::size_t ofPayload = sent_ - ofHeader;
    std::array parts{
        iovec{reinterpret_cast<std::byte*>(const_cast<PutHeader*>(&header)) + ofHeader, sizeof header - ofHeader},
        iovec{const_cast<std::byte*>(payload) + ofPayload, header.bytes - ofPayload}};
    sent_ += socket->write(parts);
  }
  if (sent_ == whole && socket->hasSentAll()) {
    socket->awaitSending(false);
    return finishPut();
  }
  if (sent_ != before) {
    noteMoved();
    return Progress::Moved;
  }
  wait_.forBufferSpace(peer);
  if (!bell_.isArmed()) return Progress::Blocked;
  if (sent_ == whole) socket->awaitSending(true);
  socket->checkError();
  socket->checkSilence();
  if (!socket->ended()) controlCallbacks_.connectionManager->notifyWhenReady(*socket, false, true);
  failureDetector_.review(controlCallbacks_, layout_, peer,
                          {.hasEnded = socket->ended(), .isCutOff = socket->isCutOff()});
  return Progress::Blocked;
}

Progress OneSided::finishPut() {
  sent_ = 0;
  noteMoved();
  return Progress::Done;
}

bool OneSided::tryWait(int peer, std::uint64_t signals) {
  const RmaReceiver::Tally tally = rmaReceiver_.tallyOf(peer);
  std::uint64_t& taken = taken_[peer];
  if (tally.signals - taken >= signals) {
    noteMoved();
    taken += signals;
    return true;
  }
  wait_.forSignals(peer, taken + signals);
  failureDetector_.review(controlCallbacks_, layout_, peer, tally.line);
  if (!tally.line.mayStillBring) controlCallbacks_.connectionManager->checkAccepts();
  return false;
}

Progress OneSided::advance(const Call& call) {
  const Shape& shape = call.shape;
  if (shape.collective == Collective::WaitSignal)
    return tryWait(shape.peer, shape.bytes) ? Progress::Done : Progress::Blocked;
  if (shape.peer != rank_) return put(shape.peer, {call.output, shape.bytes, 1}, call.input);
  // The two may overlap, so the bytes move at once, and just once.
  const Progress progress = put(rank_, {nullptr, 0, 1}, nullptr);
  if (progress == Progress::Done && shape.bytes != 0) std::memmove(call.output, call.input, shape.bytes);
  return progress;
}

void OneSided::noteMoved() {
  failureDetector_.clear();
  wait_.noteMoved();
}

StreamPosition OneSided::position() {
  return wait_.position([this](int peer) { return rmaReceiver_.tallyOf(peer).signals; });
}

}  // namespace tutti::cluster
