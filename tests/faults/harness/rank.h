// What a rank's process keeps from one command to the next.
#pragma once

#include <tutti.h>

#include <array>
#include <span>

#include "backend.h"
#include "check.h"

namespace faults {

// A rank's reply to a command.
struct Outcome {
  std::string text() const { return message.data(); }
  void setText(const std::string& words) { message[words.copy(message.data(), message.size() - 1)] = '\0'; }
  bool failed() const { return result != ncclSuccess; }

  ncclResult_t result = ncclSuccess;
  double at = now();
  double figure = 0;  // whatever else the command was to find out
  ncclUniqueId id{};
  std::array<char, 1500> message{};
};

// A result, with the library's words for it if it is an error.
Outcome outcomeOf(ncclResult_t result, ncclComm_t comm = nullptr);
Outcome figureOf(double figure);
ncclResult_t stateOf(ncclComm_t comm);

constexpr int32_t kUnwritten = 0x5a5a5a5a;
constexpr int32_t kPoison = -1;
// A rank's input is this pattern times its number plus one. The salt tells one call's data from another's.
constexpr int32_t pattern(size_t position, int salt) { return static_cast<int32_t>(position % 1024) + salt + 1; }

class Rank {
 public:
  explicit Rank(conformance::Backend& itsBackend);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank();

  // Sets a variable until the next reset.
  void set(const char* name, const char* value);
  void reset();

  Outcome join(const ncclUniqueId& id, int ranks, int number);
  // Makes `comm` a nonblocking communicator, whose init goes on in the background.
  void startJoining(const ncclUniqueId& id, int ranks, int number);
  // Destroys the present communicator, if any, in favour of one that a call has just made.
  Outcome adopt(ncclResult_t result, ncclComm_t made);
  Outcome shrinkToSurvivors();
  void destroy();
  void abort();

  // Fills this many elements of `send` with the rank's input, and of `recv` with kUnwritten.
  void prepare(size_t count, int salt = 0);
  // What is read stays valid until the next read or prepare.
  std::span<const int32_t> read(const int32_t* buffer, size_t count);
  bool holdsOnly(const int32_t* buffer, size_t count, int32_t value);
  bool holdsPattern(const int32_t* buffer, size_t count, int factor, int salt = 0);
  void checkPoisoned(const int32_t* buffer, size_t count, const char* check);
  int triangle() const { return size * (size + 1) / 2; }

  ncclResult_t enqueueSum(size_t count, ncclComm_t on) const;
  // Drains the stream, and gives the call's error or else the communicator's.
  Outcome finish(ncclResult_t called, ncclComm_t on) const;
  Outcome finish(ncclResult_t called) const { return finish(called, comm); }
  // An all-reduce from start to end. If it reports success, its data is checked.
  Outcome sum(size_t count = 1000);
  Outcome awaitError() const;
  std::vector<int> failedRanks() const;

  conformance::Backend& backend;
  cudaStream_t stream;
  ncclComm_t comm = nullptr;
  ncclComm_t second = nullptr;
  int index = 0;
  int size = 0;
  int32_t* send = nullptr;
  int32_t* recv = nullptr;

 private:
  void reserve(size_t count);
  void releaseBuffers();

  std::vector<int32_t> staging_;
  std::vector<const char*> variables_;
};

}  // namespace faults

#define CHECK_POISONED(rank, buffer, count) (rank).checkPoisoned(buffer, count, FAULTS_HERE #buffer)
