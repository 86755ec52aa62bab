#include "transport/rdma_transport.h"

namespace tutti::cluster {

std::unique_ptr<RdmaTransport> openUcx(const UcxChoice& /*choice*/, Doorbell& /*bell*/) {
  fail(Status::SystemError, "this Tutti was built without UCX's headers (libucx-dev)");
}

}  // namespace tutti::cluster
