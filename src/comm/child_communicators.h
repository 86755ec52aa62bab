// New communicators from the ranks of an old one. Each function gives this rank's new communicator.
#pragma once

#include "comm/communicator.h"

namespace tutti {

inline constexpr int kNoColor = -1;

// Null for kNoColor.
std::unique_ptr<Communicator> split(Communicator& parent, int color, int key, const Config& config);
std::unique_ptr<Communicator> shrink(Communicator& parent, const RankSet& excluded, const Config& config);
std::unique_ptr<Communicator> shrinkToSurvivors(Communicator& parent, const Config& config);

// The id with which newcomers join the parent's next growth.
JobId growthId(Communicator& parent);
std::unique_ptr<Communicator> grow(Communicator& parent, int ranks, const Config& config);

}  // namespace tutti
