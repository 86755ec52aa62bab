#include "net/handshake.h"

namespace tutti::net {
namespace {

Signature signExchange(std::string_view side, const Challenge& challenge, const Response& response,
                       const Secret& secret) {
  return secret.sign(side, {std::as_bytes(std::span(&challenge, 1)), std::as_bytes(std::span(&response.service, 1)),
                            std::as_bytes(std::span(response.nonce))});
}

}  // namespace

Challenge Challenge::fresh() { return {kMagic, kProtocol, {randomWord(), randomWord()}}; }

Response Response::to(const Challenge& challenge, const Secret& secret, std::uint64_t service) {
  Response response{secret.label(), service, {randomWord(), randomWord()}, {}};
  response.signature = signExchange("caller", challenge, response, secret);
  return response;
}

bool Response::proves(const Challenge& challenge, const Secret& secret) const {
  return matches(signature, signExchange("caller", challenge, *this, secret));
}

Signature Response::confirmation(const Challenge& challenge, const Secret& secret, bool hasRoom) const {
  return signExchange(hasRoom ? "listener" : "no such room", challenge, *this, secret);
}

}  // namespace tutti::net
