cmake_minimum_required(VERSION 3.25)
project(tutti VERSION 0.1.0 LANGUAGES C CXX)

option(TUTTI_CUDA "Build the CUDA back end if nvcc is found" ON)
option(TUTTI_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TUTTI_BENCH "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TUTTI_WERROR "Treat compiler warnings as errors" OFF)
set(TUTTI_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")

include(cmake/Toolchain.cmake)
include(cmake/Layers.cmake)

add_subdirectory(src)
add_subdirectory(cli)
if(TUTTI_BENCH)
  add_subdirectory(bench)
endif()
if(TUTTI_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()

install(DIRECTORY include/ DESTINATION include)
