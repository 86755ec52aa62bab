// Messages and descriptors between the processes of one user on one host. The sockets have abstract names, so they
// leave no file behind.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/os/shared_memory.h"
#include "base/os/system.h"
#include "base/waiting.h"

namespace tutti {

class LocalSocket {
 public:
  LocalSocket() = default;

  // Empty if the name is taken.
  static LocalSocket listen(std::uint64_t name);
  // Empty if nobody listens there just now.
  static LocalSocket connect(std::uint64_t name);
  // Empty if nobody is waiting, or if it was another user.
  LocalSocket accept() const;

  explicit operator bool() const { return static_cast<bool>(socket_); }
  int descriptor() const { return socket_.get(); }

  // Whether a message has come or the other end has closed.
  bool readableWithin(Duration timeout) const;

  // Checks the process itself. Its socket need not close when it dies, since a forked child may hold a copy.
  bool otherEndHasDied() const;

  // None of these blocks. They give false or nothing if the other end has closed or sent something else.
  template <class Message>
  bool send(const Message& message) const {
    static_assert(std::is_trivially_copyable_v<Message>);
    return sendBytes(&message, sizeof message);
  }
  template <class Message>
  bool receive(Message& message) const {
    static_assert(std::is_trivially_copyable_v<Message>);
    return receiveBytes(&message, sizeof message);
  }
  // At most SharedMemory::kMostFiles.
  bool sendFiles(std::span<const FileDescriptor> files) const;
  std::vector<FileDescriptor> receiveFiles() const;

 private:
  explicit LocalSocket(FileDescriptor socket) : socket_(std::move(socket)) {}

  bool isOwnUser() const;
  bool sendBytes(const void* bytes, std::size_t size) const;
  bool receiveBytes(void* bytes, std::size_t size) const;

  FileDescriptor socket_;
};

}  // namespace tutti
