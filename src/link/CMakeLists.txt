tutti_layer(link SOURCES agenda.cpp dependencies.cpp links.cpp USES plan)
