// One try at reaching a listener. Each of its addresses gets a short head start on the next, and the first at which
// the other end proves the secret wins.
#pragma once

#include "net/handshake.h"

namespace tutti::net {

class Dial {
 public:
  // Later values say more about what is wrong.
  enum class Failure { Refused, Unreachable, Rejected, NoResources };

  Dial(const Contact& contact, const Secret& secret);

  void watch(Poller& poller) const;
  // Call it at least every few tens of milliseconds. It gives the socket once.
  Socket advance();

  std::optional<Failure> failure() const;
  // What became of each address.
  std::string account() const;

 private:
  struct Attempt {
    Address address;
    Clock::time_point start;
    Socket socket{};
    Gatherer<Challenge> challenge{};
    std::optional<Signature> expected{};
    Gatherer<Signature> confirmation{};
    int hangUps = 0;
    std::optional<Failure> failure{};
    std::string reason = "no answer";
  };

  bool advance(Attempt& attempt, Clock::time_point now);
  void noteEnd(Attempt& attempt, Clock::time_point now);
  void giveUp(Attempt& attempt, Failure failure, std::string reason);

  std::uint16_t port_;
  int leftOut_;
  Secret secret_;
  std::vector<Attempt> attempts_;
};

}  // namespace tutti::net
