# The public headers as they are where CUDA's are absent. Only the GPU back end sees CUDA.
add_library(tutti_headers INTERFACE)
target_include_directories(tutti_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)

foreach(layer base numeric simd plan topo executor link net state monitor bootstrap share cpu transport cluster runtime gpu
              window comm launch api)
  add_subdirectory(${layer})
endforeach()
if(TUTTI_HIP)
  add_subdirectory(gpu/driver/hip)
endif()
