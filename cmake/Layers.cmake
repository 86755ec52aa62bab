# Sets ROOT to a folder through which the current folder's headers, and no others, are included as "NAME/file.h".
function(tutti_layer_headers name root)
  set(folder ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/${name} SYMBOLIC)
  set(${root} ${folder} PARENT_SCOPE)
endfunction()

# tutti_layer(NAME SOURCES file... [USES layer...]) makes the current folder the static library tutti_NAME. Including a
# layer that is neither named in USES nor below one that is does not build.
function(tutti_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;USES")
  tutti_layer_headers(${name} root)
  list(TRANSFORM layer_USES PREPEND tutti_)
  if(layer_SOURCES)
    add_library(tutti_${name} STATIC ${layer_SOURCES})
    set(scope PUBLIC)
  else()
    add_library(tutti_${name} INTERFACE)
    set(scope INTERFACE)
  endif()
  target_include_directories(tutti_${name} ${scope} ${root})
  target_link_libraries(tutti_${name} ${scope} ${layer_USES})
endfunction()
