// The supervisor is the ranks' parent, which `ps` shows as rank-keeper. It is a process apart from the launcher, in a
// session of its own, so that either can clean up after the other is killed.
#pragma once

#include <vector>

#include "rank.h"

namespace tutti::cli::run {

// The signals that the launcher and the supervisor block and then read.
sigset_t handledSignals();

// Whether a signal asks the job to end.
bool isTermination(int signal);

// Runs the ranks until none of their descendants is left, and returns the job's exit status. `launcher` is a socket:
// its closing ends the job at once, and what went wrong, if anything, is written to it.
int superviseRanks(const RankSetup& setup, std::vector<RankOutput> pipes, const FileDescriptor& launcher);

}  // namespace tutti::cli::run
