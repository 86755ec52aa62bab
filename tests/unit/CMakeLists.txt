add_executable(unit_tests
  budget_test.cpp cpu_limits_test.cpp frames_fuzzer.cpp frames_test.cpp itinerary_test.cpp link_test.cpp
  meeting_test.cpp link_timeout_test.cpp news_test.cpp plan_test.cpp quorum_test.cpp store_choice_test.cpp symbolic.cpp waiting_test.cpp)
target_link_libraries(unit_tests PRIVATE tutti_control tutti_host GTest::gtest_main)
gtest_discover_tests(unit_tests TEST_PREFIX unit. DISCOVERY_MODE PRE_TEST PROPERTIES LABELS host TIMEOUT 300)
