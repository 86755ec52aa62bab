# Faults among real processes: tests of one scenario each, and a soak of random ones.
add_library(fault_harness OBJECT harness/job.cpp harness/rank.cpp)
target_include_directories(fault_harness PUBLIC ../conformance/harness)
target_link_libraries(fault_harness PUBLIC tutti_headers Threads::Threads)
target_compile_definitions(fault_harness PUBLIC TUTTI_NO_CUDA_HEADERS)

add_library(faults_objects OBJECT harness/hosts.cpp harness/main.cpp harness/wire.cpp encryption_test.cpp
  calls_test.cpp death_test.cpp init_test.cpp lateness_test.cpp
  identity_test.cpp interruption_test.cpp last_calls_test.cpp partition_test.cpp
  poison_test.cpp recovery_test.cpp shortage_test.cpp many_hosts_test.cpp network_test.cpp strangers_test.cpp
  outage_test.cpp process_state_test.cpp requests_test.cpp transport_test.cpp plugin_test.cpp rails_test.cpp
  windows_test.cpp writer_thread_test.cpp)
target_compile_definitions(faults_objects PRIVATE PLUGIN_FOLDER="${plugin_folder}")
add_dependencies(faults_objects strict_plugins)
target_link_libraries(faults_objects PUBLIC fault_harness GTest::gtest)
add_library(soak_objects OBJECT soak.cpp)
target_link_libraries(soak_objects PUBLIC fault_harness)
# Only the harness has loops worth the optimiser's time.
target_compile_options(faults_objects PRIVATE -O0)
target_compile_options(soak_objects PRIVATE -O0)
target_compile_options(fault_harness PRIVATE -O1)

# The back ends are the conformance programs' own objects.
set(host_backend $<TARGET_OBJECTS:host_backend>)
foreach(program faults soak)
  add_executable(${program} ${host_backend} $<TARGET_OBJECTS:conformance>)
  target_link_libraries(${program} PRIVATE ${program}_objects fault_harness tutti)
  if(TUTTI_HAVE_CUDA)
    target_link_libraries(${program} PRIVATE CUDA::cudart_static)
  endif()
  add_executable(${program}_sim ${host_backend} $<TARGET_OBJECTS:conformance_sim>)
  target_link_libraries(${program}_sim PRIVATE ${program}_objects fault_harness tutti_api tutti_kernel_engine)
endforeach()

# fault_test(NAME LABEL COMMAND word... [ENVIRONMENT variable=value...])
function(fault_test name label)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "COMMAND;ENVIRONMENT")
  add_test(NAME faults.${name} COMMAND ${arg_COMMAND})
  set_tests_properties(faults.${name} PROPERTIES
    LABELS ${label} TIMEOUT 300 SKIP_RETURN_CODE 77 ENVIRONMENT "${arg_ENVIRONMENT}")
  # A simulated kernel takes a core for each block, and would miss the library's deadlines beside other tests.
  if(label STREQUAL "sim")
    set_tests_properties(faults.${name} PROPERTIES RUN_SERIAL ON)
  endif()
  if(label STREQUAL "gpu")
    set_tests_properties(faults.${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
endfunction()

# Where the path between GPUs matters.
set(path_tests "--gtest_filter=Disagreement.*:Poison.*:*OneSided*:*AddUp*:Death.InALarge*:Abort.*:Recovery.*:Writer*")
set(gpu_direct_faults --per-host=1 --gtest_filter=Poison.Covers*)
if(TUTTI_SANITIZE)
  set(soak_faults 20)
  set(many_hosts_tests *ManyHosts*Dies*:*ManyHosts*Abort*)
  set(sim_tests ${path_tests})
  set(hosts_tests ${path_tests})
else()
  set(soak_faults 60)
  set(many_hosts_tests *ManyHosts*)
  set(sim_tests --gtest_filter=-Network.*:Rails.*:Strangers.*)
  set(hosts_tests ${sim_tests})
  fault_test(hosts.encrypted host COMMAND faults --per-host=1 ${path_tests} ENVIRONMENT TUTTI_ENCRYPT=1)
  fault_test(hosts.ucx host COMMAND faults --per-host=1 ${path_tests} ENVIRONMENT ${ucx_over_tcp})
  fault_test(hosts.ucx.descriptors host
    COMMAND faults --per-host=1 --gtest_filter=StandardDescriptors.* ENVIRONMENT ${ucx_over_tcp})
  fault_test(sim.plugin.gpu_direct sim
    COMMAND faults_sim --memory=sim ${gpu_direct_faults} ENVIRONMENT ${over_plugin} TUTTI_GPU_DIRECT=1)
  fault_test(sim.plugin sim COMMAND faults_sim --memory=sim --per-host=1 --gtest_filter=Poison.*:Abort.*
    ENVIRONMENT ${over_plugin})
  fault_test(rails host COMMAND faults --gtest_filter=Rails.*)
  fault_test(sim.rails sim COMMAND faults_sim --memory=sim --gtest_filter=Rails.OfGpu* ENVIRONMENT SIMULATE_GPUS=8)
  fault_test(sim.hosts sim COMMAND faults_sim --memory=sim --per-host=2 ${path_tests})
  fault_test(sim.hosts.peer sim COMMAND faults_sim --memory=sim --per-host=2 ${path_tests} ENVIRONMENT TUTTI_GPU_PATH=peer)
  fault_test(sim.gpu_direct sim COMMAND faults_sim --memory=sim ${gpu_direct_faults} ENVIRONMENT ${gpu_direct})
  fault_test(sim.peer sim COMMAND faults_sim --memory=sim ${path_tests} ENVIRONMENT TUTTI_GPU_PATH=peer)
  fault_test(sim.paced sim COMMAND faults_sim --memory=sim ${path_tests} ENVIRONMENT TUTTI_GPU_PATH=paced)
  fault_test(sim.one_queue sim COMMAND faults_sim --memory=sim --gtest_filter=Poison.*:Abort.*
    ENVIRONMENT CUDA_DEVICE_MAX_CONNECTIONS=1)
  # These ranks poison from their own streams, as those with a GPU each do.
  fault_test(sim.hosts.one_queue sim COMMAND faults_sim --memory=sim --per-host=1 --gtest_filter=Poison.Co*
    ENVIRONMENT CUDA_DEVICE_MAX_CONNECTIONS=1)
endif()
fault_test(host host COMMAND faults --memory=host --gtest_filter=-Network.*:Rails.*:Strangers.*)
fault_test(network host COMMAND faults --gtest_filter=Network.*-*64Ranks*:*ManyHosts*)
fault_test(network.many_hosts host COMMAND faults --gtest_filter=${many_hosts_tests})
fault_test(network.64_ranks host COMMAND faults --gtest_filter=Network.*64Ranks*)
set_tests_properties(faults.network.64_ranks PROPERTIES RUN_SERIAL ON)
fault_test(strangers host COMMAND faults --gtest_filter=Strangers.*)
fault_test(hosts host COMMAND faults --per-host=2 ${hosts_tests})
fault_test(hosts.plugin host COMMAND faults --per-host=1 ${path_tests} ENVIRONMENT ${over_plugin})
fault_test(hosts.soak host COMMAND soak --per-host 2 --faults 20)
fault_test(host.zero_copy host COMMAND faults --memory=host ${path_tests} ENVIRONMENT ALL_SHAREABLE=1)
fault_test(host.soak host COMMAND soak --faults ${soak_faults})
fault_test(sim sim COMMAND faults_sim --memory=sim ${sim_tests})
fault_test(sim.soak sim COMMAND soak_sim --memory sim --faults 15 --ranks 3)

fault_test(cuda gpu COMMAND faults --memory=cuda --gtest_filter=-Network.*:Rails.*:Strangers.*)
fault_test(cuda.hosts gpu COMMAND faults --memory=cuda --per-host=2 ${path_tests})
fault_test(cuda.gpu_direct gpu
  COMMAND ${with_cuda_in_ucx} $<TARGET_FILE:faults> --memory=cuda ${gpu_direct_faults} ENVIRONMENT ${gpu_direct})
fault_test(cuda.staged gpu COMMAND faults --memory=cuda ${path_tests} ENVIRONMENT TUTTI_GPU_PATH=staged)
fault_test(cuda.peer gpu COMMAND faults --memory=cuda ${path_tests} ENVIRONMENT TUTTI_GPU_PATH=peer)
fault_test(cuda.paced gpu COMMAND faults --memory=cuda ${path_tests} ENVIRONMENT TUTTI_GPU_PATH=paced)
fault_test(cuda.one_queue gpu COMMAND faults --memory=cuda ${path_tests} ENVIRONMENT CUDA_DEVICE_MAX_CONNECTIONS=1)
fault_test(cuda.soak gpu COMMAND soak --memory cuda --faults 100)
