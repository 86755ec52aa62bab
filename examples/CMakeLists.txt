# Every example checks its own results, and runs as a test.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples/bin)

add_executable(recovery recovery/recovery.c)
target_compile_definitions(recovery PRIVATE TUTTI_NO_CUDA_HEADERS)
target_link_libraries(recovery PRIVATE tutti)
add_test(NAME example.recovery COMMAND recovery)
set_tests_properties(example.recovery PROPERTIES LABELS host TIMEOUT 60)
