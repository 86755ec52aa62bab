// Host functions of NCCL's device API that frameworks link against, declared as the 2.30.7 binary interface has them.
#pragma once

#include <nccl.h>

#include <array>

namespace conformance {

struct CommProperties {
  size_t size = sizeof(CommProperties);
  unsigned magic = NCCL_API_MAGIC;
  unsigned version = NCCL_VERSION_CODE;
  int rank = -1;
  int nRanks = -1;
  int cudaDev = -1;
  int nvmlDev = -1;
  bool deviceApiSupport = true;
  bool multimemSupport = true;
  std::array<char, 18> laterFields{};
};

struct DevCommRequirements {
  size_t size = sizeof(DevCommRequirements);
  unsigned magic = NCCL_API_MAGIC;
  unsigned version = NCCL_VERSION_CODE;
  std::array<char, 80> requests{};
};

}  // namespace conformance

#pragma GCC visibility push(default)
extern "C" {
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, conformance::CommProperties* properties);
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const conformance::DevCommRequirements* requirements, void* deviceComm);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void* deviceComm);
}
#pragma GCC visibility pop
