# What the commands and the benchmarks share. It depends on none of them.
add_library(tutti_cli_common STATIC child.cpp elf_file.cpp process.cpp)
target_include_directories(tutti_cli_common PUBLIC ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(tutti_cli_common PUBLIC tutti_plan nlohmann_json::nlohmann_json)
target_compile_options(tutti_cli_common PRIVATE -O0)
