if(NOT TARGET tutti::kokkos)
  add_test(NAME kokkos.missing COMMAND sh -c "echo 'skipped: Kokkos was not found'; exit 77")
  set_tests_properties(kokkos.missing PROPERTIES LABELS kokkos SKIP_RETURN_CODE 77)
  return()
endif()

add_executable(kokkos_suite suite.cpp)
target_compile_options(kokkos_suite PRIVATE -O0)
target_link_libraries(kokkos_suite PRIVATE tutti::kokkos)
add_subdirectory(${PROJECT_SOURCE_DIR}/examples/kokkos_heat heat)
target_compile_options(kokkos_heat PRIVATE -O0)

set(where host)
if(Kokkos_ENABLE_CUDA)
  set(where gpu)
endif()
# Open MPI's leave to run as root and on few cores, and its shared-memory transport without a search for others.
set(open_mpi OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1
  OMPI_MCA_btl=self,vader)

function(kokkos_test name)
  add_test(NAME kokkos.${name} COMMAND ${ARGN})
  set_tests_properties(kokkos.${name} PROPERTIES LABELS "kokkos;${where}" TIMEOUT 300 ENVIRONMENT "${open_mpi}")
endfunction()

foreach(space IN LISTS tutti_kokkos_SPACES)
  foreach(ranks 1 2 3 4 8)
    set(launcher ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks})
    if(space STREQUAL tutti)
      set(launcher $<TARGET_FILE:tutti_cli> run -n ${ranks} --)
    endif()
    if(ranks LESS_EQUAL 3)
      kokkos_test(suite.${space}.${ranks} ${launcher} $<TARGET_FILE:kokkos_suite> ${space})
    endif()
    if(NOT ranks EQUAL 3)
      kokkos_test(heat.${space}.${ranks} ${launcher} $<TARGET_FILE:kokkos_heat> ${space} 13 20)
    endif()
  endforeach()
endforeach()

if("mpi" IN_LIST tutti_kokkos_SPACES)
  # Without single-copy transfers a long receive stays under way for as long as its sender is elsewhere.
  kokkos_test(suite.mpi.copying ${CMAKE_COMMAND} -E env OMPI_MCA_btl_vader_single_copy_mechanism=none
    ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:kokkos_suite> mpi)
endif()

if("tutti" IN_LIST tutti_kokkos_SPACES)
  # Two pretend hosts, of two ranks and of one.
  kokkos_test(suite.tutti.hosts $<TARGET_FILE:tutti_cli> run -n 3 --
    sh -c "TUTTI_SECRET=only-for-this-test NCCL_SOCKET_IFNAME=lo NCCL_HOSTID=$((RANK / 2)) exec \"$0\" tutti"
    $<TARGET_FILE:kokkos_suite>)
  kokkos_test(package ${CMAKE_CURRENT_SOURCE_DIR}/package_test.sh ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}
    ${CMAKE_COMMAND} -G ${CMAKE_GENERATOR} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DKokkos_DIR=${Kokkos_DIR})
endif()
