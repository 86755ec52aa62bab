#include "gpu/executor.h"
namespace tutti::gpu {
std::size_t sharedBytes(const Layout&) { return 0; }
std::unique_ptr<Executor> makeExecutor(const Membership&, const Barrier&) { return {}; }
}  // namespace tutti::gpu
