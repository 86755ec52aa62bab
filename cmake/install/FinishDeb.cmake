# Runs on the staged .deb: adds the few files under /usr by which Tutti is found, and works out its dependencies.
set(prefix ${CPACK_PACKAGING_INSTALL_PREFIX})
set(root ${CPACK_TEMPORARY_DIRECTORY})

file(GLOB_RECURSE linked RELATIVE ${root}${prefix} ${root}${prefix}/bin/* ${root}${prefix}/share/*)
foreach(file IN LISTS linked)
  string(REPLACE zsh/site-functions zsh/vendor-completions link ${root}/usr/${file})
  cmake_path(GET link PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${prefix}/${file} ${link} SYMBOLIC)
endforeach()

# pkg-config would take a link's folder for the prefix. CMake searches /opt by itself.
file(GLOB copied RELATIVE ${root}${prefix} ${root}${prefix}/lib/pkgconfig/*)
foreach(file IN LISTS copied)
  file(READ ${root}${prefix}/${file} text)
  string(REPLACE [[${pcfiledir}/../..]] ${prefix} text "${text}")
  file(WRITE ${root}/usr/${file} "${text}")
endforeach()

# The builder's umask must not decide who can use the package.
execute_process(COMMAND chmod -R go=u,go-w ${root} COMMAND_ERROR_IS_FATAL ANY)

# CPack's own scan would include librccl.so.1, and make every user install HIP. The tool wants its two folders.
file(WRITE ${CPACK_TOPLEVEL_DIRECTORY}/debian/control "")
file(MAKE_DIRECTORY ${root}/DEBIAN)
file(GLOB binaries ${root}${prefix}/bin/* ${root}${prefix}/lib/libtutti.so.* ${root}${prefix}/lib/tutti/libtutti_*)
list(FILTER binaries EXCLUDE REGEX rccl)
execute_process(COMMAND dpkg-shlibdeps -O ${binaries} WORKING_DIRECTORY ${CPACK_TOPLEVEL_DIRECTORY}
  OUTPUT_VARIABLE depends OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE ${root}/DEBIAN)
string(REPLACE shlibs:Depends= "" CPACK_DEBIAN_PACKAGE_DEPENDS "${depends}")
