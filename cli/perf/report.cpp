#include "perf/report.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <map>
#include <span>
#include <string>
#include <utility>

#include "common/json.h"
#include "common/process.h"
#include "common/wording.h"
#include "perf/plot.h"
#include "perf/timing.h"

namespace tutti::cli::perf {
namespace {

constexpr std::array kPlacementKeys{"out_of_place", "in_place"};

// Gives up decimals to stay within the column.
std::string fit(double value, std::size_t width) {
  for (int decimals = 2;; --decimals) {
    std::string text = fmt::format("{:{}.{}f}", value, width, decimals);
    if (text.size() <= width || decimals == 0) return text;
  }
}

std::string localTime(std::time_t time) {
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%F %T", localtime_r(&time, &parts));
  return text.data();
}

double shownMicroseconds(const Options& options, const Measurement& measurement) {
  return 1e6 * (options.reportCpuTime ? measurement.issueSeconds : measurement.seconds);
}

std::string wrongColumn(const Measurement& measurement) {
  return measurement.wrong ? std::to_string(*measurement.wrong) : "N/A";
}

// Above 1, Tutti is the faster. Calls that move nothing have no ratio.
std::optional<double> ratioOf(const Row& row, std::size_t placement) {
  if (row.call.count == 0) return std::nullopt;
  return row.sides[1][placement].seconds / row.sides[0][placement].seconds;
}

Json configJson(const Options& options, const std::vector<RankInfo>& ranks) {
  const JobShape& shape = options.job.shape;
  Json config{{"collective", traitsOf(options.collective).name},
              {"memory", options.memory == Memory::Gpu ? "gpu" : "host"},
              {"nranks", shape.ranks()},
              {"nprocesses", shape.processes},
              {"nthreads", shape.threadsPerProcess},
              {"ngpus", shape.ranksPerThread},
              {"minimum_bytes", options.minBytes},
              {"maximum_bytes", options.maxBytes},
              options.stepFactor > 1 ? Json{"step_factor", options.stepFactor} : Json{"step_bytes", options.stepBytes},
              {"warmup_iters", options.warmupIterations},
              {"iterations", options.iterations},
              {"aggregated_iterations", options.groupedCalls},
              {"rounds", options.rounds},
              {"validation", options.checks},
              {"graph", options.graphLaunches},
              {"blocking_collectives", options.blocking != Blocking::Off},
              {"parallel_init", options.parallelInit}};
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    config["devices"].push_back({{"rank", rank},
                                 {"pid", ranks[rank].pid},
                                 {"hostname", ranks[rank].host.data()},
                                 {"device", ranks[rank].device},
                                 {"device_info", ranks[rank].deviceName.data()}});
  }
  return config;
}

Json measurementJson(const Options& options, const Call& call, const Measurement& measurement) {
  return {{options.reportCpuTime ? "cpu_time" : "time", shownMicroseconds(options, measurement)},
          {"alg_bw", call.algorithmBandwidth(measurement.seconds)},
          {"bus_bw", call.busBandwidth(measurement.seconds)},
          {"nwrong", measurement.wrong ? Json(*measurement.wrong) : Json()}};
}

Json rowJson(const Options& options, const Row& row) {
  const Call& call = row.call;
  Json result{{"size", call.bytes()},      {"count", call.count}, {"type", labelOf(call.type)},
              {"redop", labelOf(call.op)}, {"root", call.root},   {"actual_iterations", options.iterations}};
  for (std::size_t placement = 0; placement < kPlacements.size(); ++placement) {
    Json& entry = result[kPlacementKeys[placement]] = measurementJson(options, call, row.sides[0][placement]);
    if (row.sides.size() == 1) continue;
    entry["against"] = measurementJson(options, call, row.sides[1][placement]);
    const std::optional<double> ratio = ratioOf(row, placement);
    entry["ratio"] = ratio ? Json(*ratio) : Json();
  }
  return result;
}

// A size that was timed more than once gets its median.
std::map<std::size_t, double> medianBySize(std::span<const Row> rows, const auto& valueOf) {
  std::map<std::size_t, std::vector<double>> all;
  for (const Row& row : rows) all[row.call.bytes()].push_back(valueOf(row));
  std::map<std::size_t, double> medians;
  for (const auto& [bytes, values] : all) medians[bytes] = median(values);
  return medians;
}

// Time and bandwidth for rows of one type, operator and root.
std::array<Panel, 2> panelsOf(const Options& options, std::span<const Row> rows, std::span<const std::string> names) {
  const Call& call = rows.front().call;
  std::string kind(labelOf(call.type));
  if (call.traits().reduces) kind += fmt::format(" {}", labelOf(call.op));
  if (call.traits().rooted) kind += fmt::format(", root {}", call.root);
  Panel time{(options.reportCpuTime ? "Time to issue a call: " : "Time of a call: ") + kind, Quantity::Seconds};
  // One rank has no bus.
  const auto rate = call.ranks > 1 ? &Call::busBandwidth : &Call::algorithmBandwidth;
  Panel bandwidth{(call.ranks > 1 ? "Bus bandwidth (GB/s): " : "Bandwidth (GB/s): ") + kind, Quantity::Bandwidth};
  for (std::size_t side = 0; side < names.size(); ++side) {
    for (std::size_t placement = 0; placement < kPlacements.size(); ++placement) {
      const bool inPlace = kPlacements[placement] == Placement::InPlace;
      if (inPlace && !call.traits().definedInPlace) continue;
      const Series line{names[side] + (inPlace ? ", in place" : ""), static_cast<int>(side), inPlace};
      time.series.emplace_back(line).values = medianBySize(
          rows, [&](const Row& row) { return shownMicroseconds(options, row.sides[side][placement]) / 1e6; });
      bandwidth.series.emplace_back(line).values =
          medianBySize(rows, [&](const Row& row) { return (row.call.*rate)(row.sides[side][placement].seconds); });
    }
  }
  return {time, bandwidth};
}

// Writes to `path`, or to the first of path.0, path.1, ... that is free, and returns which.
std::string writeNewFile(const std::string& path, std::string_view text) {
  for (int suffix = -1;; ++suffix) {
    std::string candidate = suffix < 0 ? path : path + "." + std::to_string(suffix);
    const FileDescriptor file(open(candidate.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (file.get() < 0 && errno == EEXIST) continue;
    writeFile(file, candidate, text);
    return candidate;
  }
}

}  // namespace

Report::Report(const Options& options, std::vector<const Library*> libraries, std::vector<RankInfo> ranks)
    : options_(options), libraries_(std::move(libraries)), ranks_(std::move(ranks)) {
  printSettings();
  printColumnNames();
  flushOutput();
}

void Report::printSettings() const {
  const JobShape& shape = options_.job.shape;
  fmt::print("# tutti perf {} nccl-headers={} nccl-library={}\n", TUTTI_PROGRAM_VERSION, NCCL_VERSION_CODE,
             libraries_[0]->version());
  fmt::print("# Collective test starting: {}_perf\n", traitsOf(options_.collective).name);
  fmt::print(
      "# nThread {} nGpus {} minBytes {} maxBytes {} step: {} warmup iters: {} iters: {} agg iters: {} validation: {} "
      "graph: {} unalign: {}\n",
      shape.threadsPerProcess, shape.ranksPerThread, options_.minBytes, options_.maxBytes,
      options_.stepFactor > 1 ? fmt::format("{}(factor)", options_.stepFactor)
                              : fmt::format("{}(bytes)", options_.stepBytes),
      options_.warmupIterations, options_.iterations, options_.groupedCalls, options_.checks, options_.graphLaunches,
      options_.misalignment);
  if (options_.rounds > 1) fmt::print("# Times are medians of {} rounds\n", options_.rounds);
  if (hasBaseline()) {
    fmt::print("# Against {} (version {}); a ratio is its time over Tutti's\n", libraries_[1]->path(),
               libraries_[1]->version());
  }
  fmt::print("#\n# Using devices\n");
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    const RankInfo& info = ranks_[rank];
    fmt::print("#  Rank {:2} Pid {:6} on {} {}{}\n", rank, info.pid, info.host.data(),
               info.device < 0 ? "" : fmt::format("device {} ", info.device), info.deviceName.data());
  }
}

void Report::printColumnNames() const {
  const char* time = options_.reportCpuTime ? "cputime" : "time";
  const auto twice = [](const char* first, const char* second, const char* third, const char* fourth) {
    return fmt::format("  {0:>7}  {1:>6}  {2:>6}  {3:>6}  {0:>7}  {1:>6}  {2:>6}  {3:>6}", first, second, third,
                       fourth);
  };
  std::array lines{
      fmt::format("#{:51}{:^33}{:^33}", "", "out-of-place", "in-place"),
      fmt::format("# {:>10}  {:>12}  {:>8}  {:>6}  {:>6}", "size", "count", "type", "redop", "root") +
          twice(time, "algbw", "busbw", "#wrong"),
      fmt::format("# {:>10}  {:>12}{:26}", "(B)", "(elements)", "") + twice("(us)", "(GB/s)", "(GB/s)", "")};
  if (hasBaseline()) {
    lines[0] += fmt::format("{:^33}{:^33}", "against, out-of-place", "against, in-place");
    lines[1] += twice(time, "busbw", "#wrong", "ratio");
    lines[2] += twice("(us)", "(GB/s)", "", "");
  }
  fmt::print("#\n");
  for (const std::string& line : lines) fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
}

void Report::add(const Row& row) {
  const Call& call = row.call;
  std::string line = fmt::format("{:12}  {:12}  {:>8}  {:>6}  {:6}", call.bytes(), call.count, labelOf(call.type),
                                 labelOf(call.op), call.root);
  for (const Measurement& ours : row.sides[0]) {
    line += fmt::format("  {}  {}  {}  {:>6}", fit(shownMicroseconds(options_, ours), 7),
                        fit(call.algorithmBandwidth(ours.seconds), 6), fit(call.busBandwidth(ours.seconds), 6),
                        wrongColumn(ours));
    wrong_[0] += ours.wrong.value_or(0);
    busBandwidths_.push_back(call.busBandwidth(ours.seconds));
  }
  for (std::size_t placement = 0; hasBaseline() && placement < kPlacements.size(); ++placement) {
    const Measurement& theirs = row.sides[1][placement];
    const std::optional<double> ratio = ratioOf(row, placement);
    line += fmt::format("  {}  {}  {:>6}  {:>6}", fit(shownMicroseconds(options_, theirs), 7),
                        fit(call.busBandwidth(theirs.seconds), 6), wrongColumn(theirs), ratio ? fit(*ratio, 6) : "N/A");
    wrong_[1] += theirs.wrong.value_or(0);
    if (ratio) ratios_.push_back(*ratio);
  }
  fmt::print("{}\n", line);
  flushOutput();
  if (!options_.jsonPath.empty() || !options_.plotPath.empty()) rows_.push_back(row);
}

void Report::finish() const {
  fmt::print("# Out of bounds values : {} {}\n", wrongValues(), wrongValues() == 0 ? "OK" : "FAILED");
  fmt::print("# Avg bus bandwidth    : {:g}\n", mean(busBandwidths_));
  if (!ratios_.empty()) fmt::print("# Geomean ratio        : {:.3f}\n", geometricMean(ratios_));
  for (std::size_t side = 0; hasBaseline() && side < libraries_.size(); ++side) {
    if (wrong_[side] > 0) fmt::print("# {} wrong values came from {}\n", wrong_[side], libraries_[side]->path());
  }
  if (!options_.jsonPath.empty()) writeJson();
  if (!options_.plotPath.empty()) writePlot();
  fmt::print("#\n# Collective test concluded: {}_perf\n", traitsOf(options_.collective).name);
}

void Report::writeJson() const {
  Json document{{"version", 3},
                {"start_time", localTime(started_)},
                {"args", options_.arguments},
                {"tutti_version", TUTTI_PROGRAM_VERSION},
                {"nccl_version", libraries_[0]->version()},
                {"config", configJson(options_, ranks_)}};
  for (const Row& row : rows_) document["results"].push_back(rowJson(options_, row));
  document["out_of_bounds"] = {{"count", wrongValues()}, {"okay", wrongValues() == 0}};
  document["average_bus_bandwidth"] = {{"bandwidth", mean(busBandwidths_)}, {"okay", "unchecked"}};
  if (hasBaseline()) {
    document["against"] = {{"library", libraries_[1]->path()},
                           {"nccl_version", libraries_[1]->version()},
                           {"nwrong", wrong_[1]},
                           {"geomean_ratio", ratios_.empty() ? Json() : Json(geometricMean(ratios_))}};
  }
  document["end_time"] = localTime(std::time(nullptr));
  fmt::print("# JSON output          : {}\n", writeNewFile(options_.jsonPath, jsonText(document, 2) + '\n'));
}

void Report::writePlot() const {
  std::vector<std::string> names{"Tutti"};
  if (hasBaseline()) {
    const std::string& path = libraries_[1]->path();
    names.push_back(fmt::format("{} ({})", path.substr(path.rfind('/') + 1), libraries_[1]->version()));
  }
  const JobShape& shape = options_.job.shape;
  Figure figure{fmt::format("{}, {}, by size", traitsOf(options_.collective).name, counted(shape.ranks(), "rank")),
                fmt::format("Tutti {} on {}, in {}.", TUTTI_PROGRAM_VERSION, ranks_.front().deviceName.data(),
                            counted(shape.processes, "process"))};
  if (wrongValues() > 0) figure.title += fmt::format(": {} WRONG VALUES", wrongValues());
  const std::size_t rowsOfKind = rows_.size() / (options_.types.size() * options_.ops.size() * options_.roots.size());
  for (std::size_t first = 0; first < rows_.size(); first += rowsOfKind) {
    for (const Panel& panel : panelsOf(options_, std::span(rows_).subspan(first, rowsOfKind), names)) {
      figure.panels.push_back(panel);
    }
  }
  const std::string picture = drawSvg(figure);
  const std::string& path = options_.plotPath;
  writeFile(FileDescriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)), path, picture);
  fmt::print("# Plot                 : {}\n", path);
}

}  // namespace tutti::cli::perf
