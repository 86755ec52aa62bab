// Every timeout that decides an outcome: an error, a verdict on a peer, or a choice of protocol. Those that users can
// set are in the table of settings. Poll intervals and tuning, which only affect speed, stay beside their code.
#pragma once

#include <algorithm>
#include <chrono>

namespace tutti::timeouts {

using namespace std::chrono_literals;

// ---- Network connections

// ---- Bootstrap

// ---- Monitoring

// How long a status request takes to be answered, and so how often one may be made. Every rank's answer goes to every
// other. In a large job, asking more often would itself cause the wait that prompts the next request.
constexpr std::chrono::milliseconds statusRound(int ranks) {
  return std::clamp<std::chrono::milliseconds>(ranks * 10ms, 100ms, 10s);
}
// A rank that a shrink leaves out counts as out of reach if it has not answered by then. It allows for a request that
// has to wait its turn, and for a lost packet.
constexpr std::chrono::milliseconds quorumAnswer(int ranks) { return 2 * statusRound(ranks) + 800ms; }

// ---- Transports

// ---- Ending and recovering a communicator

// ---- Requests and streams of the host runtime

// ---- GPU streams

// ---- GPU memory

}  // namespace tutti::timeouts
