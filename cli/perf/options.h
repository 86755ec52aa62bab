// The command line of `tutti perf`.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "perf/call.h"
#include "perf/device.h"
#include "perf/job.h"

namespace tutti::cli::perf {

// These three are numbered as their flags' values are.
enum class Blocking { Off, BarrierEachCall, WaitEachCall, BarrierEachIteration };
enum class Averaging { FirstRank, Mean, Minimum, Maximum };
enum class Registration { None, Local, Window };

struct Options {
  std::vector<std::string> arguments;
  Collective collective = Collective::AllReduce;
  Memory memory = Memory::Host;
  Job job;

  std::size_t minBytes = 0;
  std::size_t maxBytes = 0;
  std::size_t stepBytes = 0;
  int stepFactor = 1;
  std::vector<DataType> types;
  std::vector<ReduceOp> ops;  // Only Copy for a collective that does not reduce.
  std::vector<int> roots;     // Only -1 for a collective that has none.

  int iterations = 20;
  int warmupIterations = 1;
  int groupedCalls = 1;
  int cycles = 1;  // 0 for no end.
  int rounds = 1;
  int checks = 1;
  int graphLaunches = 0;
  int misalignment = 0;  // In elements.
  int ctaPolicy = NCCL_CONFIG_UNDEF_INT;
  Blocking blocking = Blocking::Off;
  Averaging averaging = Averaging::Mean;
  Registration registration = Registration::None;
  bool parallelInit = false;
  bool nullStream = false;
  bool reportCpuTime = false;

  std::string jsonPath;
  std::string plotPath;
  std::string baselinePath;

  std::size_t sizeAfter(std::size_t bytes) const { return stepFactor > 1 ? bytes * stepFactor : bytes + stepBytes; }
};

}  // namespace tutti::cli::perf
