// Freeing GPU memory waits for the whole device and holds up other threads meanwhile. If a stream is waiting for a
// peer, that can be for ever. So the deferred freer frees things, and only when no call in the process is under way.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "base/timeouts.h"
#include "gpu/lifetime/process_resources.h"

namespace tutti::gpu {

class DeferredFreer {
 public:
  // Lasts while a call is being put on a stream.
  class Launch {
   public:
    Launch();
    Launch(const Launch&) = delete;
    Launch& operator=(const Launch&) = delete;
    ~Launch();
  };

  static constexpr auto kPeriod = timeouts::kStaleMapping / 3;

  static DeferredFreer& get();

  // Frees the site once nothing else refers to it.
  void keep(std::shared_ptr<ProcessResources> resources);
  // The same for memory that other processes map, which is also kept while `isMapped`.
  void keepWhile(Memory memory, std::function<bool()> isMapped);
  void discard(std::shared_ptr<void> resource);
  // Frees what can be freed now. The deferred freer's own thread tries again later.
  void tryFree() noexcept;
  // Even if that means waiting for calls under way.
  void freeNow();
  // Whether another communicator of this process has an unfinished call on a stream.
  bool hasWorkBeside(const ProcessResources& resources);

  // The deferred freer's thread runs `task` now and then, until it is removed.
  void addPeriodicTask(const void* owner, std::function<void()> task);
  void removePeriodicTask(const void* owner);

 private:
  struct ExportedMemory {
    bool isOver() const { return memory.use_count() == 1 && !isMapped(); }

    Memory memory;
    std::function<bool()> isMapped;
  };

  bool holdsNothing() const { return resources_.empty() && exportedMemory_.empty() && discarded_.empty(); }
  void run(const std::stop_token& stop);
  void freeIfQuiet();
  void stopThread();

  std::atomic<int> launches_ = 0;
  std::atomic<bool> freeing_ = false;

  std::mutex mutex_;
  std::vector<std::shared_ptr<ProcessResources>> resources_;
  std::vector<ExportedMemory> exportedMemory_;
  std::vector<std::shared_ptr<void>> discarded_;
  std::jthread thread_;
  std::uint64_t process_ = 0;

  std::mutex tasksMutex_;
  std::map<const void*, std::function<void()>> tasks_;
  std::condition_variable_any wake_;
};

}  // namespace tutti::gpu
