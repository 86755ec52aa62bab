# The conformance suite on a simulated GPU, so that every GPU path and kernel runs where there is no card.
add_executable(conformance_sim backend.cpp counters.cpp device.cpp driver.cpp kernels.cpp memory.cpp streams.cpp)
# Apart, because the fault suite takes the program's own objects.
add_library(simulator_tests OBJECT freeing_test.cpp fusion_test.cpp lacks_test.cpp late_thread_test.cpp
  races_test.cpp several_gpus_test.cpp several_hosts_test.cpp staging_test.cpp)
target_compile_definitions(simulator_tests PRIVATE TUTTI_NO_CUDA_HEADERS)
target_compile_options(simulator_tests PRIVATE -O0)
target_link_libraries(simulator_tests PRIVATE conformance_suite tutti_gpu)
target_compile_definitions(conformance_sim PRIVATE TUTTI_NO_CUDA_HEADERS)
target_link_libraries(conformance_sim PRIVATE conformance_suite simulator_tests tutti_api tutti_kernel_engine)
# GCC warns that ThreadSanitizer ignores fences. The kernels' data is ordered by acquires and releases as well.
if(TUTTI_SANITIZE STREQUAL "thread" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(conformance_sim PRIVATE -Wno-tsan)
endif()

set(sim PROGRAM conformance_sim MEMORY sim LABEL sim ARGUMENTS --quick)
foreach(layout threads processes grouped mixed)
  conformance_tests(sim.${layout} ${sim} LAYOUT ${layout})
endforeach()
conformance_tests(sim.hosts ${sim} --hosts=0011 LAYOUT processes ENVIRONMENT SIMULATE_CHECK_MOVES=1)
add_test(NAME conformance.sim.cpu_and_gpu_ranks COMMAND conformance_sim --memory=sim --layout=processes --quick
  --hosts=001 --odd-on-cpu --gtest_filter=Collectives.*:Groups.*:Messages.*:Programs.*:OneSided.Pass*:OneSided.Wait*)
set_tests_properties(conformance.sim.cpu_and_gpu_ranks PROPERTIES LABELS sim TIMEOUT 600 ENVIRONMENT SIMULATE_CHECK_MOVES=1)
if(NOT TUTTI_SANITIZE)
  add_test(NAME conformance.sim.gpu_direct
    COMMAND conformance_sim --memory=sim --layout=processes --hosts=011 --quick --gtest_filter=${gpu_direct_cases})
  set_tests_properties(conformance.sim.gpu_direct PROPERTIES LABELS sim TIMEOUT 600 ENVIRONMENT "${gpu_direct}")
  add_test(NAME conformance.sim.plugin.gpu_direct
    COMMAND conformance_sim --memory=sim --layout=processes --hosts=011 --quick --gtest_filter=${gpu_direct_cases})
  set_tests_properties(conformance.sim.plugin.gpu_direct PROPERTIES
    LABELS sim TIMEOUT 600 ENVIRONMENT "${over_plugin};TUTTI_GPU_DIRECT=1")
  add_test(NAME conformance.sim.large_copies COMMAND conformance_sim --memory=sim --gtest_filter=Scale.LargeCopies*)
  set_tests_properties(conformance.sim.large_copies PROPERTIES LABELS sim TIMEOUT 600)
endif()
add_test(NAME conformance.sim.checked_streams COMMAND conformance_sim --memory=sim --layout=processes --quick
  --gtest_filter=Groups.Pass*:Groups.Keep*:Groups.Scale*:Programs.*)
set_tests_properties(conformance.sim.checked_streams PROPERTIES LABELS sim TIMEOUT 600 ENVIRONMENT TUTTI_CHECK_STREAMS=0)
conformance_tests(sim.threads.one_queue ${sim} LAYOUT threads ENVIRONMENT CUDA_DEVICE_MAX_CONNECTIONS=1)
conformance_tests(sim.processes.one_queue ${sim} LAYOUT processes ENVIRONMENT CUDA_DEVICE_MAX_CONNECTIONS=1)
conformance_tests(sim.threads.peer ${sim} LAYOUT threads ENVIRONMENT TUTTI_GPU_PATH=peer)
conformance_tests(sim.processes.no_peer_access ${sim} LAYOUT processes
  ENVIRONMENT TUTTI_GPU_PATH=peer SIMULATE_NO_PEER_ACCESS=1)
conformance_tests(sim.threads.paced ${sim} LAYOUT threads ENVIRONMENT TUTTI_GPU_PATH=paced)
conformance_tests(sim.processes.paced ${sim} LAYOUT processes ENVIRONMENT TUTTI_GPU_PATH=paced)

# With no path forced: eight GPUs give each rank its own, and more than two ranks share two.
function(several_gpus_test name layout gpus)
  string(JOIN : slice SeveralGpus.* Lacks.* Init.Gives* OneThread.* Split.* Groups.Hold* Groups.MayBeCut* Messages.BetweenAll* Streams.*
    Graphs.ReplayBack* Memory.Kinds* *Windows.* OneSided.* Cost.Stays* Programs.*)
  add_test(NAME conformance.sim.gpus.${name}
    COMMAND conformance_sim --memory=sim --layout=${layout} --quick --gtest_filter=${slice})
  set_tests_properties(conformance.sim.gpus.${name} PROPERTIES
    LABELS sim TIMEOUT 600 ENVIRONMENT "SIMULATE_GPUS=${gpus};${ARGN}")
endfunction()

several_gpus_test(processes.peer processes 8)
several_gpus_test(mixed.peer mixed 8)
several_gpus_test(grouped.peer grouped 8)
several_gpus_test(grouped.no_peer_access grouped 8 SIMULATE_NO_PEER_ACCESS=1)
several_gpus_test(threads.no_host_register threads 8 SIMULATE_NO_HOST_REGISTER=1)
several_gpus_test(threads.paced threads 2)
several_gpus_test(mixed.paced mixed 2)
add_test(NAME conformance.sim.gpus.hosts.no_peer_access COMMAND conformance_sim --memory=sim --layout=processes --quick
  --hosts=0011 --gtest_filter=NullWindows.*)
set_tests_properties(conformance.sim.gpus.hosts.no_peer_access PROPERTIES
  LABELS sim TIMEOUT 600 ENVIRONMENT "SIMULATE_GPUS=8;SIMULATE_NO_PEER_ACCESS=1")

# Several hosts with a GPU for each rank.
function(several_hosts_test name layout hosts filter)
  add_test(NAME conformance.sim.gpus.hosts.${name}
    COMMAND conformance_sim --memory=sim --layout=${layout} --quick --hosts=${hosts} --gtest_filter=${filter})
  set_tests_properties(conformance.sim.gpus.hosts.${name} PROPERTIES
    LABELS sim TIMEOUT 600 ENVIRONMENT "SIMULATE_GPUS=16;${ARGN}")
endfunction()

set(across_hosts Collectives.*:Numbers.*:Groups.Hold*:Messages.BetweenAll*:Graphs.Replay*:Programs.*)
several_hosts_test(uneven processes 00101 ${across_hosts}:Split.*:SeveralHosts.*)
several_hosts_test(threads mixed 01 Programs.*:Graphs.Replay*:SeveralHosts.Allocate* CUDA_DEVICE_MAX_CONNECTIONS=1)
several_hosts_test(through_host processes 0011 Programs.* SIMULATE_NO_PEER_ACCESS=1)
if(NOT TUTTI_SANITIZE)
  several_hosts_test(counts processes 0000000011111111 SeveralHosts.Move*)
  several_hosts_test(gpu_direct_counts processes 0000000011111111 SeveralHosts.Move* ${over_plugin})
  several_hosts_test(gpu_direct_threads mixed 01 Programs.*:Graphs.Replay*:SeveralHosts.Allocate* ${over_plugin})
  several_hosts_test(gpu_direct_uneven processes 00101 ${across_hosts}:SeveralHosts.* ${over_plugin})
endif()
