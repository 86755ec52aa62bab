tutti_layer(net SOURCES contact.cpp dial.cpp door.cpp frames.cpp handshake.cpp line.cpp link_timeout.cpp reactor.cpp
  secret.cpp socket.cpp switchboard.cpp USES base)
target_link_libraries(tutti_net PRIVATE ${SODIUM_ARCHIVE})
