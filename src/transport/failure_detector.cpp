#include "transport/failure_detector.h"

namespace tutti::cluster {
namespace {

// For the news of why a connection ended.
constexpr Duration kGraceForNews = std::chrono::seconds(2);

}  // namespace

bool wasRefused(const net::Connected& call, const Layout& layout) {
  if (!call.failure) return false;
  if (net::Dial::isRefusal(*call.failure)) return true;
  fail(Status::RemoteError, "cannot reach rank {} on {}: {}", call.peer, layout[call.peer].hostLabel(), call.account);
}

// While a rank that has left still has a connection, its data is on the way, however slowly.
void Suspicion::review(const Liaison& liaison, const Layout& layout, int peer, LineState line) {
  const bool withdrawn = liaison.hasWithdrawn(peer);
  const bool mayStillSend = line.mayStillBring && liaison.isGone(peer);
  if (!line.hasEnded && !line.wasRefused && (!withdrawn || mayStillSend)) return;
  const Clock::time_point now = Clock::now();
  since_ = std::min(since_, now);
  if (withdrawn && now - since_ > kGraceForData) throw liaison.absenceOf(peer);
  if (now - since_ < kGraceForNews) return;
  fail(Status::RemoteError, "the connection to rank {} on {} {}", peer, layout[peer].hostLabel(),
       !line.hasEnded  ? "was refused"
       : line.isCutOff ? "was cut"
                       : "was closed");
}

}  // namespace tutti::cluster
