#include "bootstrap/local_bootstrap.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/os/local_socket.h"
#include "base/shared_by_key.h"
#include "bootstrap/relays.h"
#include "bootstrap/root.h"
#include "monitor/status_snapshot.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPollInterval = 10ms;
// After a failure the host stays this long, to tell ranks that are still on their way.
constexpr Duration kFarewell = 1s;

struct Outcome {
  Outcome() = default;
  explicit Outcome(const Error& error) : status(error.status()) {
    std::string_view(error.what()).copy(message.data(), message.size() - 1);
  }
  bool failed() const { return status != Status::Success; }
  Error error() const { return {status, std::string(message.data(), strnlen(message.data(), message.size()))}; }

  Status status = Status::Success;
  std::array<char, 500> message{};
};

struct Hello {
  JobId id;
  std::array<JobId, kMostRelays> relays;
  std::size_t relayCount;
  bool madeTheId;
  int rank;
  int ranks;
  Place place;
  Outcome outcome;
  Outcome handicap;
};

struct Greeting {
  int hostRank;
};

// The descriptor of the shared memory follows a final one, unless it brings a failure.
struct Verdict {
  Outcome outcome;
  std::uint64_t memoryKey = 0;
  bool isFinal = true;  // Or else it only says that the host has made the stall report.
};

struct Acknowledgement {
  Outcome outcome;
};

void checkWorthWaiting(const Invitation& invitation) {
  invitation.occasion.checkNotCancelled();
  invitation.occasion.checkStillPossible();
}

Error earlyLeaveOf(int rank, const Invitation& invitation) {
  return {Status::RemoteError, text("rank {} left before all ranks had come", invitation.knownAs(rank))};
}

Commons takeSeat(std::shared_ptr<SharedMemory> memory, const Invitation& invitation) {
  memory->holdMark(invitation.rank);
  Commons commons(std::move(memory), invitation.rank, invitation.ranks);
  commons.own().thread = threadId();
  commons.own().presence = Presence::Present;
  return commons;
}

class Host {
 public:
  Host(const Invitation& invitation, std::uint64_t host, LocalSocket listener)
      : invitation_(invitation),
        host_(host),
        delegate_(host, invitation.rank, invitation.ranks),
        listener_(std::move(listener)),
        deadline_(invitation.deadlineFromNow()),
        stall_(invitation),
        places_(invitation.ranks),
        came_(invitation.ranks) {}

  Meeting run(const Hello& own, const SizeForExecutors& executorBytes) {
    try {
      admit(own);
      gather();
      if (failure_) throw Error(*failure_);
      Meeting meeting{seatEveryone(executorBytes)};
      if (!spansHosts_) delegate_.noteAllHere(makerIsHere_);
      if (spansHosts_) meeting.delegate = std::move(delegate_);
      return meeting;
    } catch (...) {
      listener_ = {};
      delegate_.noteFailure(currentError());
      const Verdict verdict{Outcome(currentError())};
      for (const Guest& guest : guests_) guest.socket.send(verdict);
      throw;
    }
  }

 private:
  struct Guest {
    LocalSocket socket;
    int rank = -1;  // Until it has said hello.
    bool knowsOfStallReport = false;
  };

  void noteFailure(const Error& error) {
    if (failure_) return;
    failure_ = error;
    delegate_.noteFailure(error);
    deadline_ = std::min(deadline_, Clock::now() + kFarewell);
  }

  void admit(const Hello& hello) {
    ++arrivals_;
    makerIsHere_ |= hello.madeTheId;
    if (hello.handicap.failed()) handicap_ = hello.handicap.error().what();
    std::vector<JobId> route(hello.relays.begin(), hello.relays.begin() + hello.relayCount);
    route.push_back(hello.id);
    delegate_.noteRoute(std::move(route), hello.rank);
    if (hello.outcome.failed()) {
      noteFailure({hello.outcome.status, text("rank {}: {}", hello.rank, hello.outcome.error().what())});
    } else if (hello.ranks != invitation_.ranks) {
      noteFailure({Status::InvalidUsage, text("rank {} counts {} ranks but rank {} counts {}", invitation_.rank,
                                              invitation_.ranks, hello.rank, hello.ranks)});
    } else if (came_.at(hello.rank)) {
      noteFailure({Status::InvalidUsage, text("two callers both claim to be rank {}", hello.rank)});
    } else {
      came_[hello.rank] = true;
      places_[hello.rank] = hello.place;
      delegate_.noteArrival({hello.rank, hello.place});
    }
    expected_ = std::max(expected_, hello.ranks);
  }

  // Returns false if the guest is gone, or is a stranger.
  bool hear(Guest& guest) {
    if (guest.rank >= 0) {
      noteFailure(earlyLeaveOf(guest.rank, invitation_));
      return false;
    }
    Hello hello{};
    if (!guest.socket.receive(hello) || !hello.id.isSameJob(invitation_.id)) return false;
    guest.rank = hello.rank;
    guest.socket.send(Greeting{invitation_.rank});
    admit(hello);
    return true;
  }

  void gather() {
    net::Poller poller;
    for (std::size_t polls = 0; arrivals_ < expected_ && !hearOtherHosts();) {
      checkWorthWaiting(invitation_);
      checkLateness();
      if (failure_ && Clock::now() > deadline_) return;
      for (const Guest& guest : guests_) poller.add(guest.socket.descriptor());
      poller.add(listener_.descriptor());
      delegate_.watch(poller);
      const bool quiet = !poller.wait(delegate_.longestWait());
      const std::size_t suspect = ++polls % (guests_.size() + 1);
      for (std::size_t index = guests_.size(); index-- > 0;) {
        const LocalSocket& socket = guests_[index].socket;
        const bool stirs =
            poller.mayBeReady(socket.descriptor()) || (quiet && index == suspect && socket.otherEndHasDied());
        if (stirs && !hear(guests_[index])) guests_.erase(guests_.begin() + index);
      }
      while (LocalSocket socket = listener_.accept()) guests_.push_back({std::move(socket)});
    }
  }

  // Returns true once all ranks have come.
  bool hearOtherHosts() {
    try {
      std::optional<std::vector<Place>> places = delegate_.advance();
      spansHosts_ = places.has_value();
      if (spansHosts_) places_ = *std::move(places);
    } catch (const Error& error) {
      noteFailure(error);
    }
    return spansHosts_;
  }

  void checkLateness() {
    const bool overdue = Clock::now() > deadline_;
    if (failure_) return;
    const auto came = [this](int rank) -> bool { return came_[rank]; };
    if (const auto late = overdue || stall_.isDue() ? delegate_.whoIsLate(came) : std::nullopt) {
      const std::string cause = handicap_.empty() ? delegate_.trouble() : handicap_;
      if (overdue) return noteFailure(invitation_.absenceOf(*late, cause));
      stall_.print(invitation_.nameAsKnown(*late), cause);
      stallReported_ = true;
    }
    if (!stallReported_) return;
    for (Guest& guest : guests_) {
      if (guest.rank >= 0 && !std::exchange(guest.knowsOfStallReport, true))
        guest.socket.send(Verdict{.outcome = {}, .isFinal = false});
    }
  }

  Commons seatEveryone(const SizeForExecutors& executorBytes) {
    // A rank that goes straight on to meet again under the same id must not find this socket.
    listener_ = {};
    std::erase_if(guests_, [](const Guest& guest) { return guest.rank < 0; });
    const std::size_t bytes =
        measure<Records>(invitation_.ranks) + executorBytes(Layout(std::span(places_)), invitation_.rank);
    const Verdict verdict{.outcome = {}, .memoryKey = randomWord()};
    const auto create = [&] {
      return std::make_shared<SharedMemory>(SharedMemory::createFiles(kRecordsFileName, bytes));
    };
    Commons commons = takeSeat(sharedByKey<SharedMemory>(verdict.memoryKey, create), invitation_);
    std::copy(places_.begin(), places_.end(), commons.places.begin());
    commons.preamble->ranks = invitation_.ranks;
    commons.preamble->name = invitation_.id.afterMeeting(places_[0].nonce).name;
    commons.preamble->host = host_;
    for (int rank = 0; rank < invitation_.ranks; ++rank) {
      if (commons.isRemote(rank)) commons.ranks[rank].presence = Presence::Present;
    }
    commons.preamble->bornTicks = ticksNow();
    commons.preamble->born = Clock::now();
    commons.preamble->protocol = net::kProtocol;
    for (const Guest& guest : guests_) {
      guest.socket.send(verdict);
      guest.socket.sendFiles(commons.memory().files());
    }
    // From here on the guests listen to the shared memory alone.
    try {
      for (const Guest& guest : guests_) awaitSeated(guest, commons);
    } catch (...) {
      commons.own().presence = Presence::Aborted;
      throw;
    }
    return commons;
  }

  // Until a rank is seated, only its socket shows whether it lives.
  void awaitSeated(const Guest& guest, const Commons& commons) const {
    const Clock::time_point graceEnd = Clock::now() + kFarewell;
    StallReport stall(invitation_);
    while (!guest.socket.readableWithin(kPollInterval) && !guest.socket.otherEndHasDied()) {
      if (Clock::now() > deadline_ && Clock::now() > graceEnd) commons.report(invitation_.absenceOf({guest.rank}));
      if (stall.isDue()) stall.print(invitation_.nameAsKnown({guest.rank}));
      try {
        invitation_.occasion.checkNotCancelled();
      } catch (const Error& error) {
        commons.report(error);
      }
      if (commons.health->failed()) return;
    }
    Acknowledgement reply;
    if (commons.ranks[guest.rank].presence != Presence::Joining) return;
    const bool explained = guest.socket.receive(reply) && reply.outcome.failed();
    commons.report({Status::RemoteError, text("rank {} failed to join: {}", invitation_.knownAs(guest.rank),
                                              explained ? reply.outcome.error().what() : "it died")});
  }

  const Invitation& invitation_;
  std::uint64_t host_;
  Delegate delegate_;
  bool spansHosts_ = false;
  bool makerIsHere_ = false;
  bool stallReported_ = false;
  LocalSocket listener_;
  Clock::time_point deadline_;
  StallReport stall_;
  std::string handicap_;
  std::vector<Guest> guests_;
  std::vector<Place> places_;
  std::vector<bool> came_;
  int arrivals_ = 0;
  int expected_ = 0;
  std::optional<Error> failure_;
};

class Visitor {
 public:
  // The host has a deadline and a report of its own and can say who is missing, so it gets time to.
  Visitor(const Invitation& invitation, LocalSocket host)
      : invitation_(invitation),
        host_(std::move(host)),
        deadline_(invitation.deadlineFromNow(2 * kFarewell)),
        stall_(invitation, kFarewell) {}

  // Gives nothing if the host was closing its door.
  std::optional<Commons> run(const Hello& own) {
    Greeting greeting{};
    if (!host_.send(own) || !awaitHost().receive(greeting)) return std::nullopt;
    if (own.outcome.failed()) throw own.outcome.error();
    nameOfHost_ = invitation_.nameAsKnown({greeting.hostRank});
    const Error hostLeft = earlyLeaveOf(greeting.hostRank, invitation_);
    Verdict verdict;
    do {
      if (!awaitHost().receive(verdict)) throw Error(hostLeft);
      stall_.callOff();
    } while (!verdict.isFinal);
    if (verdict.outcome.failed()) throw verdict.outcome.error();
    try {
      awaitHost();
      // Only one thread of a process takes the descriptor: closing a second would drop the process's marks.
      const auto receive = [&] {
        std::vector<FileDescriptor> files = host_.receiveFiles();
        if (files.empty()) throw Error(hostLeft);
        return std::make_shared<SharedMemory>(std::move(files));
      };
      Commons commons = takeSeat(sharedByKey<SharedMemory>(verdict.memoryKey, receive), invitation_);
      host_.send(Acknowledgement{});
      return commons;
    } catch (...) {
      host_.send(Acknowledgement{Outcome(currentError())});
      throw;
    }
  }

 private:
  const LocalSocket& awaitHost() {
    while (!host_.readableWithin(kPollInterval) && !host_.otherEndHasDied()) {
      checkWorthWaiting(invitation_);
      const auto silence = [this] {
        return nameOfHost_ + " gathers the ranks of this host, and does not say who is late";
      };
      if (Clock::now() > deadline_) throw invitation_.overdue("not all ranks came", silence());
      if (stall_.isDue()) stall_.print("the others", silence());
    }
    return host_;
  }

  const Invitation& invitation_;
  LocalSocket host_;
  std::string nameOfHost_ = "another rank";
  Clock::time_point deadline_;
  StallReport stall_;
};

}  // namespace

Meeting meet(const Invitation& invitation, const std::function<Place()>& locate,
             const SizeForExecutors& executorBytes) {
  Hello hello{invitation.id,
              {},
              invitation.relays.size(),
              wasIssuedHere(invitation.id),
              invitation.rank,
              invitation.ranks,
              {},
              {},
              invitation.handicap ? Outcome(*invitation.handicap) : Outcome()};
  std::copy(invitation.relays.begin(), invitation.relays.end(), hello.relays.begin());
  const Settings settings;
  const std::uint64_t host = hostToken(settings);
  if (invitation.id.isLocal() && invitation.id.host != 0 && invitation.id.host != host) {
    throw invitation.handicap.value_or(
        Error(Status::SystemError, "the unique id is good only on the host that made it"));
  }
  try {
    hello.place = locate();
  } catch (...) {
    hello.outcome = Outcome(currentError());
  }
  hello.place.host = host;
  hello.place.machine = machineToken();
  hello.place.nonce = randomWord();
  hello.place.launcherRank = invitation.launcherRank;
  hello.place.inSubgroup = invitation.inSubgroup;
  const std::string hostId = settings.value("NCCL_HOSTID");
  (hostId.empty() ? hostName() : hostId).copy(hello.place.hostName.data(), hello.place.hostName.size());
  if (invitation.ranks == 1) return Host(invitation, host, {}).run(hello, executorBytes);

  const JobId& id = invitation.id;
  const std::uint64_t socketName =
      hashText(text("{} {} {} {}", id.name, id.secret.label(), host, id.kind == JobId::Kind::Fixed ? id.host : 0));
  const Clock::time_point deadline = invitation.deadlineFromNow();
  for (Duration pause = 50us; Clock::now() < deadline; pause = std::min(2 * pause, kPollInterval)) {
    if (LocalSocket listener = LocalSocket::listen(socketName)) {
      return Host(invitation, host, std::move(listener)).run(hello, executorBytes);
    }
    if (LocalSocket first = LocalSocket::connect(socketName)) {
      if (std::optional<Commons> commons = Visitor(invitation, std::move(first)).run(hello))
        return {*std::move(commons)};
    }
    checkWorthWaiting(invitation);
    std::this_thread::sleep_for(pause);
  }
  fail(Status::SystemError, "something that is not a rank of this job holds its rendezvous socket");
}

}  // namespace tutti
