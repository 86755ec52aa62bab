#include "share/fd_server.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/os/shared_memory.h"
#include "base/scope_exit.h"

namespace tutti::share {
namespace {

std::function<void()> failAfterAWhile() {
  return [deadline = Clock::now() + std::chrono::seconds(20)] {
    if (Clock::now() > deadline) throw std::logic_error("the server never answered");
  };
}

TEST(FdServer, RefusesAnOfferThatHasEnded) {
  const auto server = FdServer::get();
  const FileDescriptor file = SharedMemory::createFile("test", kPageBytes);
  const FdHandle handle = server->handleOf(FdOffer({&file, 1}));
  EXPECT_THROW(fetchFiles(handle, 0, failAfterAWhile()), Error);
}

TEST(FdServer, ServesThoughItsProcessHasNoDescriptorLeft) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const FileDescriptor reading(ends[0]);
  const FileDescriptor writing(ends[1]);
  const pid_t owner = fork();
  if (owner == 0) {
    const auto server = FdServer::get();
    const FileDescriptor file = SharedMemory::createFile("test", kPageBytes);
    const FdOffer offer({&file, 1});
    const FdHandle handle = server->handleOf(offer);
    // Until the server has had a client, it may be between closing one socket and accepting the next.
    const std::vector<FileDescriptor> first = fetchFiles(handle, 0, failAfterAWhile());
    const rlimit limit{64, 64};
    setrlimit(RLIMIT_NOFILE, &limit);
    while (dup(file.get()) >= 0) {
    }
    if (write(writing.get(), &handle, sizeof handle) > 0) pause();
    _exit(1);
  }
  const ScopeExit endOwner([&] {
    kill(owner, SIGKILL);
    waitpid(owner, nullptr, 0);
  });
  FdHandle handle{};
  ASSERT_EQ(read(reading.get(), &handle, sizeof handle), static_cast<ssize_t>(sizeof handle));
  for (int fetch = 0; fetch < 3; ++fetch) EXPECT_EQ(fetchFiles(handle, 0, failAfterAWhile()).size(), 1U);
}

}  // namespace
}  // namespace tutti::share
