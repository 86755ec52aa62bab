# Only UCX's headers are needed to build. Its library is loaded when a job uses it.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
if(UCX_INCLUDE_DIR)
  set(ucx ucx_library.cpp ucx_wire.cpp ucx_worker.cpp)
else()
  set(ucx no_ucx.cpp)
endif()
message(STATUS "Tutti's UCX wire: ${UCX_INCLUDE_DIR}")

tutti_layer(cluster
  SOURCES engine.cpp executor.cpp fold.cpp journey.cpp one_sided.cpp porter.cpp routes.cpp streams.cpp suspicion.cpp
          wire_choice.cpp ${ucx}
  USES link net simd)
target_link_libraries(tutti_cluster PRIVATE ${CMAKE_DL_LIBS})
if(UCX_INCLUDE_DIR)
  target_include_directories(tutti_cluster SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
endif()
