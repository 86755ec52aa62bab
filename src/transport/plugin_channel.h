// Carries a queue of messages over one connection of a net plug-in.
//
// A plug-in matches sends with receives in order, takes only registered memory, and limits their size and number. So
// both ends cut each message into the same pieces: the header, and then the data in parts of at most `pieceBytes`. A
// small message shares the header's piece, unless either end may have it in GPU memory. Each end chooses for itself
// where a piece is:
//
//   a slot           if it is a header, or small and in host memory;
//   in place         if its memory is registered;
//   a bounce buffer  otherwise. So a plug-in never touches a CPU rank's own buffers.
//
// Most plug-ins complete a send only once its receive is posted, yet NCCL's programs may count on a small send to
// return before that. So a small message can be reported as sent while its slots are still waiting.
//
// A receive must never be shorter than its send, and libfabric crashes if it is. A peer whose call differs cuts other
// pieces, so those behind the first header of a call wait until that has been checked, unless they have the full size.
//
// Pieces are numbered from 0 and go through these steps in order, with a counter for each: they are prepared, posted to
// the plug-in, and completed by it. A fourth counter says how many have been reported to the message queue.
//
// It is for one thread at a time.
#pragma once

#include <array>

#include "base/waiting.h"
#include "transport/endpoint.h"
#include "transport/plugin_connection.h"

namespace tutti::cluster {

// The memory that a rank has registered, oldest first.
using PluginRegions = std::vector<std::weak_ptr<PluginRegion>>;

class PluginChannel {
 public:
  static constexpr std::size_t kSmallBytes = 4 * kKiB;
  static constexpr std::size_t kSlotBytes = sizeof(MessageHeader) + kSmallBytes;
  static constexpr std::size_t kMostPieceBytes = 512 * kKiB;  // NCCL's own step, for which plug-ins are tuned.

  // Both ends must have the same first two.
  struct Format {
    std::size_t pieceBytes;
    bool joinsSmallMessages;
    std::size_t mostRequests;
    bool flushesGpuWrites;
  };

  PluginChannel(std::shared_ptr<PluginConnection> connection, Format format)
      : connection_(std::move(connection)), format_(format) {}

  // The rank's side. They return whether anything moved. With `isImpatient`, small sends are reported at once.
  bool prepare(MessageQueue& messages, const PluginRegions& regions);
  bool report(MessageQueue& messages, bool isImpatient);

  // The plug-in's side, once the connection is made. It returns whether any piece was completed.
  bool advance();
  // The region that must be registered with the connection before the next piece can be posted, if any.
  std::shared_ptr<PluginRegion> missingRegion() const;

  bool isWaiting() const { return completed_ < prepared_; }
  // Whether the rank is waiting for a piece, and whether it has gone on without one.
  bool holdsUpRank() const { return reported_ < prepared_; }
  bool isBehindRank() const { return completed_ < reported_; }

  // For a sender that leaves: the pieces that were reported but not completed, by their numbers.
  std::map<std::uint64_t, std::span<const std::byte>> unconfirmed() const;
  // For its receiver: such a piece, which has come another way. It is used if the plug-in has not delivered it.
  void supply(std::uint64_t number, std::string bytes) { supplied_[number] = std::move(bytes); }

 private:
  static constexpr std::size_t kMostPieces = 16;
  static constexpr std::size_t kBounceBuffers = 4;

  struct Piece {
    std::shared_ptr<PluginRegion> region;
    std::span<std::byte> memory;       // What the plug-in reads or writes. A header's receive takes a whole slot.
    std::span<std::byte> data;         // The part of the message that it carries.
    std::uint64_t awaitedReports = 0;  // It is not posted until so many pieces have been reported.
    bool hasHeader = false;
    bool isCopied = false;
    bool isBounced = false;
    bool isEager = false;
    bool endsMessage = false;
    bool isFlushing = false;
    void* request = nullptr;
    std::size_t arrivedBytes = 0;
  };

  Piece& piece(std::uint64_t number) { return pieces_[number % kMostPieces]; }
  const Piece& piece(std::uint64_t number) const { return pieces_[number % kMostPieces]; }
  bool prepareNext(const Message& message, const PluginRegions& regions);
  void orderAfterCheck(Piece& next, const Message& message);
  void placeInSlot(Piece& next);
  bool placeInBounceBuffer(Piece& next);
  bool post(Piece& next);
  bool complete(Piece& oldest);
  bool mayReportEarly(const Piece& oldest, bool isImpatient);
  static void deliver(const Piece& oldest, std::span<const std::byte> arrived, MessageQueue& messages);

  std::shared_ptr<PluginConnection> connection_;
  Format format_;
  std::shared_ptr<PluginRegion> slots_;
  std::shared_ptr<PluginRegion> bounceBuffers_;
  std::array<Piece, kMostPieces> pieces_;
  std::uint64_t prepared_ = 0;
  std::uint64_t posted_ = 0;
  std::uint64_t completed_ = 0;
  std::uint64_t reported_ = 0;
  std::uint64_t bouncesPrepared_ = 0;
  std::uint64_t bouncesReported_ = 0;
  std::size_t wholeMessages_ = 0;                            // Those of the queue whose pieces have all been prepared.
  std::optional<std::size_t> preparedData_;                  // Of the next, once its header has been.
  std::optional<std::pair<std::uint64_t, Shape>> lastCall_;  // The number and shape of the last that was prepared.
  std::uint64_t lastCallsSecondPiece_ = 0;
  std::optional<Clock::time_point> eagerAt_;
  std::map<std::uint64_t, std::string> supplied_;
};

}  // namespace tutti::cluster
