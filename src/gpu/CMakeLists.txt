tutti_layer(gpu SOURCES executor.cpp USES link)
add_library(tutti_driver OBJECT no_driver.cpp)
target_link_libraries(tutti_driver PRIVATE tutti_gpu)
