// The ranks that one thread drives: their devices, and their communicators and buffers in each library.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "perf/communicator.h"
#include "perf/device.h"
#include "perf/library.h"
#include "perf/options.h"
#include "perf/team.h"

namespace tutti::cli::perf {

// A buffer's registration with a communicator. Inside a group, it takes effect when the group ends.
class RegisteredBuffer {
 public:
  RegisteredBuffer(const Library& library, ncclComm_t comm, Registration kind, void* buffer, std::size_t bytes)
      : library_(library), comm_(comm) {
    if (kind == Registration::Window) {
      library.windowRegister(comm, buffer, bytes, &window_, NCCL_WIN_COLL_SYMMETRIC);
    } else {
      library.commRegister(comm, buffer, bytes, &handle_);
    }
  }
  RegisteredBuffer(const RegisteredBuffer&) = delete;
  ~RegisteredBuffer() {
    releaseOrWarn([this] {
      if (window_ != nullptr) library_.windowDeregister(comm_, window_);
      if (handle_ != nullptr) library_.commDeregister(comm_, handle_);
    });
  }

 private:
  const Library& library_;
  ncclComm_t comm_;
  ncclWindow_t window_ = nullptr;
  void* handle_ = nullptr;
};

// What one rank has in one library.
struct Side {
  Buffer send;
  Buffer receive;
  std::unique_ptr<Communicator> communicator;
  std::vector<std::unique_ptr<RegisteredBuffer>> registrations;
};

struct Rank {
  int number = 0;
  std::unique_ptr<Device> device;
  std::vector<Side> sides;
};

// All members of the team create and destroy theirs together.
class ThreadRanks {
 public:
  // `processRanks` has an empty entry for each rank of this process, and is shared by its threads.
  ThreadRanks(const Options& options, std::span<const Library* const> libraries, Member& member,
              std::span<Rank> processRanks)
      : options_(options),
        member_(member),
        ranks_(processRanks.subspan(member.firstRank() % processRanks.size(), member.shape().ranksPerThread)) {
    int number = member.firstRank();
    for (Rank& rank : ranks_) {
      rank.number = number++;
      rank.device = openDevice(options.memory, rank.number, options.nullStream);
      rank.sides.resize(libraries.size());
    }
    const std::span<Rank> initialisedHere =
        options.parallelInit ? ranks_ : processRanks.first(member.leadsProcess() ? processRanks.size() : 0);
    for (std::size_t side = 0; side < libraries.size(); ++side) {
      connect(*libraries[side], side, initialisedHere);
      allocate(*libraries[side], side);
      member.barrier();
      if (options.registration != Registration::None) registerBuffers(*libraries[side], side);
    }
    member.barrier();
  }
  ThreadRanks(const ThreadRanks&) = delete;

  // Freeing GPU memory waits for the whole device, so each stage ends everywhere before the next begins.
  ~ThreadRanks() {
    releaseTogether([](Side& side) { side.registrations.clear(); });
    releaseTogether([](Side& side) { side.communicator.reset(); });
    releaseTogether([](Side& side) { side = Side(); });
    for (Rank& rank : ranks_) rank.device.reset();
  }

  std::span<Rank> ranks() const { return ranks_; }

 private:
  std::size_t bufferBytes() const {
    const std::size_t bytes = options_.maxBytes + options_.misalignment * sizeof(std::uint64_t);
    return (bytes + NCCL_WIN_REQUIRED_ALIGNMENT - 1) / NCCL_WIN_REQUIRED_ALIGNMENT * NCCL_WIN_REQUIRED_ALIGNMENT;
  }

  void connect(const Library& library, std::size_t side, std::span<Rank> ranks) {
    const ncclUniqueId id = member_.fromLeader([&] { return library.newId(); });
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.CTAPolicy = options_.ctaPolicy;
    library.groupIf(ranks.size() > 1, [&] {
      for (Rank& rank : ranks) {
        rank.sides[side].communicator =
            std::make_unique<Communicator>(library, *rank.device, id, rank.number, member_.shape().ranks(), config);
      }
    });
    member_.barrier();
  }

  // The libraries share ordinary buffers, so that neither gets luckier pages.
  void allocate(const Library& library, std::size_t side) {
    for (Rank& rank : ranks_) {
      for (Buffer Side::*buffer : {&Side::send, &Side::receive}) {
        if (options_.registration != Registration::None) {
          rank.device->makeCurrent();
          void* memory = nullptr;
          library.memAlloc(&memory, bufferBytes());
          rank.sides[side].*buffer = Buffer(static_cast<std::byte*>(memory), [&library](std::byte* allocated) {
            releaseOrWarn([&] { library.memFree(allocated); });
          });
        } else {
          rank.sides[side].*buffer = side == 0 ? rank.device->allocate(bufferBytes()) : rank.sides[0].*buffer;
        }
      }
    }
  }

  void registerBuffers(const Library& library, std::size_t side) {
    library.group([&] {
      for (Rank& rank : ranks_) {
        Side& mine = rank.sides[side];
        rank.device->makeCurrent();
        for (std::byte* buffer : {mine.send.get(), mine.receive.get()}) {
          mine.registrations.push_back(std::make_unique<RegisteredBuffer>(
              library, mine.communicator->handle(), options_.registration, buffer, bufferBytes()));
        }
      }
    });
  }

  void releaseTogether(void (*release)(Side&)) {
    for (std::size_t side = 0; side < ranks_.front().sides.size(); ++side) {
      member_.barrier();
      for (Rank& rank : ranks_) release(rank.sides[side]);
    }
  }

  const Options& options_;
  Member& member_;
  std::span<Rank> ranks_;
};

}  // namespace tutti::cli::perf
