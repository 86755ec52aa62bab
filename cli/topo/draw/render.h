// A sheet as Graphviz's input and output, and as a page.
#pragma once

#include "topo/draw/drawing.h"

namespace tutti::cli::topo {

// `format` is dot, svg, png, pdf or html.
std::string render(const Sheet& sheet, const std::string& format);

}  // namespace tutti::cli::topo
