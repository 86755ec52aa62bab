#include "base/settings/network.h"

#include "base/error.h"
#include "base/text.h"

namespace tutti {

Network askedNetwork(const Settings& settings, const char* netName) {
  const std::string variable = settings.value("NCCL_NET");
  const std::string name = variable.empty() && netName != nullptr ? netName : variable;
  if (name.empty()) return Network::Any;
  if (equalIgnoringCase(name, "Socket")) return Network::Socket;
  if (equalIgnoringCase(name, "UCX")) return Network::Ucx;
  if (equalIgnoringCase(name, "IB")) return Network::Ib;
  fail(Status::InvalidUsage,
       "{}={} names a network that Tutti does not have: it has Socket, UCX and IB, and loads no plug-ins",
       variable.empty() ? "config.netName" : "NCCL_NET", name);
}

}  // namespace tutti
