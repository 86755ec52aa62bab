// Makes and accepts the TCP connections between the ranks of a communicator, on demand.
//
// In the bootstrap, every rank publishes a ConnectHandle in a table called the directory. Afterwards any thread can
// start a connection with connect(), and both ends collect their socket with takeConnection(). In between, one thread
// (the RAS agent's) drives the work: it reaches the peer's listener, runs the handshake, and exchanges one frame each
// way to say which rank is connecting and for what. A connection for data may then go on in the clear (see Encryption).
//
// Invariant: a connection is identified by its peer, use, direction and stripe, and each is made at most once. A socket
// is handed out only after the handshake, with nothing read beyond the opening frame.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "net/connector.h"
#include "net/listener.h"

namespace tutti::net {

// All that another rank needs in order to connect to this one.
struct ConnectHandle {
  bool sharesRdmaWith(const ConnectHandle& other) const { return offersRdma && rdmaName == other.rdmaName; }

  AddressList addressList;
  std::array<char, 32> rdmaName;  // "UCX", or a net plug-in's.
  std::uint8_t nic;
  bool offersRdma;
  bool rdmaIsGpuAware;
  Encryption encryption;
  std::uint32_t roundTripMicroseconds;  // From its host to the bootstrap root or relay that the host joined.
  std::uint64_t service;
  std::uint64_t network;  // Its networkToken().
};

enum class Use : std::uint8_t { Control, Collectives, Transfers, TaggedMessages, Puts };

// A finished attempt: a socket, or else a failure and its details.
struct Connected {
  int peer;
  Use use;
  bool isOutgoing;
  int stripe = 0;  // From 1 for the further connections of a StripedStream.
  bool isLoopback = false;
  Socket socket{};
  std::string workerAddress{};  // The peer's, for RDMA.
  std::optional<Connector::Failure> failure{};
  std::string details{};
};

class ConnectionManager {
 public:
  // Writes this rank's entry of the directory. `bell` is notified whenever takeConnection() has something new. `hostOf`
  // names a rank's host in messages.
  ConnectionManager(const Settings& settings, const Secret& secret, int rank, std::span<ConnectHandle> directory,
                    Doorbell& bell, std::function<std::string(int)> hostOf);

  LinkTimeout timeout() const { return timeout_; }
  const Service& service() const { return service_; }
  const ConnectHandle& connectHandleOf(int rank) const { return directory_[rank]; }
  // Peers get the worker address when they connect. Use it before the directory is exchanged.
  void offerRdma(std::string_view name, int nic, std::string workerAddress, bool isGpuAware);

  // Call it once the directory is complete. Fails, in the same words on every rank, if they disagree on encryption,
  // or if one requires it and any offers RDMA, which lacks it.
  void checkDirectory();
  // How much a rank must keep in flight to fill the longest link. It is the same on every rank, once they are checked.
  std::size_t bytesInFlight() const { return bytesInFlight_; }
  // Whether all ranks are in one network namespace, as pretend hosts are. It is known at the same time.
  bool isLoopback() const { return isLoopback_; }

  void connect(int peer, Use use, int stripe = 0);
  // Starts the further connections of a StripedStream, and gives their number. There are none if the rank has too many.
  int connectStripes(int peer, Use use);
  // How many of those have come in, from all peers.
  std::uint64_t stripesAccepted() const { return stripesAccepted_; }
  // Gives a connection once it is made or has failed. A wait for an incoming one fails as checkAccepts() does.
  std::optional<Connected> takeConnection(int peer, Use use, bool isOutgoing, int stripe = 0);
  // Fails while the listener cannot accept connections, as when the process is out of descriptors.
  void checkAccepts();
  // Passes incoming connections for puts to `take`, on the listener's thread, which it must not block. An empty
  // function ends that.
  void forwardPuts(std::function<void(Connected)> take);
  // Notifies the doorbell once, when the socket is ready. That is how a sleeping rank waits for sockets.
  void notifyWhenReady(const Socket& socket, bool forReading, bool forWriting) const;

  // For the driving thread.
  void wake() const { eventFd_.signal(); }
  void watch(Poller& poller) const;
  bool isConnecting() const { return !connecting_.empty(); }
  // Gives the control connections that have been made, or have failed, since the last time.
  std::vector<Connected> advance(const Poller& poller);

 private:
  struct PendingConnect {
    Connected result;
    Connector connector;
    FrameSocket frames{};
  };

  void accept(FrameSocket frames, Frame first);
  bool advance(PendingConnect& pending);
  void deliver(Connected connected);

  Credentials credentials_;
  Encryption encryption_;
  std::uint64_t network_ = networkToken();
  int stripes_;
  std::array<std::atomic<int>, 2> stripedPeers_{};  // Sends to many peers must not leave collectives with none.
  std::atomic<std::uint64_t> stripesAccepted_ = 0;
  std::atomic<std::size_t> bytesInFlight_ = 0;
  std::atomic<bool> isLoopback_ = false;
  int rank_;
  std::span<ConnectHandle> directory_;
  Doorbell& bell_;
  std::function<std::string(int)> hostOf_;
  LinkTimeout timeout_;
  EventFd eventFd_;
  FileDescriptor awaited_;
  std::list<PendingConnect> connecting_;

  std::mutex mutex_;
  std::string workerAddress_;
  std::list<PendingConnect> requested_;
  std::map<std::tuple<int, Use, bool, int>, Connected> ready_;
  std::vector<Connected> control_;
  std::function<void(Connected)> takePuts_;
  std::optional<Error> fault_;
  Clock::time_point faultTime_;

  Service service_;
};

}  // namespace tutti::net
