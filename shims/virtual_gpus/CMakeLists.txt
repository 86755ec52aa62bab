# One of these is loaded into every process of a job, so they link no CUDA library and no sanitizer's runtime.
add_library(cuda_hooks OBJECT
  allocations.cpp array_sizes.cpp callers.cpp capacity.cpp devices.cpp idle_contexts.cpp interface.cpp libraries.cpp
  nvml_handles.cpp nvml_topology.cpp real_gpus.cpp streams.cpp yielding_waits.cpp hooks/dlsym_hook.cpp
  hooks/driver_device_hooks.cpp hooks/driver_hooks.cpp hooks/driver_memory_hooks.cpp hooks/entry_point_hooks.cpp
  hooks/nvml_forwarding_hooks.cpp hooks/nvml_hooks.cpp hooks/runtime_copy_hooks.cpp hooks/runtime_device_hooks.cpp
  hooks/runtime_memory_hooks.cpp hooks/runtime_stream_hooks.cpp)
target_include_directories(cuda_hooks PRIVATE .)
target_include_directories(cuda_hooks SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(cuda_hooks PRIVATE tutti_runtime)
target_compile_options(cuda_hooks PRIVATE -fno-sanitize=all)

# They differ in what they export. Without virtual GPUs, only the driver's calls are hooked.
foreach(name virtual_gpus driver_hooks)
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/${name}.map)
  add_library(tutti_${name} SHARED)
  target_link_libraries(tutti_${name} PRIVATE cuda_hooks Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(tutti_${name} PRIVATE -fno-sanitize=all LINKER:--no-undefined LINKER:--version-script=${exports})
  set_target_properties(tutti_${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti LINK_DEPENDS ${exports})
  install(TARGETS tutti_${name} LIBRARY DESTINATION lib/tutti)
endforeach()
