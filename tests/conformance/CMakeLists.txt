# One black-box suite over the public API. A program is the suite, a library, and a definition of makeGpuBackend().
add_library(conformance_suite OBJECT
  harness/checks.cpp harness/jobs.cpp harness/main.cpp harness/program.cpp harness/rank.cpp harness/worker.cpp
  api_test.cpp collectives_test.cpp groups_test.cpp init_test.cpp numbers_test.cpp programs_test.cpp
  requests_test.cpp settings_test.cpp streams_test.cpp tags_test.cpp teardown_test.cpp types_test.cpp)
target_include_directories(conformance_suite PUBLIC harness)
target_link_libraries(conformance_suite PUBLIC tutti_headers GTest::gtest rapidcheck Threads::Threads)
target_compile_definitions(conformance_suite PRIVATE TUTTI_NO_CUDA_HEADERS)
# The time goes into compiling the tests, not into running them, and the other way round for these.
target_compile_options(conformance_suite PRIVATE -O0)
add_library(conformance_checker OBJECT harness/batch.cpp harness/calls.cpp harness/reference.cpp)
add_library(host_backend OBJECT harness/host_backend.cpp)
foreach(part conformance_checker host_backend)
  target_link_libraries(${part} PRIVATE tutti_headers)
  target_compile_definitions(${part} PRIVATE TUTTI_NO_CUDA_HEADERS)
  target_sources(conformance_suite INTERFACE $<TARGET_OBJECTS:${part}>)
endforeach()

# conformance_tests(NAME PROGRAM target MEMORY name LAYOUT name LABEL label [SCALE] [ARGUMENTS flag...]
#                   [ENVIRONMENT variable=value...])
# registers one configuration as a few tests called conformance.NAME.*. SCALE adds the most ranks and the largest
# counts. Sanitizer builds run the quick setting.
function(conformance_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "SCALE" "PROGRAM;MEMORY;LAYOUT;LABEL" "ARGUMENTS;ENVIRONMENT")
  set(collectives "Collectives.*")
  set(numbers "Numbers.*")
  set(groups "Groups.*:Messages.*:Programs.*")
  set(scale "Scale.*")
  set(api "-${collectives}:${numbers}:${groups}:${scale}")
  set(parts collectives numbers groups api)
  if(TUTTI_SANITIZE)
    list(APPEND arg_ARGUMENTS --quick)
  elseif(arg_SCALE)
    list(APPEND parts scale)
  endif()
  foreach(part IN LISTS parts)
    add_test(NAME conformance.${name}.${part}
      COMMAND ${arg_PROGRAM} --memory=${arg_MEMORY} --layout=${arg_LAYOUT} --gtest_filter=${${part}} ${arg_ARGUMENTS})
    set_tests_properties(conformance.${name}.${part} PROPERTIES
      LABELS ${arg_LABEL} TIMEOUT 600 SKIP_RETURN_CODE 77 ENVIRONMENT "${arg_ENVIRONMENT}")
    if(part STREQUAL "scale")
      set_tests_properties(conformance.${name}.${part} PROPERTIES RUN_SERIAL ON)
    endif()
    if(arg_LABEL STREQUAL "gpu")
      set_tests_properties(conformance.${name}.${part} PROPERTIES RESOURCE_LOCK gpu)
    endif()
  endforeach()
endfunction()

add_executable(conformance)
target_link_libraries(conformance PRIVATE conformance_suite tutti)
if(TUTTI_HAVE_CUDA)
  target_sources(conformance PRIVATE harness/cuda_backend.cpp)
  target_link_libraries(conformance PRIVATE CUDA::cudart_static)
else()
  target_sources(conformance PRIVATE harness/no_gpu_backend.cpp)
endif()

set(host PROGRAM conformance MEMORY host LABEL host)
conformance_tests(host.processes ${host} LAYOUT processes SCALE)
conformance_tests(host.threads ${host} LAYOUT threads)
conformance_tests(host.grouped ${host} LAYOUT grouped)
# Hosts of uneven size, whose ranks are not neighbours.
# Loopback TCP is encrypted only on demand. host.tcp.scale and the runs on the simulated GPU cover it in the clear.
conformance_tests(host.tcp ${host} LAYOUT processes ARGUMENTS --hosts=010 --quick ENVIRONMENT TUTTI_ENCRYPT=1)
conformance_tests(host.plugin ${host} LAYOUT processes ARGUMENTS --hosts=010 --quick ENVIRONMENT ${over_plugin})
if(NOT TUTTI_SANITIZE)
  conformance_tests(host.mixed ${host} LAYOUT mixed ARGUMENTS --quick)
  add_test(NAME conformance.host.tcp.scale
    COMMAND conformance --layout=processes --hosts=010
            --gtest_filter=Scale.CollectivesRunOnTheMostRanks:Scale.IntegerAverages*)
  set_tests_properties(conformance.host.tcp.scale PROPERTIES LABELS host TIMEOUT 600 RUN_SERIAL ON)
  conformance_tests(host.ucx ${host} LAYOUT processes ARGUMENTS --hosts=010 --quick ENVIRONMENT ${ucx_over_tcp})
endif()

set(cuda PROGRAM conformance MEMORY cuda LABEL gpu)
foreach(layout threads processes)
  conformance_tests(cuda.${layout} ${cuda} LAYOUT ${layout} SCALE)
  conformance_tests(cuda.${layout}.one_queue ${cuda} LAYOUT ${layout} ENVIRONMENT CUDA_DEVICE_MAX_CONNECTIONS=1)
  conformance_tests(cuda.${layout}.peer ${cuda} LAYOUT ${layout} ENVIRONMENT TUTTI_GPU_PATH=peer)
  conformance_tests(cuda.${layout}.staged ${cuda} LAYOUT ${layout} ENVIRONMENT TUTTI_GPU_PATH=staged)
  conformance_tests(cuda.${layout}.paced ${cuda} LAYOUT ${layout} ENVIRONMENT TUTTI_GPU_PATH=paced)
endforeach()
conformance_tests(cuda.hosts ${cuda} LAYOUT processes ARGUMENTS --hosts=0011)
# Only a rank with a GPU of its own gets the kernel that waits for the proxy thread, unless that is forced.
conformance_tests(cuda.hosts.peer ${cuda} LAYOUT processes ARGUMENTS --hosts=0011 --quick ENVIRONMENT TUTTI_GPU_PATH=peer)
conformance_tests(cuda.hosts.mixed ${cuda} LAYOUT mixed ARGUMENTS --hosts=01)
conformance_tests(cuda.grouped ${cuda} LAYOUT grouped)
conformance_tests(cuda.mixed ${cuda} LAYOUT mixed ARGUMENTS --quick)

foreach(layout threads processes)
  add_test(NAME conformance.cuda.${layout}.sanitized
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/harness/under_compute_sanitizer.sh $<TARGET_FILE:conformance> --layout=${layout})
  set_tests_properties(conformance.cuda.${layout}.sanitized PROPERTIES
    LABELS gpu TIMEOUT 600 SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu)
endforeach()

add_test(NAME conformance.cuda.gpu_direct COMMAND ${with_cuda_in_ucx}
  $<TARGET_FILE:conformance> --memory=cuda --layout=processes --hosts=011 --gtest_filter=${gpu_direct_cases})
set_tests_properties(conformance.cuda.gpu_direct PROPERTIES
  LABELS gpu TIMEOUT 600 SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu ENVIRONMENT "${gpu_direct}")

function(packaging_test name)
  add_test(NAME packaging.${name} COMMAND ${ARGN})
  set_tests_properties(packaging.${name} PROPERTIES LABELS host TIMEOUT 120 ENVIRONMENT TUTTI_DEVICE=host)
endfunction()

function(header_test name definition)
  add_executable(${name} header_test.c)
  set_target_properties(${name} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_compile_definitions(${name} PRIVATE ${definition})
  target_link_libraries(${name} PRIVATE tutti_headers tutti ${ARGN})
  packaging_test(${name} ${name})
endfunction()

header_test(header_without_cuda TUTTI_NO_CUDA_HEADERS)
if(TUTTI_HAVE_CUDA)
  header_test(header_with_cuda EXPECT_CUDA_HEADERS CUDA::toolkit)
endif()

# A sanitizer adds a runtime and symbols of its own.
if(NOT TUTTI_SANITIZE)
  packaging_test(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.sh $<TARGET_FILE:tutti> libtutti.so)
  packaging_test(drop_in_exports ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.sh $<TARGET_FILE:tutti_nccl> libnccl.so.2)
  packaging_test(moved_install
    ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR} ${CMAKE_C_COMPILER})
endif()
