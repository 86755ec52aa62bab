tutti_layer(comm
  SOURCES child_communicators.cpp comm_resources.cpp communicator.cpp devices.cpp link_log.cpp memory.cpp progress.cpp
          started_calls.cpp topology.cpp
  USES bootstrap cluster cpu gpu runtime topo window)
target_link_libraries(tutti_comm PRIVATE ${CMAKE_DL_LIBS})
