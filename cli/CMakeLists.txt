find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# The commands that do no heavy work add their files to the program itself. They are then compiled together and
# unoptimised, because CLI11's templates would otherwise take most of the build time.
add_executable(tutti_cli main.cpp)
target_compile_options(tutti_cli PRIVATE -O0)
target_link_libraries(tutti_cli PRIVATE tutti_cli_perf tutti_cli_topo CLI11::CLI11)
# Otherwise CMake pads the search path with empty entries, which mean the current folder.
set_target_properties(tutti_cli PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
set_target_properties(tutti_cli PROPERTIES OUTPUT_NAME tutti)
install(TARGETS tutti_cli RUNTIME DESTINATION bin)

foreach(part common completion doctor perf run status topo)
  add_subdirectory(${part})
endforeach()
