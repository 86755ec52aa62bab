tutti_layer(link SOURCES dependencies.cpp links.cpp work_queue.cpp USES executor)
