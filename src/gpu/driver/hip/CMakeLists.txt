# lib/tutti/librccl.so.1: the library over HIP, from the same driver and kernels as over CUDA. Only the kernels need
# hipcc, so everything else is the objects that the other libraries are made of.
set(ROCM_PATH "$ENV{ROCM_PATH}" CACHE PATH "Where ROCm is. If empty, hipcc is looked for on the path and in /opt/rocm")
set(GPU_TARGETS "$ENV{GPU_TARGETS}" CACHE STRING "AMD GPUs to compile for. If empty, gfx90a and gfx1030")

if(ROCM_PATH)
  find_program(hipcc hipcc PATHS ${ROCM_PATH}/bin NO_DEFAULT_PATH NO_CACHE)
  if(NOT hipcc)
    message(FATAL_ERROR "ROCM_PATH is ${ROCM_PATH}, but there is no bin/hipcc under it")
  endif()
else()
  find_program(hipcc hipcc PATHS /opt/rocm/bin NO_CACHE)
endif()
if(NOT hipcc)
  message(STATUS "Tutti's HIP back end: OFF")
  return()
endif()
file(REAL_PATH ${hipcc} rocm)
cmake_path(GET rocm PARENT_PATH rocm)
cmake_path(GET rocm PARENT_PATH rocm)
if(ROCM_PATH)
  set(rocm ${ROCM_PATH})
endif()
find_library(hip_library amdhip64 HINTS ${rocm}/lib ${rocm}/lib64 REQUIRED NO_CACHE)

string(REGEX MATCHALL "[^;, ]+" targets "${GPU_TARGETS}")
if(NOT targets)
  set(targets gfx90a gfx1030)
endif()
message(STATUS "Tutti's HIP back end: ON, for ${targets}")
if(ROCM_PATH)
  list(PREPEND hipcc ROCM_PATH=${ROCM_PATH})
endif()
list(PREPEND hipcc ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd)
list(TRANSFORM targets PREPEND --offload-arch= OUTPUT_VARIABLE architectures)

# No fused multiply-add, as on the CPU. Optimised in every kind of build, since HIP 5.2's compiler fails otherwise.
add_custom_command(OUTPUT kernels.o DEPENDS ../../kernels/kernels.cu DEPFILE kernels.d COMMAND_EXPAND_LISTS VERBATIM
  COMMAND ${hipcc} ${architectures} -x hip -std=c++20 -O2 -ffp-contract=off -fPIC -fvisibility=hidden
    -Wall -Wextra $<$<BOOL:${TUTTI_WERROR}>:-Werror> -I${PROJECT_SOURCE_DIR}/src -MD -MF kernels.d
    -c ${CMAKE_CURRENT_SOURCE_DIR}/../../kernels/kernels.cu -o kernels.o)

add_library(tutti_hip INTERFACE)
target_include_directories(tutti_hip SYSTEM INTERFACE ${rocm}/include)
target_compile_definitions(tutti_hip INTERFACE __HIP_PLATFORM_AMD__)
target_link_libraries(tutti_hip INTERFACE ${hip_library})

add_library(tutti_hip_driver STATIC ../cuda_driver.cpp ${CMAKE_CURRENT_BINARY_DIR}/kernels.o)
target_link_libraries(tutti_hip_driver PRIVATE tutti_gpu tutti_hip)
# Unlike CUDA, HIP marks the results of its calls as not to be dropped, even where freeing can do nothing about them.
target_compile_options(tutti_hip_driver PRIVATE -Wno-unused-result)
# Tools see the file as CUDA's.
set_target_properties(tutti_hip_driver PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

tutti_library(tutti_rccl $<LINK_LIBRARY:WHOLE_ARCHIVE,tutti_hip_driver>)
add_library(tutti::rccl ALIAS tutti_rccl)
target_link_libraries(tutti_rccl INTERFACE tutti_hip)
target_link_options(tutti_rccl PRIVATE LINKER:--no-undefined)
set_target_properties(tutti_rccl PROPERTIES
  OUTPUT_NAME rccl SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti HIPCC "${hipcc}" GPU_TARGETS "${targets}")
install(TARGETS tutti_rccl LIBRARY DESTINATION lib/tutti)
# As libtutti_nccl.so does for NCCL, this lets `tutti run` preload it by a name that is Tutti's alone.
set(alias ${PROJECT_BINARY_DIR}/lib/tutti/libtutti_rccl.so)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti)
file(CREATE_LINK librccl.so.1 ${alias} SYMBOLIC)
install(FILES ${alias} DESTINATION lib/tutti)
tutti_package_file(${PROJECT_SOURCE_DIR}/cmake/package/tutti-rccl.cmake)
tutti_package_file(${PROJECT_SOURCE_DIR}/cmake/package/tutti-rccl.pc)
