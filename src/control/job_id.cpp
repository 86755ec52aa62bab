#include "control/job_id.h"

#include <unistd.h>

#include "base/error.h"
#include "base/system.h"
#include "control/records.h"

namespace tutti {
namespace {

constexpr std::uint32_t kMagic = 0x74747574;

}  // namespace

JobId JobId::random() { return {kMagic, kProtocol, hostToken(), randomWord(), {randomWord(), randomWord()}}; }

JobId JobId::fromAddress(std::string_view address) {
  const std::size_t colon = address.rfind(':');
  const std::string_view port = colon == std::string_view::npos ? "" : address.substr(colon + 1);
  if (colon == 0 || port.empty() || port.find_first_not_of("0123456789") != std::string_view::npos) {
    fail(Status::InvalidArgument, "NCCL_COMM_ID={} is not host:port", address);
  }
  return {kMagic, kProtocol, hostToken(), hashText(text("{} {} {}", kProtocol, geteuid(), address)), {}};
}

void JobId::check() const {
  if (magic != kMagic) fail(Status::InvalidArgument, "the unique id did not come from Tutti's ncclGetUniqueId");
  if (protocol != kProtocol) {
    fail(Status::InvalidUsage, "the unique id is from another version of Tutti (protocol {}, not {})", protocol,
         kProtocol);
  }
  if (host != hostToken()) {
    fail(Status::InvalidUsage,
         "the unique id was made on another host or in another network namespace, and a communicator's ranks must "
         "all be on one");
  }
}

JobId JobId::child(std::string_view occasion) const {
  JobId id = *this;
  id.name = hashText(text("{} {} {}", name, secret[0], occasion));
  return id;
}

}  // namespace tutti
