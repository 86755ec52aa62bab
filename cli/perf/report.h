// The results of a sweep, as nccl-tests' table and JSON, and as a plot.
#pragma once

#include <array>
#include <cstdint>
#include <ctime>
#include <optional>
#include <vector>

#include "perf/call.h"
#include "perf/library.h"
#include "perf/options.h"

namespace tutti::cli::perf {

struct RankInfo {
  int pid;
  int device;  // -1 for host memory.
  std::array<char, 128> deviceName;
  std::array<char, 65> host{};
};

struct Measurement {
  double seconds = 0;                  // For one call, until it is done.
  double issueSeconds = 0;             // For one call, until it returns.
  std::optional<std::uint64_t> wrong;  // Elements, over all ranks; nothing if unchecked.
};

struct Row {
  Call call;
  std::vector<std::array<Measurement, kPlacements.size()>> sides;  // Tutti, then the baseline if there is one.
};

class Report {
 public:
  // Prints the heading. `libraries` is in the order of Row::sides.
  Report(const Options& options, std::vector<const Library*> libraries, std::vector<RankInfo> ranks);

  void add(const Row& row);
  // Prints the footer and writes the files.
  void finish() const;

  std::uint64_t wrongValues() const { return wrong_[0] + wrong_[1]; }

 private:
  bool hasBaseline() const { return libraries_.size() > 1; }
  void printSettings() const;
  void printColumnNames() const;
  void writeJson() const;
  void writePlot() const;

  const Options& options_;
  std::vector<const Library*> libraries_;
  std::vector<RankInfo> ranks_;
  std::time_t started_ = std::time(nullptr);
  std::vector<Row> rows_;
  std::array<std::uint64_t, 2> wrong_{};
  std::vector<double> busBandwidths_;
  std::vector<double> ratios_;
};

}  // namespace tutti::cli::perf
