// The endpoint that carries messages to a rank on another host over TCP.
#pragma once

#include <memory>

#include "net/connection_manager.h"
#include "transport/endpoint.h"

namespace tutti::cluster {

// Unless `writersBell` is null, large messages are sent by a thread of the endpoint's own, which notifies that
// doorbell.
std::unique_ptr<Endpoint> endpointOverTcp(net::ConnectionManager& connectionManager, net::Connected connected,
                                          Doorbell* writersBell);

}  // namespace tutti::cluster
