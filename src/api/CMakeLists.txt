add_library(tutti_api OBJECT
  arguments.cpp boundary.cpp collectives.cpp config.cpp creation.cpp launchers.cpp lifecycle.cpp
  parameters.cpp queries.cpp rccl.cpp requests.cpp unsupported.cpp group/call_order.cpp group/dependency_batches.cpp
  group/group.cpp group/host_streams.cpp window/device.cpp window/device_layouts.cpp window/windows.cpp)
tutti_layer_headers(api root)
target_include_directories(tutti_api PRIVATE ${root})
target_compile_definitions(tutti_api PRIVATE TUTTI_NO_CUDA_HEADERS)
target_link_libraries(tutti_api PUBLIC tutti_comm tutti_headers tutti_launch)

# tutti_library(TARGET DRIVER) links the whole library over a target that defines gpu::findDriver().
function(tutti_library target driver)
  set(exports ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  add_library(${target} SHARED)
  target_link_libraries(${target} PRIVATE tutti_api ${driver} PUBLIC tutti_headers)
  # nodelete: the library's threads and exit handler may outlive a dlclose.
  target_link_options(${target} PRIVATE
    LINKER:--version-script=${exports} LINKER:-Bsymbolic LINKER:-z,nodelete LINKER:--as-needed)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${exports} LINKER_LANGUAGE CXX INSTALL_RPATH "")
endfunction()

tutti_library(tutti tutti_driver)
set_target_properties(tutti PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR})
add_library(tutti::tutti ALIAS tutti)
install(TARGETS tutti LIBRARY DESTINATION lib)

# The drop-in has a folder of its own, so that installing Tutti never shadows a system NCCL.
tutti_library(tutti_nccl tutti_driver)
set_target_properties(tutti_nccl PROPERTIES
  OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti)
install(TARGETS tutti_nccl LIBRARY DESTINATION lib/tutti)
