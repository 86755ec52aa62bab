// A client of the local root (see local_protocol.h).
#include "base/shared_by_key.h"
#include "base/timeouts.h"
#include "bootstrap/local_protocol.h"

namespace tutti {

std::optional<RankControl> runLocalClient(const InitArgs& initArgs, const LocalSocket& root, const Hello& own) {
  const Clock::time_point deadline = initArgs.deadlineFromNow(timeouts::kLocalRootError);
  StallReport stall(initArgs, timeouts::kLocalRootReport);
  std::string rootName = "another rank";
  const auto awaitRoot = [&]() -> const LocalSocket& {
    const auto remark = [&] { return rootName + " gathers the ranks of this host, and does not say who is late"; };
    while (!root.readableWithin(kLocalPollInterval) && !root.otherEndHasDied()) {
      initArgs.checkWorthWaiting();
      if (Clock::now() > deadline) throw initArgs.overdue("not all ranks came", remark());
      if (stall.isDue()) stall.print("the others", remark());
    }
    return root;
  };

  HelloReply reply{};
  if (!root.send(own) || !awaitRoot().receive(reply)) return std::nullopt;
  if (own.outcome.failed()) throw own.outcome.error();
  rootName = initArgs.nameAsKnown({reply.rootRank});
  LocalResult result;
  do {
    if (!awaitRoot().receive(result)) throw initArgs.earlyLeaveOf(reply.rootRank);
    stall.cancel();
  } while (!result.isFinal);
  if (result.outcome.failed()) throw result.outcome.error();
  try {
    awaitRoot();
    // Closing any descriptor of a file drops all the process's locks on it, so only one thread of a process takes them.
    const auto receive = [&] {
      std::vector<FileDescriptor> files = root.receiveFiles();
      if (files.empty()) throw initArgs.earlyLeaveOf(reply.rootRank);
      return std::make_shared<SharedMemory>(std::move(files));
    };
    RankControl control = attachRank(sharedByKey<SharedMemory>(result.memoryKey, receive), initArgs);
    root.send(ErrorRecord());
    return control;
  } catch (...) {
    root.send(ErrorRecord(currentError()));
    throw;
  }
}

}  // namespace tutti
