// UCX's functions, from a library that is loaded on first use.
#pragma once

#include <ucp/api/ucp.h>

#include <string_view>

namespace tutti::cluster {

#define TUTTI_UCX_FUNCTIONS(X)                  \
  X(version, ucp_get_version)                   \
  X(readConfig, ucp_config_read)                \
  X(modifyConfig, ucp_config_modify)            \
  X(releaseConfig, ucp_config_release)          \
  X(init, ucp_init_version)                     \
  X(queryContext, ucp_context_query)            \
  X(mapMemory, ucp_mem_map)                     \
  X(queryMemory, ucp_mem_query)                 \
  X(unmapMemory, ucp_mem_unmap)                 \
  X(packKey, ucp_rkey_pack)                     \
  X(releaseKey, ucp_rkey_buffer_release)        \
  X(createWorker, ucp_worker_create)            \
  X(address, ucp_worker_get_address)            \
  X(releaseAddress, ucp_worker_release_address) \
  X(progress, ucp_worker_progress)              \
  X(eventDescriptor, ucp_worker_get_efd)        \
  X(arm, ucp_worker_arm)                        \
  X(flush, ucp_ep_flush_nbx)                    \
  X(createEndpoint, ucp_ep_create)              \
  X(closeEndpoint, ucp_ep_close_nbx)            \
  X(send, ucp_tag_send_nbx)                     \
  X(receive, ucp_tag_recv_nbx)                  \
  X(statusOf, ucp_request_check_status)         \
  X(cancel, ucp_request_cancel)                 \
  X(release, ucp_request_free)                  \
  X(describe, ucs_status_string)

struct UcxLibrary {
  // Fails if it cannot be loaded.
  static const UcxLibrary& get();
  void check(ucs_status_t status, std::string_view action) const;

#define TUTTI_DECLARE(member, symbol) decltype(&(symbol)) member;
  TUTTI_UCX_FUNCTIONS(TUTTI_DECLARE)
#undef TUTTI_DECLARE
};

inline const UcxLibrary& ucx() { return UcxLibrary::get(); }

}  // namespace tutti::cluster
