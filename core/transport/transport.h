#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/small_array.h"
#include "base/waiter.h"

namespace commlib {

// A tag's top four bits name its family. Of the rest, a transport may look only at the lowest 36.
inline constexpr int kTagFamilyShift = 60;
// A message with this bit in its tag stays off a plugin's network. See RoutedTransport.
inline constexpr uint64_t kPrivateTag = uint64_t{1} << (kTagFamilyShift - 1);
// The family whose messages can be found in the order of their arrival, whatever their tags.
inline constexpr uint64_t kEnvelopeTag = uint64_t{3} << kTagFamilyShift;
inline constexpr uint64_t kAnyEnvelope = UINT64_MAX;

constexpr bool is_envelope(uint64_t tag) {
  return tag >> kTagFamilyShift == kEnvelopeTag >> kTagFamilyShift;
}

// A message that has come before its receive.
struct Arrival {
  uint64_t tag;
  uint64_t order;  // among those from its peer
};

// One message on its way. It and its data must stay in place until `done`, or abandon().
struct Transfer {
  using Buffer = SmallArray<std::byte, 32>;

  uint64_t tag = 0;  // below 2^63; the transport may change it
  std::byte* data = nullptr;
  size_t size = 0;  // of a receive: the room, and once done the message's size
  int peer = 0;
  // Of a send: the peer is sure to post this receive without needing anything that is sent later.
  // The transport may then send it at once, however large, and let it hold up what follows.
  bool expected = false;
  // Both sides know the size, and both say so. The transport may then cut the message up.
  bool exact = false;
  bool done = false;
  // Of a receive, in place of `data`. It is given the message's size once that is known, so that
  // the receive holds no memory while it waits.
  Buffer* buffer = nullptr;
  Waiter* waiter = nullptr;  // is woken when it is done

  // The rest is for the transport.
  Transfer* next = nullptr;

  // Where a receive's message goes, which must fit `size`.
  std::byte* make_room(size_t bytes) { return buffer ? data = buffer->reset(bytes) : data; }
  void finish() {
    done = true;
    if (waiter) waiter->wake();
  }
};

// Learns of envelopes that have arrived before their receives. It must not call the transport.
class ArrivalObserver {
 public:
  virtual void on_arrival(int peer, uint64_t tag) = 0;

 protected:
  ~ArrivalObserver() = default;
};

// The state of the connection to a peer, from the least to the most informative.
enum class Reach {
  kUnknown,
  kOpen,          // more may still come, even from a peer that has closed
  kDisconnected,  // the connection has ended, and all that came over it has been read
};

// Tagged messages between the ranks of one communicator. Those with the same peer and tag match
// in order. The data that has no posted receive is bounded. One thread calls it at a time.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void send(Transfer& transfer) = 0;
  virtual void receive(Transfer& transfer) = 0;
  // Withdraws the receive of an envelope, unless a message has been matched with it.
  virtual bool cancel(Transfer& transfer) = 0;
  // The first envelope with that tag, or with kAnyEnvelope of any, that a receive would match at
  // once. Only while listening.
  virtual std::optional<Arrival> find(int peer, uint64_t tag) = 0;
  // Starts or stops reading from a peer even with no transfer under way. Calls may nest.
  virtual void listen(int peer, bool starts) = 0;
  // Before the first transfer. While listening, `observer` is told when find() has something new.
  virtual void set_observer(ArrivalObserver& observer) = 0;
  // Moves what can be moved without waiting, and returns whether there was any.
  virtual bool progress() = 0;
  // Adds what a sleeper must watch, beside its Notifier, to notice progress on any transfer.
  virtual void add_poll_fds(std::vector<pollfd>& sockets) = 0;
  virtual Reach reach(int peer) const = 0;
  // The same, for messages with kPrivateTag.
  virtual Reach private_reach(int peer) const { return reach(peer); }
  // For closing: takes no more, and returns whether all that was sent is now with its receivers.
  virtual bool wind_down() = 0;
  // Cancels every transfer. The transport cannot be used afterwards.
  virtual void abandon() = 0;
  // Between `exact` messages, on all ranks alike. Returns how many streams will share a large one.
  virtual int set_streams(int) { return 1; }
};

}  // namespace commlib
