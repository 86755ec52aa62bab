// The promises about results. Where it can, a test here spells out its answer instead of asking the reference.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "harness/batch.h"

namespace conformance {
namespace {

const std::vector<ncclDataType_t> kFloatTypes = {ncclFloat16,  ncclFloat32,    ncclFloat64,
                                                 ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2};

std::vector<std::byte> pack(ncclDataType_t type, const std::vector<Bits>& values) {
  const size_t width = widthOf(type);
  std::vector<std::byte> bytes(values.size() * width);
  for (size_t i = 0; i < values.size(); ++i) std::memcpy(&bytes[i * width], &values[i], width);
  return bytes;
}

void checkHolds(const Rank& rank, const std::byte* memory, ncclDataType_t type, const std::vector<Bits>& expected,
                bool anyNan = true) {
  std::vector<std::byte> got(expected.size() * widthOf(type));
  rank.synchronize();
  rank.backend.download(got.data(), memory, got.size(), rank.stream());
  const std::string difference =
      firstDifference(got.data(), pack(type, expected).data(), expected.size(), type, anyNan);
  if (!difference.empty()) fail("recv" + difference);
}

void checkAllReduce(Rank& rank, ncclDataType_t type, Op op, const std::vector<Bits>& own,
                    const std::vector<Bits>& expected) {
  note(describe(Call{.type = type, .op = op, .count = own.size()}));
  const std::vector<std::byte> bytes = pack(type, own);
  rank.backend.upload(rank.inputs->base(), bytes.data(), bytes.size(), rank.stream());
  rank.barrier();
  MUST(ncclAllReduce(rank.inputs->base(), rank.outputs->base(), own.size(), type, builtInOp(op), rank.comm(),
                     rank.stream()));
  checkHolds(rank, rank.outputs->base(), type, expected);
}

// In element i, rank i holds the odd value and the others hold the usual one.
void checkWithOddOneOut(Rank& rank, ncclDataType_t type, Op op, double odd, double usual, double expected) {
  std::vector<Bits> own(rank.size, encode(type, usual));
  own[rank.index] = encode(type, odd);
  checkAllReduce(rank, type, op, own, std::vector<Bits>(rank.size, encode(type, expected)));
}

RANK_TEST(Numbers, ReferenceEncodesKnownValues, .ranks = {1}, .joined = false) {
  CHECK_EQUAL(encode(ncclBfloat16, 260), 0x4382);
  CHECK_EQUAL(encode(ncclBfloat16, 257), 0x4380);
  CHECK_EQUAL(encode(ncclBfloat16, 259), 0x4382);
  CHECK_EQUAL(encode(ncclFloat16, 65519), 0x7bff);
  CHECK_EQUAL(encode(ncclFloat16, -65520), 0xfc00);
  CHECK_EQUAL(encode(ncclFloat16, 0x1.8p-24), 0x0002);
  CHECK_EQUAL(encode(ncclFloat8e4m3, 1000), 0x7e);
  CHECK_EQUAL(encode(ncclFloat8e5m2, 1e9), 0x7b);
  CHECK_EQUAL(encode(ncclFloat8e5m2, HUGE_VAL), 0x7c);
  CHECK(decode(ncclFloat8e4m3, 0x7e) == 448);
  for (const ncclDataType_t type : {ncclFloat16, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2}) {
    for (Bits bits = 0; bits < Bits{1} << 8 * widthOf(type); ++bits) {
      if (!isNan(type, bits)) CHECK_EQUAL(encode(type, decode(type, bits)), bits);
    }
  }
}

RANK_TEST(Numbers, NarrowSumsAreRoundedOnce, .ranks = {5}) {
  // Each host's bfloat16 sum is rounded too.
  if (configuration().hosts.empty()) checkWithOddOneOut(rank, ncclBfloat16, Op::Sum, 256, 1, 260);
  checkWithOddOneOut(rank, ncclFloat16, Op::Sum, 2048, 1, 2052);
  checkWithOddOneOut(rank, ncclFloat8e4m3, Op::Sum, 16, 1, 20);
  checkWithOddOneOut(rank, ncclFloat8e5m2, Op::Sum, 8, 1, 12);
}

RANK_TEST(Numbers, SumsGoInRankOrder, .ranks = {3}, .needs = kUniform) {
  // The ones survive only if they meet each other before they meet 2^24.
  const Bits big = encode(ncclFloat32, 0x1p24);
  std::vector<Bits> own(3, encode(ncclFloat32, 1));
  own[rank.index] = big;
  checkAllReduce(rank, ncclFloat32, Op::Sum, own, {big, big, encode(ncclFloat32, 0x1p24 + 2)});
}

RANK_TEST(Numbers, AnAverageOfEqualValuesIsThatValue, .ranks = {1, 2, 3, 4, 5, 6, 7, 8, 11, 13, 16}) {
  checkWithOddOneOut(rank, ncclBfloat16, Op::Avg, 1, 1, 1);
  checkWithOddOneOut(rank, ncclFloat16, Op::Avg, 1, 1, 1);
  checkWithOddOneOut(rank, ncclFloat16, Op::Avg, 65504, 65504, 65504);
}

RANK_TEST(Numbers, AnIntegerAverageIsTheExactMeanTruncated, .ranks = {2, 3, 5}) {
  const auto pick = [&rank](Bits first, Bits rest) { return rank.index == 0 ? first : rest; };
  for (const ncclDataType_t type : {ncclInt8, ncclInt32, ncclInt64}) {
    const Bits least = -(Bits{1} << (8 * widthOf(type) - 1));
    const Bits most = ~least;
    checkAllReduce(rank, type, Op::Avg, {100, most, least, pick(most - 1, most), pick(least + 1, least), pick(-1, 0)},
                   {100, most, least, most - 1, least + 1, 0});
  }
  for (const ncclDataType_t type : {ncclUint8, ncclUint32, ncclUint64}) {
    const Bits most = ~Bits{0};
    checkAllReduce(rank, type, Op::Avg, {200, most, pick(most - 1, most), pick(1, 0)}, {200, most, most - 1, 0});
  }
}

// Beyond 16 hosts, wide sums are added to wide sums and passed on again.
TEAM_TEST(Scale, IntegerAveragesStayExactAcrossGroupsOfHosts, .ranks = {26}, .needs = kHost | kSeveralHosts) {
  std::vector<Call> calls;
  for (const ncclDataType_t type : {ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64}) {
    calls.push_back({.type = type, .op = Op::Avg, .count = 100});
    calls.push_back({.type = type, .op = Op::Avg, .count = 20'001, .inPlace = true, .misaligned = true});
    calls.push_back({.kind = Kind::ReduceScatter, .type = type, .op = Op::Avg, .count = 70});
  }
  runEach(team, seeded(calls, team.size()));
}

RANK_TEST(Numbers, NanLosesAndNegativeZeroIsBelowZero, .ranks = {2, 4}) {
  for (const ncclDataType_t type : kFloatTypes) {
    checkWithOddOneOut(rank, type, Op::Max, NAN, -3, -3);
    checkWithOddOneOut(rank, type, Op::Min, NAN, 3, 3);
    checkWithOddOneOut(rank, type, Op::Max, 0.0, -0.0, 0.0);
    checkWithOddOneOut(rank, type, Op::Min, -0.0, 0.0, -0.0);
    if (configuration().timeSliced()) continue;
    checkWithOddOneOut(rank, type, Op::Max, -3, NAN, -3);
    checkWithOddOneOut(rank, type, Op::Min, NAN, NAN, NAN);
    checkWithOddOneOut(rank, type, Op::Sum, -0.0, -0.0, -0.0);
  }
}

RANK_TEST(Numbers, OnlyEightBitFloatsSaturate, .ranks = {2}) {
  checkAllReduce(rank, ncclFloat8e4m3, Op::Sum, {0x7e, 0xfe}, {0x7e, 0xfe});
  checkAllReduce(rank, ncclFloat8e5m2, Op::Sum, {0x7b, 0xfb, 0x7c}, {0x7b, 0xfb, 0x7c});
  checkAllReduce(rank, ncclFloat16, Op::Sum, {0x7bff, 0xfbff}, {0x7c00, 0xfc00});
}

RANK_TEST(Numbers, EveryPairOfEightBitFloatsReducesAsTheReferenceDoes, .ranks = {2}) {
  for (const ncclDataType_t type : {ncclFloat8e4m3, ncclFloat8e5m2}) {
    for (const Op op : {Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg}) {
      std::vector<Bits> own(1 << 16);
      std::vector<Bits> expected(own.size());
      std::vector<Bits> pair(2);
      for (size_t i = 0; i < own.size(); ++i) {
        pair = {i & 0xff, i >> 8};
        own[i] = pair[rank.index];
        expected[i] = reduce(type, op, pair, {});
      }
      checkAllReduce(rank, type, op, own, expected);
    }
  }
}

// Frameworks send 16-bit integers as float16, so signalling NaNs must arrive as they left.
RANK_TEST(Numbers, MovingDataKeepsEveryBitPattern, .ranks = {1, 2}) {
  std::vector<Bits> patterns(1 << 16);
  for (size_t i = 0; i < patterns.size(); ++i) patterns[i] = i;
  const std::vector<std::byte> bytes = pack(ncclFloat16, patterns);
  std::byte* send = rank.inputs->base();
  std::byte* recv = rank.outputs->base();
  rank.backend.upload(send, bytes.data(), bytes.size(), rank.stream());
  rank.barrier();
  MUST(ncclAllGather(send, recv, patterns.size(), ncclFloat16, rank.comm(), rank.stream()));
  checkHolds(rank, recv + rank.next() * bytes.size(), ncclFloat16, patterns, false);
  if (rank.size > 1) return;
  recv += bytes.size();
  MUST(ncclAllReduce(send, recv, patterns.size(), ncclFloat16, ncclAvg, rank.comm(), rank.stream()));
  checkHolds(rank, recv, ncclFloat16, patterns, false);
}

void checkSameBitsAtAnyPlace(Rank& rank, ncclDataType_t type, size_t bytes) {
  constexpr size_t kValues = 1000;
  const size_t width = widthOf(type);
  const size_t block = bytes / width / rank.size;
  const size_t count = block * rank.size;
  const size_t place = mix(configuration().seed, bytes) % (count - kValues);
  std::vector<Bits> own(kValues);
  std::vector<Bits> expected(kValues);
  for (size_t i = 0; i < kValues; ++i) {
    std::vector<Bits> all(rank.size);
    for (int of = 0; of < rank.size; ++of) all[of] = ordinaryValue(type, mix(i, of));
    own[i] = all[rank.index];
    expected[i] = reduce(type, Op::Sum, all, {});
  }
  std::byte* send = rank.inputs->base();
  std::byte* recv = rank.outputs->base();
  rank.backend.upload(send + place * width, pack(type, own).data(), kValues * width, rank.stream());
  for (const Kind kind : {Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter}) {
    const bool scatters = kind == Kind::ReduceScatter;
    const Call call{.kind = kind, .type = type, .count = scatters ? block : count, .root = 1};
    const Part part(call, rank.index, rank.size);
    note(describe(call) + " with the values at " + std::to_string(place));
    const std::vector<std::byte> zeros(kValues * width);
    rank.backend.upload(recv + place * width, zeros.data(), zeros.size(), rank.stream());
    rank.barrier();
    MUST(part.issue(send, recv + part.recvStart() * width, nullptr, rank.comm(), rank.stream()));
    rank.synchronize();
    const size_t from = std::max(place, part.recvStart());
    const size_t to = std::min(place + kValues, part.recvStart() + part.recvLength());
    if (from >= to) continue;
    checkHolds(rank, recv + from * width, type, {expected.begin() + (from - place), expected.begin() + (to - place)});
  }
}

RANK_TEST(Numbers, BitsDoNotDependOnSizeOrOffset, .ranks = {3}, .arenaBytes = 256 * kMiB) {
  const size_t largest = configuration().thinning() > 1 ? kMiB : 256 * kMiB;
  for (size_t bytes = 4 * kKiB; bytes <= largest; bytes *= 16) {
    checkSameBitsAtAnyPlace(rank, ncclFloat32, bytes);
    if (bytes < largest) checkSameBitsAtAnyPlace(rank, ncclBfloat16, bytes);
  }
}

RANK_TEST(Numbers, BitsDoNotDependOnWhoArrivesFirst, .ranks = {4}) {
  Batch batch(rank, seeded({{.count = 5}, {.count = 3000}, {.type = ncclFloat16, .count = 70'000}}, rank.size));
  for (int run = 0; run < configuration().rounds(100); ++run) {
    batch.load(0);
    rank.barrier();
    sleepMilliseconds(static_cast<int>(mix(run, rank.index) % 3));
    batch.issueAll(rank.stream());
    batch.verify();
  }
}

TEAM_TEST(Numbers, OneRankWritesEveryElement, .ranks = {1}) {
  std::vector<Call> calls;
  for (const ncclDataType_t type : allTypes()) {
    for (const Op op : opsFor(type)) {
      for (const size_t boundary : {32, 256, 512, 1024, 4096, 32768}) {
        for (const size_t count : {boundary - 1, boundary, boundary + 1}) {
          calls.push_back({.type = type, .op = op, .count = count});
        }
      }
    }
  }
  runEach(team, sampled(calls, 1));
}

}  // namespace
}  // namespace conformance
