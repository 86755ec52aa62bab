add_executable(status_scripted_rank scripted_rank.c)
target_compile_definitions(status_scripted_rank PRIVATE TUTTI_NO_CUDA_HEADERS)
target_link_libraries(status_scripted_rank PRIVATE tutti tutti_headers)

foreach(group Usage Listing Trouble Stragglers Output Churn Containers OtherUser)
  add_test(NAME Status.${group}
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/status_test.py -v ${group})
  set_tests_properties(Status.${group} PROPERTIES
    TIMEOUT 120
    ENVIRONMENT "TUTTI_PROGRAM=$<TARGET_FILE:tutti_cli>;TUTTI_SCRIPTED_RANK=$<TARGET_FILE:status_scripted_rank>")
endforeach()
set_tests_properties(Status.Containers Status.OtherUser PROPERTIES SKIP_REGULAR_EXPRESSION "OK \\(skipped")
# A rank that waits for a core is a straggler too.
set_tests_properties(Status.Stragglers PROPERTIES RUN_SERIAL ON)
