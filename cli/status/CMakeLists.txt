add_library(tutti_cli_status STATIC command.cpp jobs.cpp json_report.cpp text_report.cpp)
target_link_libraries(tutti_cli_status PRIVATE tutti_control)
# None of it is on a timed path, and full optimisation doubles the build time.
target_compile_options(tutti_cli_status PRIVATE -Og)
