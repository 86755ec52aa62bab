// What the tests can ask of the mock libamdhip64.so. It has only the calls that they are about, and a program gets the
// others from the real library, which is loaded after it.
#pragma once

#include <string>
#include <vector>

struct MockHip {
  struct Card {
    std::string uuid = "XX";  // As ROCm names a card with no serial number.
    std::string bus = "0000:03:00.0";
    bool fineGrained = false;
    bool xgmi = false;
  };

  std::vector<Card> cards;  // At first MOCK_AMD_CARDS of them.
  int countError = 0;       // At first MOCK_HIP_ERROR.
  int version = 60'400'000;

  int importedDescriptor = -1;
  unsigned allocationFlags = ~0U;
};

[[gnu::visibility("default")]] MockHip& mockHip();
