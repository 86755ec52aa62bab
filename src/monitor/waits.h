// Works out from the control block whom a rank is waiting for. Executors do not say, since that would cost every call
// time. Instead the ranks' counts of calls are compared: a peer that has made fewer is late.
#pragma once

#include "monitor/status_snapshot.h"
#include "state/control_block.h"

namespace tutti {

WaitSummary summarize(const WaitView& wait);
// Whether a rank's watchdog has stopped running, which means that its whole process has.
bool isStopped(const RankRecord& record, Clock::time_point now);
// Whether a rank's thread has stopped inside a call, as it does in a signal handler that never returns.
inline bool isStuck(const RankRecord& record) { return record.stuck && !isGone(record.presence); }
std::optional<WaitView> waitOf(const ControlBlock& block, int rank, Clock::time_point now);

}  // namespace tutti
