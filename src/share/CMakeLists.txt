tutti_layer(share SOURCES heap.cpp lending.cpp reach.cpp USES base)
