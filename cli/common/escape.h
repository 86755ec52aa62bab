// Makes bytes that other processes chose safe to show.
#pragma once

#include <string>
#include <string_view>

#include "base/text.h"

namespace tutti::cli {

struct Character {
  std::string_view bytes;
  char32_t code;
  bool valid;  // If not, it is one byte that starts no UTF-8 sequence.
};

inline Character firstCharacter(std::string_view value) {
  const auto lead = static_cast<unsigned char>(value.front());
  const Character oneByte{value.substr(0, 1), lead, lead < 0x80};
  const std::size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC0 || lead > 0xF4 || value.size() < length) return oneByte;
  char32_t code = lead & (0x7FU >> length);
  for (const char next : value.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return oneByte;
    code = code << 6 | (next & 0x3F);
  }
  const bool overlong = code < (length == 4 ? 0x10000U : length == 3 ? 0x800U : 0x80U);
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (overlong || surrogate || code > 0x10FFFF) return oneByte;
  return {value.substr(0, length), code, true};
}

// Includes the characters that break a line or reorder its text, and the two that XML forbids.
constexpr bool isControl(char32_t code) {
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069) || code == 0xFFFE || code == 0xFFFF;
}

inline std::string printable(std::string_view value, std::size_t mostCharacters = std::string::npos) {
  std::string shown;
  for (std::size_t count = 0; !value.empty(); ++count) {
    if (count == mostCharacters) return shown + "...";
    const Character character = firstCharacter(value);
    if (character.valid && !isControl(character.code)) {
      shown += character.bytes;
    } else if (character.code == '\n') {
      shown += "\\n";
    } else {
      for (const unsigned char byte : character.bytes) shown += text("\\x{:02x}", byte);
    }
    value.remove_prefix(character.bytes.size());
  }
  return shown;
}

}  // namespace tutti::cli
