# Only UCX's headers are needed to build. Its library is loaded when a job uses it.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
if(UCX_INCLUDE_DIR)
  set(ucx ucx_library.cpp ucx_transport.cpp ucx_worker.cpp)
else()
  set(ucx no_ucx.cpp)
endif()
message(STATUS "Tutti's UCX transport: ${UCX_INCLUDE_DIR}")

tutti_layer(transport
  SOURCES endpoint_table.cpp failure_detector.cpp gpu_direct_trial.cpp net_plugin.cpp plugin_channel.cpp
          plugin_connection.cpp plugin_deregistrar.cpp plugin_link.cpp plugin_transport.cpp tcp_endpoint.cpp
          transport_choice.cpp ucx_settings.cpp ${ucx}
  USES executor net simd topo)
target_link_libraries(tutti_transport PRIVATE ${CMAKE_DL_LIBS})
if(UCX_INCLUDE_DIR)
  target_include_directories(tutti_transport SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
endif()
