// Reads logs as a stream, and works out which rank of which communicator wrote each line.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "topo/log/line_cutter.h"
#include "topo/log/records.h"

namespace tutti::cli::topo {

class LogReader {
 public:
  // The text of connection lines is kept only if asked for, and then only up to a bound.
  explicit LogReader(bool keepQuotes);
  LogReader(const LogReader&) = delete;
  LogReader& operator=(const LogReader&) = delete;
  ~LogReader();

  void startFile(std::string_view name);
  void feed(std::string_view bytes) { cutter_.feed(bytes); }
  // Reads a whole file, or standard input for "-". `onRead` is told the size of each piece.
  void readFile(const std::string& path, const std::function<void(std::size_t)>& onRead);
  Records finish();

 private:
  class Interpreter;

  void endFile();

  std::unique_ptr<Interpreter> interpreter_;
  LineCutter cutter_;
};

}  // namespace tutti::cli::topo
