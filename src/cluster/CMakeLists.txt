tutti_layer(cluster
  SOURCES engine.cpp executor.cpp one_sided.cpp operation.cpp rma_receiver.cpp
  USES link transport)
