tutti_layer(cpu
  SOURCES eager_calls.cpp executor.cpp zero_copy_collectives.cpp zero_copy_transfers.cpp
  USES link share simd)
