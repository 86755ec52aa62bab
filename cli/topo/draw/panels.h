// Chooses what to draw of a job.
#pragma once

#include "topo/draw/drawing.h"
#include "topo/log/report.h"

namespace tutti::cli::topo {

// A page has room for more than a still picture, and carries the log's lines.
Sheet sheetOf(const Selection& selection, std::optional<int> channel, bool forPage);

}  // namespace tutti::cli::topo
