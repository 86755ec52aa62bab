// Pictures whose every position is decided, so that Graphviz and the page show the same. Units are points, y downwards.
#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <tuple>
#include <vector>

namespace tutti::cli::topo {

struct Point {
  double x = 0;
  double y = 0;

  Point operator+(Point other) const { return {x + other.x, y + other.y}; }
  Point operator-(Point other) const { return {x - other.x, y - other.y}; }
  Point operator*(double factor) const { return {x * factor, y * factor}; }
};

// In rising order of concern.
enum class Tone { Plain, Good, Unknown, Poor };

struct Style {
  Tone tone = Tone::Plain;
  bool dashed = false;
  std::string label{};

  bool operator<(const Style& other) const {
    return std::tie(tone, dashed, label) < std::tie(other.tone, other.dashed, other.label);
  }
};

// The sources and destinations whose log lines lie behind something drawn.
using Pairs = std::vector<std::pair<int, int>>;

struct Figure {
  enum class Kind { Group, Node, Cell, Text, Heading, Caption, Anchor };  // Text and Heading start at the left edge.

  Kind kind;
  Point centre;
  double width = 0;
  double height = 0;
  Style style{};
  double fontSize = 11;
  std::string footnote{};
  int group = -1;
  Pairs pairs{};
};

struct Stroke {
  int from;  // Figures.
  int to;
  std::vector<Point> corners;
  Style style;
  Point labelAt;
  bool arrow = true;
  Pairs pairs{};
};

// Generous, as the font that stands in for Helvetica is often wider.
inline double widthOf(const std::string& label, double fontSize) {
  return 0.6 * fontSize * static_cast<double>(label.size());
}

struct Drawing {
  std::vector<Figure> figures;
  std::vector<Stroke> strokes;
  Point size;

  void cover(Point point) { size = {std::max(size.x, point.x), std::max(size.y, point.y)}; }

  int add(Figure figure) {
    cover(figure.centre + Point{figure.width, figure.height} * 0.5);
    figures.push_back(std::move(figure));
    return static_cast<int>(figures.size()) - 1;
  }

  void add(Stroke stroke) {
    for (const Point corner : stroke.corners) cover(corner);
    cover(stroke.labelAt + Point{widthOf(stroke.style.label, 9) / 2, 6});
    strokes.push_back(std::move(stroke));
  }

  void write(Point left, const std::string& words, double fontSize = 11, Figure::Kind kind = Figure::Kind::Text,
             Tone tone = Tone::Plain) {
    const double width = widthOf(words, fontSize) * (kind == Figure::Kind::Heading ? 1.2 : 1) + 4;
    add({kind, left + Point{width / 2, 0}, width, fontSize * 1.4, {tone, false, words}, fontSize});
  }

  void place(const Drawing& other, Point offset) {
    const int base = static_cast<int>(figures.size());
    for (Figure figure : other.figures) {
      figure.centre = figure.centre + offset;
      if (figure.group >= 0) figure.group += base;
      add(std::move(figure));
    }
    for (Stroke stroke : other.strokes) {
      stroke.from += base, stroke.to += base;
      stroke.labelAt = stroke.labelAt + offset;
      for (Point& corner : stroke.corners) corner = corner + offset;
      add(std::move(stroke));
    }
  }
};

// Sets drawings in rows.
Drawing tile(const std::vector<Drawing>& drawings, double gap, double leastWidth = 0);

struct Panel {
  std::string title;
  Drawing drawing;
  std::set<int> channels{};  // None if it is about all.
  bool essential = true;     // Otherwise only the page shows it.
};

struct Evidence {
  int source;
  int destination;
  int channel;  // -1 if the line's text was not kept.
  std::string place;
  std::string line;
};

struct Section {
  std::string name;
  std::string description;
  std::vector<Panel> panels;
  std::vector<Evidence> evidence{};
};

struct Sheet {
  std::string title;
  std::vector<std::string> notes;
  std::vector<Section> sections;
  std::string summary{};
};

}  // namespace tutti::cli::topo
