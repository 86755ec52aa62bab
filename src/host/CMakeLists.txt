tutti_layer(host SOURCES executor.cpp USES link simd)
