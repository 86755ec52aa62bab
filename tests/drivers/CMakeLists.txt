# The vendors' back ends, and the choice between a GPU and the host, on mock drivers.
add_compile_options(-O0)
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

function(driver_test name)
  add_test(NAME drivers.${name} COMMAND ${ARGN})
  set_tests_properties(drivers.${name} PROPERTIES LABELS host TIMEOUT 120 SKIP_REGULAR_EXPRESSION "OK \\(skipped")
endfunction()

# What a build without CUDA makes.
add_library(no_driver OBJECT ${PROJECT_SOURCE_DIR}/src/gpu/driver/no_driver.cpp)
target_link_libraries(no_driver PRIVATE tutti_gpu)
tutti_library(tutti_without_cuda no_driver)
set_target_properties(tutti_without_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

function(fallback_test group)
  driver_test(fallback.${group} Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/fallback_test.py -v ${group})
  set(variables PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/cli TUTTI_PROGRAM=$<TARGET_FILE:tutti_cli>
    TUTTI_WITHOUT_CUDA=$<TARGET_FILE:tutti_without_cuda> ${ARGN})
  set_tests_properties(drivers.fallback.${group} PROPERTIES ENVIRONMENT "${variables}")
endfunction()

if(TUTTI_HAVE_CUDA)
  fallback_test(Nvidia TUTTI_MOCKS=$<TARGET_FILE_DIR:mock_cuda>)

  # The static runtime accepts only the real libcuda, so the mock takes the place of the runtime's own functions.
  add_executable(cuda_driver_test cuda_test.cpp)
  target_link_libraries(cuda_driver_test PRIVATE tutti_driver tutti_gpu GTest::gtest_main)
  foreach(function cudaDeviceCanAccessPeer cudaDeviceGetP2PAttribute cudaFreeHost cudaGetDevice cudaGetDeviceCount
      cudaGetDriverEntryPointByVersion cudaHostAlloc cudaHostRegister)
    target_link_options(cuda_driver_test PRIVATE LINKER:--wrap=${function})
  endforeach()
  driver_test(cuda cuda_driver_test)
endif()

if(TARGET tutti_rccl)
  add_library(mock_hip SHARED mock_hip.cpp)
  get_target_property(hip_headers tutti_hip INTERFACE_INCLUDE_DIRECTORIES)
  target_include_directories(mock_hip SYSTEM PRIVATE ${hip_headers})
  target_compile_definitions(mock_hip PRIVATE __HIP_PLATFORM_AMD__)
  set_target_properties(mock_hip PROPERTIES
    OUTPUT_NAME amdhip64 CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/mocks)
  fallback_test(Amd TUTTI_MOCKS=$<TARGET_FILE_DIR:mock_hip>)
  fallback_test(AmdDeviceNode TUTTI_MOCKS=$<TARGET_FILE_DIR:mock_hip>)

  add_executable(hip_driver_test hip_test.cpp)
  target_link_libraries(hip_driver_test PRIVATE mock_hip tutti_hip_driver tutti_gpu GTest::gtest_main)
  target_link_options(hip_driver_test PRIVATE LINKER:--no-as-needed)
  driver_test(hip hip_driver_test)
endif()
