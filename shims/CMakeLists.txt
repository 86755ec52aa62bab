# Libraries of their own, which stand in for the CUDA runtime or wrap it. libtutti links neither.
add_subdirectory(host_runtime)
if(TUTTI_HAVE_CUDA)
  add_subdirectory(virtual_gpus)
endif()
