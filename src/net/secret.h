// What the processes of a job know, and others do not.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "base/settings/settings.h"

namespace tutti::net {

using Signature = std::array<std::uint8_t, 32>;

struct Secret {
  static Secret random();
  // For a job with no id to carry one: from TUTTI_SECRET, or else from this user's key file, which it makes if need be.
  static Secret shared(const Settings& settings);

  Signature sign(std::string_view purpose, std::initializer_list<std::span<const std::byte>> parts = {}) const;
  // Tells secrets apart, and gives none away.
  std::uint64_t label() const;
  // Another secret, which gives this one away to nobody.
  Secret derive(std::string_view purpose, std::uint64_t number) const;
  // What to send in its place to someone who knows `key`. Masking that again gives it back. No two secrets may be
  // masked with the same key and number.
  Secret maskedBy(const Secret& key, std::uint64_t number) const;
  bool operator==(const Secret&) const = default;

  std::array<std::uint64_t, 2> words;
};

// It takes the same time wherever they differ.
bool matches(const Signature& left, const Signature& right);

}  // namespace tutti::net
