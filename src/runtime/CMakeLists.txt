tutti_layer(runtime)

if(TUTTI_HAVE_CUDA)
  add_subdirectory(virtual)
endif()
