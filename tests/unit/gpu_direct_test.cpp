// The parts of UCX's trial of GPUDirect that need no RDMA. tests/faults has the trial over a net plug-in.
#include <gtest/gtest.h>

#include <cstdlib>

#include "transport/gpu_direct_trial.h"
#include "transport/ucx_remote_key.h"

namespace tutti::cluster {
namespace {

bool hasKey(std::uint64_t domains, const std::vector<std::uint8_t>& afterMemoryType) {
  std::vector<std::uint8_t> packed(sizeof domains);
  std::memcpy(packed.data(), &domains, sizeof domains);
  packed.push_back(1);
  packed.insert(packed.end(), afterMemoryType.begin(), afterMemoryType.end());
  return hasKeyOfAnyDomain(std::as_bytes(std::span(packed)));
}

// From UCX 1.20 a byte for the GPU's device follows the keys.
TEST(UcxRemoteKey, ShowsANicOnlyIfADomainHasAKey) {
  EXPECT_FALSE(hasKeyOfAnyDomain({}));
  EXPECT_FALSE(hasKey(0, {}));
  EXPECT_FALSE(hasKey(0b100, {0}));
  EXPECT_FALSE(hasKey(0b100, {0, 0xff}));
  EXPECT_TRUE(hasKey(0b110, {0, 8, 0, 0, 0, 0, 0, 0, 0, 0, 0xff}));
  EXPECT_TRUE(hasKey(0b101, {8, 1, 2, 3, 4, 5, 6, 7, 8, 0}));
}

TEST(GpuDirectTrial, TransfersThroughUcxToItsOwnRank) {
  setenv("UCX_TLS", "tcp", 1);
  Doorbell bell{};
  const std::unique_ptr<RdmaTransport> transport =
      openUcx({"lo", 0, {}, GpuDirect::On, net::LinkTimeout::from(Settings())}, bell);
  std::vector<std::byte> memory(256 * kKiB, std::byte{7});
  memory.resize(2 * memory.size());
  const std::shared_ptr<void> registration = transport->registerGpuBuffer(memory, true);
  ASSERT_NE(registration, nullptr);
  transferToSelf(*transport, std::span(memory).first(256 * kKiB), std::span(memory).last(256 * kKiB));
  EXPECT_EQ(std::ranges::count(memory, std::byte{7}), std::ssize(memory));
}

}  // namespace
}  // namespace tutti::cluster
