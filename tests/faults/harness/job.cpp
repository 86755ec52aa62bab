#include "job.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <utility>

namespace faults {
namespace {

constexpr int kCommandSocket = 3;
// The result by which a rank says that one of its own checks failed.
constexpr ncclResult_t kCheckFailed = ncclNumResults;
constexpr std::array kFolderVariables = {"TMPDIR", "XDG_RUNTIME_DIR"};

struct Worker {
  std::shared_ptr<Process> process = std::make_shared<Process>();
  bool used = false;

  bool free() const { return process.use_count() == 1; }
};

// Never destroyed: in a fork that exits, the destructors would kill its siblings.
std::vector<Worker>& pool() {
  static auto* workers = new std::vector<Worker>;
  return *workers;
}

std::string describeStatus(int status) {
  return WIFSIGNALED(status) ? "signal " + std::to_string(WTERMSIG(status))
                             : "exit status " + std::to_string(WEXITSTATUS(status));
}

void checkSanitizerIsSilent(const Process& process) {
  const std::string errors = process.errors();
  if (contains(errors, "Sanitizer") || contains(errors, "runtime error:")) fail(errors);
}

void keepFree(int wanted) {
  while (std::ranges::count_if(pool(), &Worker::free) < wanted) pool().emplace_back();
}

int spares() { return options().realGpu() ? 5 : 0; }

}  // namespace

std::set<std::string> namesIn(const std::string& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  std::set<std::string> names;
  while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) names.insert(entry->d_name);
  names.erase(".");
  names.erase("..");
  return names;
}

std::string linkTarget(const std::string& path) {
  std::array<char, 256> target{};
  return readlink(path.c_str(), target.data(), target.size() - 1) < 0 ? "" : target.data();
}

std::vector<std::string> linesOf(const std::string& path) {
  std::vector<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

bool Resources::within(const Resources& limit) const {
  // A GPU's driver starts some threads, with their pipes, only when they are first needed. A leak outgrows that.
  const int lateThreads = options().gpu() ? 12 : 0;
  const size_t lateDescriptors = options().realGpu() ? 8 : 0;
  return descriptors.size() <= limit.descriptors.size() + lateDescriptors && threads <= limit.threads + lateThreads &&
         sharedMappings <= limit.sharedMappings;
}

std::string Resources::describe() const {
  std::string account = std::to_string(threads) + " threads, " + std::to_string(sharedMappings) + " shared mappings";
  for (const std::string& descriptor : descriptors) account.append(", ").append(descriptor);
  return account;
}

Process::Process() : errorFile_(memfd_create("errors", 0)) {
  std::array<int, 2> ends{};
  CHECK(errorFile_ >= 0 && fcntl(errorFile_, F_SETFL, O_APPEND) == 0);
  CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0);
  static int started = 0;
  const int number = started++;
  std::fflush(nullptr);
  pid_ = fork();
  CHECK(pid_ >= 0);
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (const int share = options().processesPerHost; share != 0)
      setenv("NCCL_HOSTID", ("host" + std::to_string(number / share)).c_str(), 1);
    dup2(errorFile_, STDERR_FILENO);
    dup2(ends[1], kCommandSocket);
    closefrom(kCommandSocket + 1);
    try {
      runCommands(kCommandSocket);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s\n", error.what());
      _exit(1);
    }
    std::exit(0);
  }
  socket_ = ends[0];
  close(ends[1]);
}

Process::~Process() {
  if (!ended_) {
    ::kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  close(socket_);
  close(errorFile_);
}

void Process::runCommands(int socket) {
  const auto reply = [socket](const Outcome& outcome) { ::send(socket, &outcome, sizeof outcome, MSG_NOSIGNAL); };
  const auto backend = options().gpu() ? conformance::makeGpuBackend(options().memory) : conformance::makeHostBackend();
  if (!backend) return reply({.result = ncclSystemError});
  Rank rank(*backend);
  reply({});
  for (Command command{}; TEMP_FAILURE_RETRY(recv(socket, &command, sizeof command, 0)) == sizeof command;) {
    try {
      reply(command.invoke(rank, command.captures.data()));
    } catch (const std::exception& error) {
      Outcome outcome{.result = kCheckFailed};
      outcome.setText(rankName(rank.index) + ": " + error.what());
      reply(outcome);
    }
  }
}

bool Process::usable() {
  if (!std::exchange(started_, true)) usable_ = !receive().failed();
  return usable_;
}

void Process::send(const Command& command) {
  CHECK(usable());
  if (::send(socket_, &command, sizeof command, MSG_NOSIGNAL) != sizeof command) receive();
}

bool Process::repliesWithin(double seconds) const {
  pollfd watched{.fd = socket_, .events = POLLIN, .revents = 0};
  return poll(&watched, 1, static_cast<int>(seconds * 1000)) > 0;
}

Outcome Process::receive() {
  const std::string name = "process " + std::to_string(pid_);
  if (!repliesWithin(kHangSeconds)) fail(name + " hangs");
  Outcome outcome;
  if (recv(socket_, &outcome, sizeof outcome, 0) != sizeof outcome) {
    fail(name + " ended unbidden, with " + describeStatus(awaitEnd()));
  }
  return outcome;
}

Outcome Process::finish() {
  const Outcome outcome = receive();
  if (outcome.result == kCheckFailed) fail(outcome.text());
  return outcome;
}

double Process::kill() {
  const double time = now();
  CHECK(!ended_ && ::kill(pid_, SIGKILL) == 0);
  awaitEnd();
  return time;
}

void Process::stop() {
  CHECK(!ended_ && ::kill(pid_, SIGSTOP) == 0);
  awaitStop();
}

void Process::awaitStop() {
  CHECK_SOON(waitpid(pid_, &status_, WNOHANG | WUNTRACED) == pid_);
  ended_ = !WIFSTOPPED(status_);
  if (ended_) fail("a process that was to stop ended with " + describeStatus(status_));
}

void Process::resume() const { CHECK(!ended_ && ::kill(pid_, SIGCONT) == 0); }
void Process::askToExit() const { shutdown(socket_, SHUT_WR); }

int Process::awaitEnd() {
  if (!ended_) CHECK_SOON(waitpid(pid_, &status_, WNOHANG) == pid_);
  ended_ = true;
  return status_;
}

Resources Process::resources() const {
  const std::string folder = "/proc/" + std::to_string(pid_);
  const std::string descriptors = folder + "/fd/";
  Resources held{.threads = static_cast<int>(namesIn(folder + "/task").size())};
  // The GPU's driver opens its devices whenever it likes.
  for (const std::string& name : namesIn(descriptors)) {
    const std::string target = linkTarget(descriptors + name);
    if (!contains(target, "/dev/nvidia")) held.descriptors.push_back(target);
  }
  for (const std::string& line : linesOf(folder + "/maps")) held.sharedMappings += contains(line, "memfd:") ? 1 : 0;
  return held;
}

void Process::checkHoldsNoMoreThan(const Resources& before) const {
  if (comesTrue([&] { return resources().within(before); }, kHangSeconds / 4)) return;
  fail("a rank that held " + before.describe() + "\nnow holds " + resources().describe());
}

std::string Process::errors() const {
  std::string written(lseek(errorFile_, 0, SEEK_END) - forgotten_, '\0');
  CHECK(pread(errorFile_, written.data(), written.size(), forgotten_) >= 0);
  return written;
}

void Process::forgetErrors() {
  checkSanitizerIsSilent(*this);
  forgotten_ = lseek(errorFile_, 0, SEEK_END);
}

Orphan::~Orphan() {
  if (!parent_.ended()) parent_.kill();
  if (!lives()) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

bool Orphan::lives() const { return waitpid(pid_, nullptr, WNOHANG) == 0; }

pid_t forkIdleChild() {
  const pid_t child = fork();
  CHECK(child >= 0);
  if (child > 0) return child;
  sleep(static_cast<unsigned>(kHangSeconds));
  _exit(0);
}

Job::Job(int processes) {
  resetFreeProcesses();
  keepFree(processes + spares());
  for (Worker& worker : pool()) {
    if (size() == processes || !worker.free()) continue;
    worker.used = true;
    CHECK(worker.process->usable());
    worker.process->forgetErrors();
    members_.push_back(worker.process);
  }
}

Job Job::joined(int ranks, const char* setting, const char* value) {
  Job job(ranks);
  if (setting != nullptr) job.set(setting, value);
  job.join();
  return job;
}

Job Job::only(const std::vector<int>& ranks) const {
  Job part = *this;
  part.members_.clear();
  for (const int rank : ranks) part.members_.push_back(members_.at(rank));
  return part;
}

Job Job::without(int rank) const {
  Job rest = *this;
  rest.members_.erase(rest.members_.begin() + rank);
  return rest;
}

void Job::append(const Job& others) { members_.insert(members_.end(), others.members_.begin(), others.members_.end()); }

Outcomes Job::finish() const {
  Outcomes outcomes;
  for (const auto& member : members_) outcomes.push_back(member->finish());
  return outcomes;
}

void Job::killAll() const {
  for (const auto& member : members_) member->kill();
}

void Job::set(const char* name, const char* value) const {
  run([=](Rank& rank) { rank.set(name, value); });
}

ncclUniqueId Job::newId() const {
  const auto make = [](Rank&) {
    Outcome made;
    MUST(ncclGetUniqueId(&made.id));
    return made;
  };
  return members_.front()->run(make).id;
}

void Job::startJoining(int rank, const ncclUniqueId& id) const {
  members_.at(rank)->start([id, ranks = size(), rank](Rank& own) { return own.join(id, ranks, rank); });
}

Outcomes Job::tryToJoin(const ncclUniqueId& id) const {
  for (int rank = 0; rank < size(); ++rank) startJoining(rank, id);
  return finish();
}

void Job::join() const { CHECK_ALL(tryToJoin(), ncclSuccess); }

void Job::joinAgain() const {
  run([id = newId()](Rank& rank) { MUST(ncclCommInitRank(&rank.second, rank.size, id, rank.index)); });
}

ncclUniqueId Job::growthId() const {
  const auto makeId = [](Rank& rank) {
    Outcome made;
    MUST(ncclCommGetUniqueId(rank.comm, &made.id));
    return made;
  };
  return members_.front()->run(makeId).id;
}

void Job::grow(const Job& newcomers) {
  const ncclUniqueId id = growthId();
  const int residents = size();
  append(newcomers);
  for (int number = 0; number < size(); ++number) {
    members_[number]->start([id, ranks = size(), number, isNew = number >= residents](Rank& rank) {
      ncclComm_t made = nullptr;
      const ncclUniqueId* known = isNew || number == 0 ? &id : nullptr;
      const ncclResult_t result = ncclCommGrow(rank.comm, ranks, known, isNew ? number : -1, &made, nullptr);
      return rank.adopt(result, made);
    });
  }
  CHECK_ALL(finish(), ncclSuccess);
}

void Job::checkWorks() const {
  for (int number = 0; number < size(); ++number) {
    members_[number]->start([number, ranks = size()](Rank& rank) {
      CHECK_EQUAL(rank.size, ranks);
      CHECK_EQUAL(rank.index, number);
      return rank.sum();
    });
  }
  CHECK_ALL(finish(), ncclSuccess);
}

void checkAll(const Outcomes& outcomes, ncclResult_t expected, const std::vector<std::string>& parts,
              const char* check) {
  for (size_t i = 0; i < outcomes.size(); ++i) {
    const std::string which = check + (", answer " + std::to_string(i));
    checkEqual(outcomes[i].result, expected, (which + " (" + outcomes[i].text() + ")").c_str());
    for (const std::string& part : parts) checkContains(outcomes[i].text(), part, which.c_str());
  }
}

double latest(const Outcomes& outcomes) { return std::ranges::max(outcomes, {}, &Outcome::at).at; }

bool openPool() {
  // Orphans come to this process, which so learns of any that were left.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  setenv("TUTTI_DEVICE", options().gpu() ? "gpu" : "host", 1);
  keepFree(1 + spares());
  if (pool().front().process->usable()) return true;
  std::printf("Skipped because there is no %s device here\n", options().memory.c_str());
  pool().clear();
  return false;
}

void resetFreeProcesses() {
  for (Worker& worker : pool()) {
    if (!worker.free() || !std::exchange(worker.used, false)) continue;
    checkSanitizerIsSilent(*worker.process);
    if (!worker.process->ended()) worker.process->run([](Rank& rank) { rank.reset(); });
  }
  std::erase_if(pool(), [](const Worker& worker) { return worker.free() && worker.process->ended(); });
}

void closePool() {
  resetFreeProcesses();
  for (const Worker& worker : pool()) worker.process->askToExit();
  for (const Worker& worker : pool()) {
    const int status = worker.process->awaitEnd();
    if (status != 0) fail("a rank that had finished ended with " + describeStatus(status));
    checkSanitizerIsSilent(*worker.process);
  }
  pool().clear();
  checkTrue(waitpid(-1, nullptr, WNOHANG) < 0, "that no process is left");
}

std::string abandonPool() {
  constexpr size_t kTail = kSanitized ? 8000 : 1000;
  std::string account;
  for (const Worker& worker : std::exchange(pool(), {})) {
    const std::string errors = worker.process->errors();
    if (!worker.used || errors.empty()) continue;
    account += "\n--- process " + std::to_string(worker.process->pid()) + " wrote:\n";
    account += errors.substr(errors.size() - std::min(errors.size(), kTail));
  }
  return account;
}

FileWatch::FileWatch() : sharedBefore_(namesIn("/dev/shm")) {
  CHECK(mkdtemp(folder_.data()) != nullptr);
  for (const char* name : kFolderVariables) setenv(name, folder_.c_str(), 1);
}

FileWatch::~FileWatch() {
  for (const char* name : kFolderVariables) unsetenv(name);
  rmdir(folder_.c_str());
}

void FileWatch::checkNothingIsLeft() const {
  for (const std::string& name : namesIn(folder_)) fail("a rank left " + folder_ + "/" + name);
  // Other programs use this folder too.
  for (const std::string& name : namesIn("/dev/shm")) {
    if (contains(name, "tutti") && !sharedBefore_.contains(name)) fail("a rank left /dev/shm/" + name);
  }
}

}  // namespace faults
