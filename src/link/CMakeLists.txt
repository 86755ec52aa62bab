tutti_layer(link SOURCES agenda.cpp links.cpp USES plan)
