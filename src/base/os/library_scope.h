// The time that a program's thread spends inside a call of the library.
#pragma once

#include <pthread.h>

namespace tutti {

// pthread_cancel unwinds a thread from almost any system call, and would abort the process if that were in a
// destructor. So cancellation is put off for as long as one of these lives, except where the library asks for it.
class LibraryScope {
 public:
  // Putting it off takes two atomic operations, a tenth of a small call on a CPU. Such a call reaches no cancellation
  // point, so its scope is OnDemand, and whatever leaves that path calls deferCancellation() first.
  enum Deferral { AtOnce, OnDemand };

  explicit LibraryScope(Deferral deferral = AtOnce) {
    ++depth;
    if (deferral == AtOnce) deferCancellation();
  }
  LibraryScope(const LibraryScope&) = delete;
  LibraryScope& operator=(const LibraryScope&) = delete;
  ~LibraryScope() {
    if (--depth != 0 || !isDeferred) return;
    isDeferred = false;
    pthread_setcancelstate(programsCancelState, nullptr);
  }

  static void deferCancellation() {
    if (depth == 0 || isDeferred) return;
    isDeferred = true;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &programsCancelState);
  }

  // Calls of the library do not nest. So if this holds as one begins, a signal handler has interrupted another, which
  // may hold locks and cannot go on until the handler returns.
  static bool isOpen() { return depth != 0; }

  // A cancellation point, for a wait that is safe to unwind from.
  static void actOnCancellation() {
    if (depth != 1) return;
    pthread_setcancelstate(programsCancelState, nullptr);
    pthread_testcancel();
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
  }

 private:
  static constinit thread_local inline int depth = 0;
  static constinit thread_local inline bool isDeferred = false;
  static constinit thread_local inline int programsCancelState = PTHREAD_CANCEL_DISABLE;
};

}  // namespace tutti
