find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

add_library(faulty_nccl MODULE perf_faulty_nccl.cpp)
set_target_properties(faulty_nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(faulty_nccl PRIVATE tutti tutti_headers)

foreach(group Output Ranks Mpirun Against Usage)
  add_test(NAME Perf.${group}
    COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/perf_test.py
            $<TARGET_FILE:tutti_cli> $<TARGET_FILE:faulty_nccl> ${group})
  set_tests_properties(Perf.${group} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 180)
endforeach()

add_subdirectory(run)
add_subdirectory(status)
