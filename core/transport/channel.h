#pragma once

#include <memory>
#include <vector>

#include "base/queue.h"
#include "transport/arrivals.h"
#include "transport/link.h"
#include "transport/transport.h"

namespace commlib {

// Tagged messages to and from one peer, over a link.
//
// A sender has `window` bytes of credit for messages that have no posted receive. Without credit it
// sends only an offer, and the data once the receiver accepts.
class Channel {
 public:
  // `peer` is for the observer.
  Channel(std::unique_ptr<Link> link, size_t window, ArrivalObserver* observer = nullptr,
          int peer = 0)
      : link_(std::move(link)),
        observer_(observer),
        peer_(peer),
        window_(window),
        credit_(window) {}

  void send(Transfer& transfer);
  void receive(Transfer& transfer);
  bool cancel(Transfer& transfer);
  std::optional<Arrival> find(uint64_t tag) const;
  void listen(bool starts) { unfinished_ += starts ? 1 : -1; }
  bool progress();
  void add_poll_fds(std::vector<pollfd>& sockets) const;
  bool is_busy() const { return unfinished_ > 0; }
  Link& link() const { return *link_; }

 private:
  enum Kind : uint32_t { kEager, kExpected, kOffer, kAccept, kCredit };
  struct Header {
    Kind kind;
    uint32_t credit;  // handed back
    uint64_t tag;
    uint64_t size;
    uint64_t ticket;  // names an offer
  };
  struct Frame {
    Header header;
    Transfer* transfer;  // whose data follows, if any
  };
  // An offer or an eager message that has come before its receive.
  struct Early : ArrivalLinks<Early> {
    Early(const Header& header, uint64_t order)
        : ArrivalLinks{{header.tag, order}, {}}, header(header) {}

    Header header;
    SmallArray<std::byte, 8> data;
  };

  void enqueue(Header header, Transfer* transfer = nullptr);
  bool flush();
  bool drain(bool may_pause);
  bool route(bool keeps_early);
  void match(Transfer& transfer, const Header& header, const std::byte* data);
  void finish(Transfer& transfer);

  std::unique_ptr<Link> link_;
  ArrivalObserver* const observer_;
  const int peer_;
  const size_t window_;
  size_t credit_;
  size_t spent_ = 0;  // of the peer's credit
  size_t owed_ = 0;   // of that, what is to be handed back
  uint64_t tickets_ = 0;
  int unfinished_ = 0;  // transfers and listeners

  std::vector<Frame> outgoing_;
  size_t first_outgoing_ = 0;
  size_t sent_ = 0;                 // of the first outgoing frame
  TaggedQueues<Transfer> offered_;  // by ticket

  TaggedQueues<Transfer> posted_;
  Arrivals<Early> early_;
  uint64_t arrivals_ = 0;
  // The frame that is coming in. Until it is routed, the link is read no further.
  Header header_ = {};
  size_t header_bytes_ = 0;
  bool routed_ = false;
  Transfer* target_ = nullptr;  // or else its data goes to `spare_`
  std::unique_ptr<Early> spare_;
  size_t data_bytes_ = 0;
};

}  // namespace commlib
