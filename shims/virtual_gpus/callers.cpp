#include "callers.h"

#include "libraries.h"

namespace tutti::runtime {
namespace {

// It takes no lock, since a runtime asks for the current device in many of its calls.
class ObjectSet {
 public:
  // With no room left it holds everything, because a real GPU is the answer that cannot break a library.
  bool holds(const void* address) const {
    const size_t count = count_;
    return count > objects_.size() || std::any_of(objects_.begin(), objects_.begin() + count, [&](const Extent& one) {
             return address < one.end.load() && address >= one.start.load();
           });
  }

  void add(const LoadedObject& object) {
    const size_t index = count_++;
    if (index >= objects_.size()) return;
    objects_[index].start = object.start;
    objects_[index].end = object.end;
  }

 private:
  struct Extent {
    std::atomic<const void*> start{nullptr};
    std::atomic<const void*> end{nullptr};
  };

  std::array<Extent, 256> objects_{};
  std::atomic<size_t> count_{0};
};

constinit ObjectSet cudaLibraries;

}  // namespace

void noteRuntimeAt(const void* caller) {
  if (cudaLibraries.holds(caller)) return;
  if (const std::optional<LoadedObject> object = findObjectAt(caller)) cudaLibraries.add(*object);
}

bool isCudaLibrary(const void* caller) {
  if (cudaLibraries.holds(caller)) return true;
  const std::optional<LoadedObject> object = findObjectAt(caller);
  if (!object || !(object->file.starts_with("libcu") || object->file.starts_with("libnv"))) return false;
  cudaLibraries.add(*object);
  return true;
}

bool isNvml(const void* caller) {
  const std::optional<LoadedObject> object = findObjectAt(caller);
  return object && object->file.starts_with("libnvidia-ml.");
}

}  // namespace tutti::runtime
