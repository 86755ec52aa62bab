tutti_layer(runtime USES base)
add_subdirectory(host)

if(TUTTI_HAVE_CUDA)
  add_subdirectory(virtual)
endif()
