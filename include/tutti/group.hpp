// A scope whose calls start together.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <tutti/error.hpp>
#include <tutti/request.hpp>

namespace tutti {
inline namespace v1 {

class Group {
 public:
  Group() : outer_(innermost()) {
    detail::check(ncclGroupStart());
    innermost() = this;
  }
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  // Starts the calls, and throws if they fail. If an exception is leaving the scope, drops them instead.
  ~Group() noexcept(false) {
    if (!open_) return;
    if (std::uncaught_exceptions() == exceptions_) {
      end();
    } else {
      close();
      ncclGroupSimulateEnd(nullptr);
    }
  }

  // The same, before the scope ends. An inner group's calls start with those of the outermost.
  void end() {
    closeInnermost();
    const ncclResult_t result = ncclGroupEnd();
    if (result == ncclSuccess) return;
    // Asking for a communicator's state replaces the thread's message, so the group's is read first.
    const std::string message = detail::messageOf(result, nullptr);
    for (const auto& comm : communicators_) {
      const ncclResult_t state = *comm != nullptr ? detail::settledState(*comm) : ncclSuccess;
      if (state == ncclSuccess) continue;
      if (result == ncclInvalidArgument) throw Error(result, message, detail::failedRanksOf(*comm));
      detail::raise(result == ncclInProgress ? state : result, *comm);
    }
    if (result != ncclInProgress) throw Error(result, message);
  }

  // Starts the calls and does not wait for them. They must all be on one communicator of CPU ranks.
  [[nodiscard]] Request endAsRequest() {
    closeInnermost();
    Request request(communicators_.empty() ? nullptr : communicators_[0]);
    request.check(tuttiGroupEndRequest(&request.request_));
    return request;
  }

 private:
  friend class Communicator;
  template <class T>
  friend class Window;

  static Group*& innermost() {
    static thread_local Group* group = nullptr;
    return group;
  }

  static Group* outermost() {
    Group* group = innermost();
    while (group != nullptr && group->outer_ != nullptr) group = group->outer_;
    return group;
  }

  // Keeps the handle until the group ends, since ncclGroupEnd may write it, and a failure's details come from it.
  static void involve(const std::shared_ptr<ncclComm_t>& comm) {
    Group* group = outermost();
    if (group != nullptr && std::count(group->communicators_.begin(), group->communicators_.end(), comm) == 0) {
      group->communicators_.push_back(comm);
    }
  }

  static void keepAlive(std::shared_ptr<void> object) {
    if (Group* group = outermost()) group->kept_.push_back(std::move(object));
  }

  void closeInnermost() {
    if (!open_ || innermost() != this) throw Error(ncclInvalidUsage, "only the innermost open group can end");
    close();
  }

  void close() {
    open_ = false;
    innermost() = outer_;
  }

  Group* outer_;
  bool open_ = true;
  int exceptions_ = std::uncaught_exceptions();
  std::vector<std::shared_ptr<ncclComm_t>> communicators_;
  std::vector<std::shared_ptr<void>> kept_;
};

// Starts the calls that `calls` makes as one request, as in: start([&] { comm.allReduce(values); }).
template <std::invocable Calls>
[[nodiscard]] Request start(Calls&& calls) {
  Group group;
  calls();
  return group.endAsRequest();
}

}  // namespace v1
}  // namespace tutti
