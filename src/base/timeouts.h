// Every timeout that decides an outcome: an error, a verdict on a peer, or a choice of protocol. Those that users can
// set are in the table of settings. Poll intervals and tuning, which only affect speed, stay beside their code.
#pragma once

#include <chrono>

namespace tutti::timeouts {

using namespace std::chrono_literals;

// ---- Network connections

// ---- Bootstrap

// ---- Monitoring

// ---- Transports

// ---- Ending and recovering a communicator

// ---- Requests and streams of the host runtime

// ---- GPU streams

// ---- GPU memory

}  // namespace tutti::timeouts
