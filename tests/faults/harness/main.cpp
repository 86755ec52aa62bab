// Reads the options, and presents the fault tests to GoogleTest.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <random>

#include "suite.h"

namespace faults {
namespace {

constexpr const char* kUsage = R"(Options besides GoogleTest's:
  --memory=host|cuda|sim  where the ranks run (host)
  --seed=N                for the moments of faults (1)
  --per-host=N            spreads the processes over pretend hosts
  --thorough              every case at full length
TUTTI_GPU_PATH and CUDA_DEVICE_MAX_CONNECTIONS are passed on.)";

bool everyCase = false;
std::atomic<int> allocationsToFailure = 0;

struct Skip {
  const char* reason;
};

class FaultTest : public testing::Test {
 public:
  explicit FaultTest(void (*body)()) : body_(body) {}

  void TestBody() override {
    try {
      body_();
      resetFreeProcesses();
    } catch (const Skip& skip) {
      GTEST_SKIP() << "Skipped because " << skip.reason;
    } catch (const std::exception& error) {
      FAIL() << error.what() << " (seed " << options().seed << ")" << abandonPool();
    }
  }

 private:
  void (*body_)();
};

void configure(const std::vector<std::string>& arguments) {
  for (const std::string& argument : arguments) {
    const std::string value = argument.substr(argument.find('=') + 1);
    if (argument.starts_with("--memory=")) {
      options().memory = value;
    } else if (argument.starts_with("--seed=")) {
      options().seed = std::stoull(value);
    } else if (argument.starts_with("--per-host=")) {
      options().processesPerHost = std::stoi(value);
    } else if (argument == "--thorough") {
      everyCase = true;
    } else {
      fail((argument == "--help" ? "" : "unknown option " + argument + "\n") + kUsage);
    }
  }
}

int runSuite(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  configure({argv + 1, argv + argc});
  if (!openPool()) return kSkipStatus;
  const int status = RUN_ALL_TESTS();
  closePool();
  const bool nonePassed = testing::UnitTest::GetInstance()->successful_test_count() == 0;
  return status == 0 && nonePassed && !GTEST_FLAG_GET(list_tests) ? kSkipStatus : status;
}

bool allocationFails() {
  int left = allocationsToFailure.load(std::memory_order_relaxed);
  while (left > 0 && !allocationsToFailure.compare_exchange_weak(left, left - 1, std::memory_order_relaxed)) {
  }
  return left == 1;
}

}  // namespace

bool addTest(const char* suite, const char* name, const char* file, int line, void (*body)()) {
  testing::RegisterTest(suite, name, nullptr, nullptr, file, line, [body]() { return new FaultTest(body); });
  return true;
}

void skipUnless(bool condition, const char* reason) {
  if (!condition) throw Skip{reason};
}

bool thorough() { return everyCase; }

size_t largeCount() {
  // On one card, a forced path costs a time slice for every exchange.
  const bool quick = !options().gpu() || (options().realGpu() && std::getenv("TUTTI_GPU_PATH") == nullptr);
  return size_t{1} << (thorough() || (quick && !kSanitized) ? 24 : 20);
}

double randomUpTo(double limit) {
  static std::mt19937_64 engine(options().seed);
  return std::uniform_real_distribution<double>(0, limit)(engine);
}

int occurrences(const std::string& text, const std::string& part) {
  int found = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++found;
  return found;
}

int failAllocation(int nth) { return allocationsToFailure.exchange(nth); }

}  // namespace faults

// The library's allocations come here too. A sanitizer has its own of each form, so all that pair up are replaced.
void* operator new(size_t bytes, const std::nothrow_t& /*unused*/) noexcept {
  return faults::allocationFails() ? nullptr : std::malloc(bytes);
}
void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

int main(int argc, char** argv) {
  try {
    return faults::runSuite(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s%s\n", error.what(), faults::abandonPool().c_str());
    return 1;
  }
}
