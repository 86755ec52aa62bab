tutti_layer(net
  SOURCES address_list.cpp connection_manager.cpp connector.cpp frame_socket.cpp frames.cpp handshake.cpp
          link_timeout.cpp listener.cpp reactor.cpp secret.cpp socket.cpp
  USES base)
target_link_libraries(tutti_net PRIVATE ${SODIUM_ARCHIVE})
