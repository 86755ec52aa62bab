tutti_layer(net
  SOURCES address_list.cpp connection_manager.cpp connector.cpp encryption.cpp frame_socket.cpp frames.cpp
          link_timeout.cpp listener.cpp openssl.cpp reactor.cpp secret.cpp socket.cpp striped_stream.cpp tls.cpp
          writer_thread.cpp
  USES base)
target_include_directories(tutti_net SYSTEM PRIVATE ${OPENSSL_HEADERS})
target_link_libraries(tutti_net PRIVATE ${SSL_ARCHIVE} ${CRYPTO_ARCHIVE} ${CMAKE_DL_LIBS} Threads::Threads)
# A program may have an OpenSSL of its own, and neither must call the other.
target_link_options(tutti_net INTERFACE LINKER:--exclude-libs=libssl.a:libcrypto.a)

# Some distributions build OpenSSL with compression, and its archive then needs those libraries.
find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(TUTTI_CRYPTO QUIET libcrypto)
  list(REMOVE_ITEM TUTTI_CRYPTO_STATIC_LIBRARIES crypto)
  target_link_libraries(tutti_net PRIVATE ${TUTTI_CRYPTO_STATIC_LIBRARIES})
endif()
