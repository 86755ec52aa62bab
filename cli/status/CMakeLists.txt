add_library(tutti_cli_status STATIC jobs.cpp json_report.cpp text_report.cpp)
target_link_libraries(tutti_cli_status PUBLIC tutti_cli_common tutti_bootstrap)
# None of it is on a timed path, and optimising nlohmann-json would take most of the build time.
target_compile_options(tutti_cli_status PRIVATE -O0)

target_sources(tutti_cli PRIVATE command.cpp)
target_link_libraries(tutti_cli PRIVATE tutti_cli_status)
