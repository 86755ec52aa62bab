tutti_layer(plan SOURCES algorithms.cpp call.cpp cost.cpp layout.cpp USES base numeric)
