// Makes and takes a rank's connections as they are needed. One thread drives it; others ask for calls and pick them up.
#pragma once

#include <list>
#include <map>
#include <mutex>

#include "net/connector.h"
#include "net/listener.h"

namespace tutti::net {

struct ConnectHandle {
  AddressList addressList;
  bool offersRdma;
  bool rdmaKnowsGpus;
  std::uint64_t service;
};

enum class Use : std::uint8_t { Control, Collectives, Transfers, Puts };

struct Connected {
  int peer;
  Use use;
  bool isOutgoing;
  Socket socket{};
  std::string workerAddress{};  // The peer's.
  std::optional<Connector::Failure> failure{};
  std::string details{};
};

class ConnectionManager {
 public:
  // It lists this rank in the directory. `bell` rings whenever there is something to pick up. `hostOf` names a rank's
  // host for messages.
  ConnectionManager(const Settings& settings, const Secret& secret, int rank, std::span<ConnectHandle> directory,
                    Doorbell& bell, std::function<std::string(int)> hostOf);

  LinkTimeout timeout() const { return timeout_; }
  const Service& service() const { return service_; }
  const ConnectHandle& connectHandleOf(int rank) const { return directory_[rank]; }
  // Every peer gets the greeting on connecting. Call it before the listing is given out.
  void offerRdma(std::string workerAddress, bool knowsGpus);

  void connect(int peer, Use use);
  // Fails if this rank can take no calls.
  std::optional<Connected> takeConnection(int peer, Use use, bool isOutgoing);
  void checkAccepts();
  // Gives `take` the calls for puts that peers make, on a thread that it must not block. An empty one ends that.
  void forwardPuts(std::function<void(Connected)> take);
  // Rings the bell once. A sleeping rank waits for its sockets this way.
  void notifyWhenReady(const Socket& socket, bool forReading, bool forWriting) const;

  // For the driving thread.
  void wake() const { eventFd_.signal(); }
  void watch(Poller& poller) const;
  bool isConnecting() const { return !outgoing_.empty(); }
  // Gives the new control connections, and the calls for them that failed.
  std::vector<Connected> advance(const Poller& poller);

 private:
  struct Outgoing {
    Connected result;
    Connector connector;
    FrameSocket line{};
  };

  void admit(FrameSocket line, Frame first);
  bool advance(Outgoing& call);
  void deliver(Connected connected);

  Secret secret_;
  int rank_;
  std::span<ConnectHandle> directory_;
  Doorbell& bell_;
  std::function<std::string(int)> hostOf_;
  LinkTimeout timeout_;
  EventFd eventFd_;
  FileDescriptor awaited_;
  std::list<Outgoing> outgoing_;

  std::mutex mutex_;
  std::string workerAddress_;
  std::list<Outgoing> requested_;
  std::map<std::tuple<int, Use, bool>, Connected> ready_;
  std::vector<Connected> control_;
  std::function<void(Connected)> takePuts_;
  std::optional<Error> fault_;
  Clock::time_point faultTime_;

  Service service_;
};

}  // namespace tutti::net
