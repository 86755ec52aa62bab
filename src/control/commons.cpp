#include "control/commons.h"

namespace tutti {
namespace {

CommonsRegion carveCommons(const SharedMemory& memory, int ranks) {
  Carver carver(memory.data());
  return {carver, ranks};
}

}  // namespace

CommonsRegion::CommonsRegion(Carver& carver, int ranks)
    : health(carver.take<Health>(1).data()),
      places(carver.take<Place>(ranks)),
      doorbells(carver.take<Doorbell>(ranks)),
      records(carver.take<RankRecord>(ranks)),
      notices(carver.take<Notice>(ranks)),
      transfersStride(roundUp(ranks, kFalseSharingBytes / sizeof(TransferCounts))),
      transfers(carver.take<TransferCounts>(ranks * transfersStride)),
      rest(carver.takePages(0).data()) {}

Commons::Commons(std::shared_ptr<SharedMemory> memory, int rank, int ranks)
    : memory_(std::move(memory)), region_(carveCommons(*memory_, ranks)), rank_(rank) {}

std::vector<std::uint64_t> Commons::exchange(std::uint64_t word, const std::atomic<bool>& cancelled) const {
  CommonsRegion::Notice& own = region_.notices[rank_];
  const std::uint64_t round = own.round.load() + 1;
  own.words[round % 2] = word;
  own.round.store(round);
  for (Doorbell& bell : doorbells()) bell.ring();

  std::vector<std::uint64_t> words;
  Waiter waiter(doorbells()[rank_], true);
  for (const CommonsRegion::Notice& notice : region_.notices) {
    while (notice.round.load() < round) {
      if (cancelled) report({Status::RemoteError, text("rank {} aborted", rank_)});
      health().check();
      waiter.pause();
    }
    words.push_back(notice.words[round % 2]);
  }
  return words;
}

void Commons::report(const Error& error) const {
  health().report(error);
  for (Doorbell& bell : doorbells()) bell.ring();
}

}  // namespace tutti
