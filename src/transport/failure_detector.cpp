#include "transport/failure_detector.h"

namespace tutti::cluster {
namespace {

// For the news of why a connection ended.
constexpr Duration kGraceForGossip = std::chrono::seconds(2);

}  // namespace

bool wasRefused(const net::Connected& call, const Layout& layout) {
  if (!call.failure) return false;
  if (net::Connector::isRefusal(*call.failure)) return true;
  fail(Status::RemoteError, "cannot reach rank {} on {}: {}", call.peer, layout[call.peer].hostLabel(), call.details);
}

// While a rank that has left still has a connection, its data is on the way, however slowly.
void FailureDetector::review(const ControlCallbacks& controlCallbacks, const Layout& layout, int peer,
                             ConnectionState line) {
  const bool withdrawn = controlCallbacks.hasWithdrawn(peer);
  const bool mayStillSend = line.mayStillBring && controlCallbacks.isGone(peer);
  if (!line.hasEnded && !line.wasRefused && (!withdrawn || mayStillSend)) return;
  const Clock::time_point now = Clock::now();
  since_ = std::min(since_, now);
  if (withdrawn && now - since_ > kGraceForData) throw controlCallbacks.absenceOf(peer);
  if (now - since_ < kGraceForGossip) return;
  fail(Status::RemoteError, "the connection to rank {} on {} {}", peer, layout[peer].hostLabel(),
       !line.hasEnded  ? "was refused"
       : line.isCutOff ? "was cut"
                       : "was closed");
}

}  // namespace tutti::cluster
