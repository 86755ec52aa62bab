// Translations of the arguments that name a device or a stream, shared by the runtime's and the driver's hooks.
#pragma once

#include <bit>
#include <vector>

#include "devices.h"
#include "hook.h"
#include "streams.h"

namespace tutti::runtime {

// The layout of cudaMemLocation and CUmemLocation, which is passed in one word.
struct Location {
  static constexpr int kDevice = 1;
  int type;
  int id;
};

// The layout of cudaMemAccessDesc and CUmemAccessDesc.
struct Access {
  Location location;
  int flags;
};

// CUDA 13 changed some structures, and the parameters of some functions, and kept their names.
inline bool hasCuda13Signatures() {
  int version = 0;
  real<"cudaRuntimeGetVersion">(&version);
  return version >= 13000;
}

template <Name Function>
int ordinalFor(int device) {
  constexpr bool kIsRuntime = libraryOf(Function.text.data()) == Library::kRuntime;
  return kIsRuntime ? runtimeOrdinal(device) : driverOrdinal(device);
}

template <Name Function, typename AnyLocation>
AnyLocation locationFor(AnyLocation location) {
  if (static_cast<int>(location.type) == Location::kDevice) location.id = ordinalFor<Function>(location.id);
  return location;
}

template <Name Function>
int forwardDevice(Words& words, size_t position) {
  words[position] = static_cast<unsigned>(ordinalFor<Function>(static_cast<int>(words[position])));
  return forward<Function>(words);
}

template <Name Function>
void translateLocation(Word& word) {
  word = std::bit_cast<Word>(locationFor<Function>(std::bit_cast<Location>(word)));
}

// For an argument that points to a location, or to a structure with a member of that name.
template <Name Function, typename Pointee>
int forwardLocated(Words& words, size_t position) {
  if (words[position] == 0) return forward<Function>(words);
  Pointee copy = *reinterpret_cast<const Pointee*>(words[position]);
  if constexpr (std::is_same_v<Pointee, Location>) {
    copy = locationFor<Function>(copy);
  } else {
    copy.location = locationFor<Function>(copy.location);
  }
  words[position] = reinterpret_cast<Word>(&copy);
  return forward<Function>(words);
}

// Virtual devices on one real GPU become one entry, with the most access that any of them is given.
template <Name Function>
std::vector<Access> mergeAccess(const Access* list, size_t count) {
  std::vector<Access> merged;
  for (size_t index = 0; list != nullptr && index < count; ++index) {
    const Location location = locationFor<Function>(list[index].location);
    const auto same = std::ranges::find_if(merged, [&](const Access& access) {
      return access.location.type == location.type && access.location.id == location.id;
    });
    if (same == merged.end()) {
      merged.push_back({location, list[index].flags});
    } else {
      same->flags |= list[index].flags;
    }
  }
  return merged;
}

// For an access list followed by its length.
template <Name Function>
int forwardAccess(Words& words, size_t position) {
  const auto merged = mergeAccess<Function>(reinterpret_cast<const Access*>(words[position]), words[position + 1]);
  if (!merged.empty()) {
    words[position] = reinterpret_cast<Word>(merged.data());
    words[position + 1] = merged.size();
  }
  return forward<Function>(words);
}

// To the per-thread variants, a null stream is the per-thread stream.
template <Name Function>
Stream spelledOut(Stream stream) {
  constexpr std::string_view kName = Function.text.data();
  constexpr bool kPerThread = kName.ends_with("_ptsz") || kName.ends_with("_ptds");
  return kPerThread && stream == nullptr ? handleOf(DefaultStream::kPerThread) : stream;
}

using StreamRule = Stream (*)(int device, Stream stream);

// A driver call never puts a device in use, since libraries make them whichever device is current. On a library's own
// thread it keeps the real default streams, which are ordered against every device's.
template <Name Function>
Stream streamFor(Stream stream, StreamRule rule = prepare) {
  stream = spelledOut<Function>(stream);
  if constexpr (libraryOf(Function.text.data()) == Library::kRuntime) {
    if (isDefault(stream)) markInUse(currentDevice());
  } else {
    if (!severalInUse()) return stream;
    if (!isProgramThread()) return isDefault(stream) ? stream : rule(0, stream);
  }
  return rule(currentDevice(), stream);
}

template <Name Function>
int forwardStream(Words& words, size_t position, StreamRule rule = prepare) {
  words[position] = reinterpret_cast<Word>(streamFor<Function>(reinterpret_cast<Stream>(words[position]), rule));
  return forward<Function>(words);
}

// For the driver's calls. The work of the per-thread variants is not redirected, so neither are their events and
// captures.
template <Name Function>
Stream translateStream(Word& word) {
  auto* const stream = reinterpret_cast<Stream>(word);
  if (std::string_view(Function.text.data()).ends_with("_ptsz")) return spelledOut<Function>(stream);
  word = reinterpret_cast<Word>(streamFor<Function>(stream));
  return reinterpret_cast<Stream>(word);
}

// For the batched prefetches: a list of locations at 3, its length at 5 and the stream at 7.
template <Name Function>
int forwardPrefetchBatch(Words& words) {
  const auto* given = reinterpret_cast<const Location*>(words[3]);
  std::vector<Location> locations(given, given != nullptr ? given + words[5] : given);
  for (Location& location : locations) location = locationFor<Function>(location);
  if (!locations.empty()) words[3] = reinterpret_cast<Word>(locations.data());
  return forwardStream<Function>(words, 7);
}

}  // namespace tutti::runtime

// Each of these takes a function's name and the position, from 0, of the argument to translate.
#define TUTTI_DEVICE_AT(label, position) TUTTI_WORD_HOOK(label, return forwardDevice<kThis>(words, position))
#define TUTTI_LOCATED_AT(label, Pointee, position) \
  TUTTI_WORD_HOOK(label, return (forwardLocated<kThis, Pointee>(words, position)))
#define TUTTI_ACCESS_AT(label, position) TUTTI_WORD_HOOK(label, return forwardAccess<kThis>(words, position))
#define TUTTI_STREAM_AT(label, position) TUTTI_WORD_HOOK(label, return forwardStream<kThis>(words, position))

// Applies one of the hook macros to a function and to its per-thread variant.
#define TUTTI_BOTH(macro, label, ...) macro(label, __VA_ARGS__) macro(label "_ptsz", __VA_ARGS__)
