tutti_layer(share SOURCES fd_server.cpp heap.cpp ipc_cache.cpp USES base)
