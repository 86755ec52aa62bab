#include "topo/log/line_cutter.h"

#include <algorithm>
#include <utility>

namespace tutti::cli::topo {
namespace {

// Uses `store` only if there is something to replace.
std::string_view replaced(std::string_view line, std::string_view from, char to, std::string& store) {
  if (line.find(from) == std::string_view::npos) return line;
  store.clear();
  for (std::size_t at = 0; (at = line.find(from)) != std::string_view::npos; line.remove_prefix(at + from.size())) {
    store.append(line.substr(0, at)) += to;
  }
  return store.append(line);
}

}  // namespace

std::string_view LineCutter::cleaned(std::string_view line) {
  if (line.find('\x1b') != std::string_view::npos) {
    withoutColours_.clear();
    for (std::size_t at = 0; (at = line.find('\x1b')) != std::string_view::npos;) {
      withoutColours_.append(line.substr(0, at));
      line.remove_prefix(at + 1);
      if (!line.starts_with('[')) continue;
      do line.remove_prefix(1);
      while (!line.empty() && line.front() < '@');
      line.remove_prefix(line.empty() ? 0 : 1);
    }
    line = withoutColours_.append(line);
  }
  // A log copied from a web page has no-break spaces, and Docker's JSON files escape the arrows.
  line = replaced(line, "\xC2\xA0", ' ', withPlainSpaces_);
  return replaced(line, "\\u003e", '>', withPlainArrows_);
}

void LineCutter::feed(std::string_view bytes) {
  // Zeroes fill the holes in a file that several processes wrote, and are all that UTF-16 adds to these lines.
  if (bytes.find('\0') != std::string_view::npos) {
    std::erase(withoutZeroes_.assign(bytes), '\0');
    bytes = withoutZeroes_;
  }
  // Most logs have nothing to clean, and looking once is much faster than looking in each line.
  const bool clean = std::ranges::none_of(std::string_view("\x1b\xC2\\"),
                                          [&](char mark) { return bytes.find(mark) != std::string_view::npos; });
  // A carriage return also ends a line, as progress bars use it, but is not counted.
  std::size_t newline = bytes.find('\n');
  std::size_t carriageReturn = bytes.find('\r');
  for (std::size_t start = 0; start < bytes.size();) {
    if (newline < start) newline = bytes.find('\n', start);
    if (carriageReturn < start) carriageReturn = bytes.find('\r', start);
    const std::size_t end = std::min({newline, carriageReturn, bytes.size()});
    const std::string_view piece = bytes.substr(start, end - start);
    start = end + 1;
    if (!skippingLongLine_ && unfinished_.size() + piece.size() > kLongestLine) {
      skippingLongLine_ = true;
      ++longLines_;
      unfinished_.clear();
    }
    if (!skippingLongLine_ && (end == bytes.size() || !unfinished_.empty())) unfinished_.append(piece);
    if (end == bytes.size()) return;
    if (!std::exchange(skippingLongLine_, false)) {
      take_(!unfinished_.empty() ? cleaned(unfinished_) : clean ? piece : cleaned(piece), number_);
    }
    unfinished_.clear();
    if (end == newline) ++number_;
  }
}

void LineCutter::endFile() {
  if (!unfinished_.empty()) take_(cleaned(std::exchange(unfinished_, {})), number_);
  skippingLongLine_ = false;
  number_ = 1;
}

}  // namespace tutti::cli::topo
