tutti_layer(plan SOURCES algorithms.cpp call.cpp cost.cpp host_tree.cpp layout.cpp tree_plan.cpp USES base numeric)
