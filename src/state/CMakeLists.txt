tutti_layer(state SOURCES rank_control.cpp rank_locations.cpp USES net plan)
