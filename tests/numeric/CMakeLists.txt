add_executable(numeric_tests
  combine_properties_test.cpp combine_test.cpp cuda_formats_test.cpp examples_test.cpp formats_test.cpp
  mean_test.cpp reference.cpp scenario.cpp wide_test.cpp)
# These two give the library's type names other meanings.
set_source_files_properties(examples_test.cpp reference.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(numeric_tests PRIVATE tutti_simd GTest::gtest_main rapidcheck)
if(TUTTI_HAVE_CUDA)
  target_include_directories(numeric_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  set_property(SOURCE cuda_formats_test.cpp APPEND PROPERTY COMPILE_DEFINITIONS TUTTI_TEST_CUDA_HEADERS)
endif()
# Narrowing every float takes seconds only if the compiler vectorises the loop.
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT TUTTI_SANITIZE)
  set_property(SOURCE formats_test.cpp APPEND PROPERTY COMPILE_DEFINITIONS TUTTI_TEST_EVERY_FLOAT)
endif()
gtest_discover_tests(numeric_tests TEST_PREFIX numeric. DISCOVERY_MODE PRE_TEST)

if(TARGET tutti_simd_avx2)
  foreach(set avx2 avx512)
    add_test(NAME numeric.Symbols.${set}
      COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DSET=${set} -DOBJECT=$<TARGET_OBJECTS:tutti_simd_${set}>
              -P ${CMAKE_CURRENT_SOURCE_DIR}/CheckSymbols.cmake)
  endforeach()
endif()
