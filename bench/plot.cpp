// Offers the plots of `tutti perf` to bench/run. It writes SVG, and reads these items with their text in double quotes:
//   figure TITLE SUBTITLE COLUMNS    panel TITLE QUANTITY    series NAME STYLE DASHED    point BYTES VALUE
#include "perf/plot.h"

#include <iomanip>
#include <iostream>

#include "common/input.h"
#include "perf/call.h"

namespace tutti::cli::perf {
namespace {

constexpr std::array<Named<Quantity>, 3> kQuantities{
    {{"seconds", Quantity::Seconds}, {"bandwidth", Quantity::Bandwidth}, {"speed-up", Quantity::SpeedUp}}};

Figure readFigure(std::istream& input) {
  Figure figure;
  for (std::string word; input >> word;) {
    if (word == "figure") {
      input >> std::quoted(figure.title) >> std::quoted(figure.subtitle) >> figure.columns;
    } else if (word == "panel") {
      Panel& panel = figure.panels.emplace_back();
      input >> std::quoted(panel.title) >> word;
      panel.quantity = parseChoice("quantity", word, kQuantities).value;
    } else if (word == "series" && !figure.panels.empty()) {
      Series& series = figure.panels.back().series.emplace_back();
      input >> std::quoted(series.name) >> series.style >> series.dashed;
    } else if (word == "point" && !figure.panels.empty() && !figure.panels.back().series.empty()) {
      std::size_t bytes = 0;
      input >> bytes;
      input >> figure.panels.back().series.back().values[bytes];
    } else {
      throw std::runtime_error("'" + word + "' is out of place");
    }
    if (!input || figure.columns < 1) throw std::runtime_error("a bad value follows '" + word + "'");
  }
  return figure;
}

}  // namespace
}  // namespace tutti::cli::perf

int main() {
  return tutti::cli::exitStatusOf("plot", [] {
    std::cout << drawSvg(tutti::cli::perf::readFigure(std::cin));
    return 0;
  });
}
