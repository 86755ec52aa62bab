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
  response.signature = signExchange("client", challenge, response, secret);
  return response;
}

bool Response::proves(const Challenge& challenge, const Secret& secret) const {
  return matches(signature, signExchange("client", challenge, *this, secret));
}

Signature Response::confirmation(const Challenge& challenge, const Secret& secret, bool hasService) const {
  return signExchange(hasService ? "listener" : "no such service", challenge, *this, secret);
}

}  // namespace tutti::net
