#include "gpu/shared/exported_allocations.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/immortal.h"

namespace tutti::gpu {
namespace {

struct LendingRecords {
  std::mutex mutex;
  std::vector<std::weak_ptr<LentAllocation>> all;
};

}  // namespace

std::shared_ptr<LentAllocation> LentAllocation::record(const Allocation& allocation, std::function<bool()> isMapped) {
  auto lent = std::make_shared<LentAllocation>(LentAllocation{allocation, std::move(isMapped)});
  auto& block = immortal<LendingRecords>();
  const std::lock_guard lock(block.mutex);
  std::erase_if(block.all, std::mem_fn(&std::weak_ptr<LentAllocation>::expired));
  block.all.push_back(lent);
  return lent;
}

bool LentAllocation::someAreFreedButMapped() {
  auto& block = immortal<LendingRecords>();
  const std::lock_guard lock(block.mutex);
  return std::ranges::any_of(block.all, [](const std::weak_ptr<LentAllocation>& record) {
    const std::shared_ptr<LentAllocation> lent = record.lock();
    return lent && driver().inspect(lent->allocation.base).id != lent->allocation.id && lent->isMapped();
  });
}

}  // namespace tutti::gpu
