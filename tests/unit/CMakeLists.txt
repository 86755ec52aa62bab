add_executable(unit_tests
  budget_test.cpp cpu_limits_test.cpp fd_server_test.cpp frames_fuzzer.cpp frames_test.cpp call_plan_test.cpp pass_plan_test.cpp link_test.cpp
  bootstrap_test.cpp link_timeout_test.cpp gossip_test.cpp plan_test.cpp quorum_test.cpp non_temporal_tuner_test.cpp symbolic.cpp tls_test.cpp waiting_test.cpp
  rail_test.cpp gpu_direct_test.cpp ucx_settings_test.cpp dependency_batches_test.cpp)
target_include_directories(unit_tests PRIVATE $<TARGET_PROPERTY:tutti_api,INCLUDE_DIRECTORIES>)
target_link_libraries(unit_tests PRIVATE tutti_api tutti_driver GTest::gtest_main)
gtest_discover_tests(unit_tests TEST_PREFIX unit. DISCOVERY_MODE PRE_TEST PROPERTIES LABELS host TIMEOUT 300)
