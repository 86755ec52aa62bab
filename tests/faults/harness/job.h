// Ranks as real processes that wait for commands. A command is a lambda: its bytes go to a fork of this program, which
// runs it. So it must capture by value, and no pointers but those to literals. The program itself never touches a GPU.
#pragma once

#include <sys/types.h>

#include <cstring>
#include <set>
#include <type_traits>

#include "rank.h"

namespace faults {

// What a process holds that a library could leak.
struct Resources {
  bool within(const Resources& limit) const;
  std::string describe() const;

  std::vector<std::string> descriptors{};
  int threads = 0;
  int sharedMappings = 0;
};

class Process {
 public:
  Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // The action takes a Rank&, and returns an Outcome or nothing.
  template <class Action>
  void start(const Action& action) {
    static_assert(std::is_trivially_copyable_v<Action> && sizeof(Action) <= sizeof(Command::captures));
    Command command{.invoke = [](Rank& rank, const void* captures) -> Outcome {
      const Action& copy = *static_cast<const Action*>(captures);
      if constexpr (std::is_void_v<decltype(copy(rank))>) {
        copy(rank);
        return {};
      } else {
        return copy(rank);
      }
    }};
    if constexpr (!std::is_empty_v<Action>) std::memcpy(command.captures.data(), &action, sizeof action);
    send(command);
  }
  // Fails if the rank hangs, dies or fails a check.
  Outcome finish();
  bool repliesWithin(double seconds) const;
  template <class Action>
  Outcome run(const Action& action) {
    start(action);
    return finish();
  }

  // Waits until the process has started. False if the machine has no such memory.
  bool usable();
  // Gives the time of the signal.
  double kill();
  void stop();
  void awaitStop();
  void resume() const;
  // Lets it leave through exit(), as a program does.
  void askToExit() const;
  // Gives the wait status.
  int awaitEnd();
  bool ended() const { return ended_; }

  pid_t pid() const { return pid_; }
  Resources resources() const;
  // Allows a helper thread some time to close things.
  void checkHoldsNoMoreThan(const Resources& before) const;
  // Its standard error since it was last forgotten.
  std::string errors() const;
  void forgetErrors();

 private:
  struct Command {
    Outcome (*invoke)(Rank&, const void*);
    alignas(16) std::array<std::byte, 256> captures{};
  };

  void send(const Command& command);
  Outcome receive();
  static void runCommands(int socket);

  int socket_ = -1;
  int errorFile_;
  off_t forgotten_ = 0;
  pid_t pid_ = -1;
  bool started_ = false;
  bool usable_ = false;
  bool ended_ = false;
  int status_ = 0;
};

// A rank's child, which becomes this program's when the rank dies.
class Orphan {
 public:
  Orphan(Process& parent, pid_t pid) : parent_(parent), pid_(pid) {}
  Orphan(const Orphan&) = delete;
  Orphan& operator=(const Orphan&) = delete;
  ~Orphan();

  bool lives() const;

 private:
  Process& parent_;
  pid_t pid_;
};

// For a rank: forks a child that does nothing but keep its descriptors open.
pid_t forkIdleChild();

using Outcomes = std::vector<Outcome>;

// Processes in rank order. They outlive the job and are reused by later ones, since on a GPU they are slow to start.
class Job {
 public:
  // A process that has been used before comes with no communicator and none of its earlier settings.
  explicit Job(int processes);
  // With a communicator of all, made under the setting if there is one.
  static Job joined(int ranks, const char* setting = nullptr, const char* value = nullptr);

  int size() const { return static_cast<int>(members_.size()); }
  Process& operator[](int rank) const { return *members_.at(rank); }
  Job only(const std::vector<int>& ranks) const;
  Job without(int rank) const;
  void append(const Job& others);

  template <class Action>
  void start(const Action& action) const {
    for (const auto& member : members_) member->start(action);
  }
  Outcomes finish() const;
  template <class Action>
  Outcomes run(const Action& action) const {
    start(action);
    return finish();
  }

  void killAll() const;
  void set(const char* name, const char* value) const;
  ncclUniqueId newId() const;
  void startJoining(int rank, const ncclUniqueId& id) const;
  Outcomes tryToJoin(const ncclUniqueId& id) const;
  Outcomes tryToJoin() const { return tryToJoin(newId()); }
  void join() const;
  // Gives each rank a `second` communicator.
  void joinAgain() const;
  ncclUniqueId growthId() const;
  // Adds the newcomers, who have no communicator, as the last ranks.
  void grow(const Job& newcomers);
  // Checks that the members are exactly the ranks of their communicator, in order, and that it sums.
  void checkWorks() const;

 private:
  std::vector<std::shared_ptr<Process>> members_;
};

// Each outcome has this result, and all the parts in its text.
void checkAll(const Outcomes& outcomes, ncclResult_t expected, const std::vector<std::string>& parts,
              const char* check);
#define CHECK_ALL(outcomes, expected, ...) checkAll(outcomes, expected, {__VA_ARGS__}, FAULTS_HERE #outcomes)
double latest(const Outcomes& outcomes);

// Call this first. False if the machine has no such memory.
bool openPool();
// Readies those that no job holds for the next. Fails if a sanitizer had anything to say about them.
void resetFreeProcesses();
// Ends all processes. Fails unless they exit cleanly, with no word from a sanitizer, and leave no process behind.
void closePool();
// Kills all processes, and gives the last of what they wrote.
std::string abandonPool();

// Gives ranks that start during its life a folder of their own for every kind of file.
class FileWatch {
 public:
  FileWatch();
  FileWatch(const FileWatch&) = delete;
  FileWatch& operator=(const FileWatch&) = delete;
  ~FileWatch();

  void checkNothingIsLeft() const;

 private:
  std::string folder_ = "/tmp/faults-XXXXXX";
  std::set<std::string> sharedBefore_;
};

std::set<std::string> namesIn(const std::string& folder);
std::string linkTarget(const std::string& path);
std::vector<std::string> linesOf(const std::string& path);

}  // namespace faults
