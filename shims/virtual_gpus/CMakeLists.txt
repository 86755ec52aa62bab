# It is loaded into every process of a job, so it links no CUDA library and no sanitizer's runtime.
add_library(tutti_virtual_gpus SHARED
  allocations.cpp real_gpus.cpp devices.cpp dlsym_hook.cpp driver_hooks.cpp entry_point_hooks.cpp interface.cpp
  libraries.cpp nvml_hooks.cpp runtime_copy_hooks.cpp runtime_device_hooks.cpp runtime_memory_hooks.cpp
  runtime_stream_hooks.cpp streams.cpp)
target_include_directories(tutti_virtual_gpus SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(tutti_virtual_gpus PRIVATE tutti_runtime Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(tutti_virtual_gpus PRIVATE -fno-sanitize=all)
target_link_options(tutti_virtual_gpus PRIVATE
  -fno-sanitize=all LINKER:--no-undefined LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(tutti_virtual_gpus PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS tutti_virtual_gpus LIBRARY DESTINATION lib/tutti)
