#include "transport/plugin_transport.h"

#include <cstring>
#include <mutex>
#include <set>

#include "base/bytes.h"
#include "base/thread.h"

namespace commlib {
namespace {

// How often a worker that nobody drives is polled: when it is quiet, and while there is traffic.
constexpr std::chrono::microseconds kSlowPoll{50'000}, kFastPoll{250};
// A thread that cannot arm the worker sleeps for at most this long, since nothing can wake it.
constexpr std::chrono::microseconds kMaxBackoff{4'000};
// A wait asks for the reach all the time, and checking the connection is a system call.
constexpr Seconds kConnectionCheck = 0.01;
// Warn of a connection that has been down for this long. By then a peer's death would be known.
constexpr Seconds kWarnAfter = 0.4;

using AddressLength = uint32_t;

constexpr int kRestBits = COMMLIB_TAG_BITS - (64 - kTagFamilyShift);
constexpr uint64_t kRest = (uint64_t{1} << kRestBits) - 1;

// Keeps the family, and enough of the rest to tell apart all messages that are under way.
uint64_t fold(uint64_t tag) { return tag >> kTagFamilyShift << kRestBits | (tag & kRest); }
uint64_t unfold(uint64_t tag) { return tag >> kRestBits << kTagFamilyShift | (tag & kRest); }

void finish_transfer(void* transfer, size_t size) {
  static_cast<Transfer*>(transfer)->size = size;
  static_cast<Transfer*>(transfer)->finish();
}

void* make_room_for(void* transfer, size_t size) {
  return static_cast<Transfer*>(transfer)->make_room(size);
}

}  // namespace

PluginTransport::PluginTransport(Node& node, const Group& group, const Notifier& notifier,
                                 size_t window)
    : node_(node),
      group_(group),
      notifier_(notifier),
      network_(*node.job().network),
      table_(network_.table),
      peers_(group.size),
      worker_(network_.open_worker(
          {group.rank, group.size, window, finish_transfer, make_room_for, announce, this})) {
  const std::string address = network_.address_of(worker_);
  const auto length = static_cast<AddressLength>(address.size());
  node_.set_preamble(group_.id, std::string(bytes_of(length)) + address);
  poller_ = start_thread("commlib-poll",
                         [this, stopped = stop_.get_future().share()] { poll_when_idle(stopped); });
}

PluginTransport::~PluginTransport() {
  stop_.set_value();
  poller_.join();
}

// A peer may need this worker's answer to connect, to finish a small send or to close, while this
// rank computes. With a transfer under way there is always a driver, who must see it finish.
void PluginTransport::poll_when_idle(std::shared_future<void> stopped) {
  auto pause = kSlowPoll;
  while (stopped.wait_for(pause) == std::future_status::timeout) {
    const std::unique_lock lock(lock_, std::try_to_lock);
    const bool is_idle =
        lock && !std::exchange(driven_, false) && !listeners_ && table_.is_idle(worker_.get());
    const bool moved = is_idle && table_.progress(worker_.get());
    pause = moved ? kFastPoll : std::min(2 * pause, kSlowPoll);
  }
}

// With no listener, it may be the polling thread that calls.
void PluginTransport::announce(void* self, int32_t rank, uint64_t folded) {
  auto& transport = *static_cast<PluginTransport*>(self);
  const uint64_t tag = unfold(folded);
  if (!is_envelope(tag)) return;
  Peer& peer = transport.peers_[rank];
  peer.envelopes.add(std::unique_ptr<Early>(new Early{{{tag, ++peer.arrivals}, {}}}));
  if (transport.listeners_) transport.observer_->on_arrival(rank, tag);
}

PluginTransport::Peer& PluginTransport::dial(int rank) {
  Peer& peer = peers_[rank];
  if (!peer.connection) {
    peer.connection = std::make_unique<TcpLink>(node_, group_.members[rank], group_.id);
    connecting_.push_back(rank);
  }
  return peer;
}

// Returns whether the address has come.
bool PluginTransport::connect(int rank) {
  Peer& peer = peers_[rank];
  char piece[512];
  while (const size_t got =
             peer.connection->read(reinterpret_cast<std::byte*>(piece), sizeof piece)) {
    peer.preamble.append(piece, got);
  }
  AddressLength length = 0;
  if (peer.preamble.size() < sizeof length) return false;
  std::memcpy(&length, peer.preamble.data(), sizeof length);
  if (peer.preamble.size() < sizeof length + length) return false;

  table_.connect(worker_.get(), rank, std::exchange(peer.preamble, {}).data() + sizeof length);
  while (Transfer* held = peer.receives.pop()) pass_receive(*held);
  while (Transfer* held = peer.sends.pop()) pass_send(*held);
  for (Early* each = peer.envelopes.find(kAnyEnvelope); each && listeners_; each = each->newer) {
    observer_->on_arrival(rank, each->tag);
  }
  return peer.connected = true;
}

void PluginTransport::pass_send(Transfer& transfer) {
  table_.send(worker_.get(), transfer.peer, fold(transfer.tag), transfer.data, transfer.size,
              transfer.expected, &transfer);
}

void PluginTransport::pass_receive(Transfer& transfer) {
  peers_[transfer.peer].envelopes.take(transfer.tag);
  table_.receive(worker_.get(), transfer.peer, fold(transfer.tag), transfer.size, &transfer);
}

void PluginTransport::send(Transfer& transfer) {
  const std::lock_guard lock(lock_);
  Peer& peer = dial(transfer.peer);
  peer.connected ? pass_send(transfer) : peer.sends.push(transfer);
}

void PluginTransport::receive(Transfer& transfer) {
  const std::lock_guard lock(lock_);
  Peer& peer = dial(transfer.peer);
  peer.connected ? pass_receive(transfer) : peer.receives.push(transfer);
}

bool PluginTransport::cancel(Transfer& transfer) {
  const std::lock_guard lock(lock_);
  Peer& peer = peers_[transfer.peer];
  if (!peer.connected) return peer.receives.remove(transfer);
  return table_.cancel(worker_.get(), transfer.peer, fold(transfer.tag), &transfer);
}

// Until the peer is connected, its envelopes may belong to the receives that are held.
std::optional<Arrival> PluginTransport::find(int rank, uint64_t tag) {
  const std::lock_guard lock(lock_);
  const Arrival* first = peers_[rank].connected ? peers_[rank].envelopes.find(tag) : nullptr;
  return first ? std::optional(*first) : std::nullopt;
}

void PluginTransport::listen(int peer, bool starts) {
  const std::lock_guard lock(lock_);
  dial(peer);
  listeners_ += starts ? 1 : -1;
}

bool PluginTransport::progress() {
  const std::lock_guard lock(lock_);
  driven_ = true;
  const bool connected = std::erase_if(connecting_, [this](int rank) { return connect(rank); });
  const bool moved = table_.progress(worker_.get()) || connected;
  if (moved) backoff_ = {};
  return moved;
}

void PluginTransport::add_poll_fds(std::vector<pollfd>& sockets) {
  std::unique_lock lock(lock_);
  for (const int rank : connecting_) peers_[rank].connection->add_poll_fds(sockets, true, false);
  const int events = table_.arm(worker_.get());
  lock.unlock();
  if (events >= 0) return sockets.push_back({events, POLLIN, 0});
  // A worker cannot be armed while it waits for room in a peer's queue, which may take long.
  std::this_thread::sleep_for(backoff_);
  backoff_ = std::clamp(2 * backoff_, kFastPoll, kMaxBackoff);
  notifier_.notify();
}

bool PluginTransport::is_disconnected(const Peer& peer) {
  std::byte nothing;
  peer.connection->read(&nothing, 1);
  return peer.connection->reach() == Reach::kDisconnected;
}

Reach PluginTransport::reach(int rank) const {
  const Peer& peer = peers_[rank];
  // A member that has closed this communicator still accepts the connection, but sends nothing.
  if (!peer.connected) {
    return peer.connection && peer.connection->reach() == Reach::kDisconnected
               ? Reach::kDisconnected
               : Reach::kUnknown;
  }
  const Seconds moment = now();
  if (moment > peer.connection_checked + kConnectionCheck) {
    peer.connection_checked = moment;
    if (is_disconnected(peer)) return Reach::kDisconnected;
    const std::lock_guard lock(lock_);
    if (const char* failure = table_.failure(worker_.get(), rank)) {
      peer.failed_since = std::min(peer.failed_since, moment);
      if (moment > peer.failed_since + kWarnAfter && !std::exchange(peer.warned, true)) {
        network_.log.warning("the connection to rank ", group_.naming.of(rank), " over ",
                             kNetworkPlugin, " has failed: ", failure);
      }
    }
  }
  return peer.failed_since < kForever ? Reach::kDisconnected : peer.connection->reach();
}

bool PluginTransport::wind_down() {
  std::set<int> lost;
  for (const MembershipEvent& event : node_.snapshot({0})) {
    if (event.kind == MembershipEvent::kLost) lost.insert(event.member);
  }
  const std::lock_guard lock(lock_);
  for (int rank = 0; rank < group_.size; ++rank) {
    const Peer& peer = peers_[rank];
    if (peer.connected && (lost.contains(group_.members[rank]) || is_disconnected(peer))) {
      table_.disconnect(worker_.get(), rank);
    }
  }
  while (!table_.flush(worker_.get())) {
    if (!table_.progress(worker_.get())) return false;
  }
  return true;
}

void PluginTransport::abandon() {
  const std::lock_guard lock(lock_);
  connecting_.clear();
  listeners_ = 0;
  table_.abandon(worker_.get());
}

}  // namespace commlib
