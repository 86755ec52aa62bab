add_subdirectory(perf)
add_subdirectory(run)

add_executable(tutti_cli main.cpp)
set_target_properties(tutti_cli PROPERTIES OUTPUT_NAME tutti)
target_link_libraries(tutti_cli PRIVATE tutti_cli_perf tutti_cli_run)
install(TARGETS tutti_cli RUNTIME DESTINATION bin)
