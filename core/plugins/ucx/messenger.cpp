#include "messenger.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace commlib::ucx {
namespace {

// A UCP tag holds, from the top: the sender's rank, a kind, and the core's tag or a ticket.
constexpr uint64_t kCoreTag = (uint64_t{1} << COMMLIB_TAG_BITS) - 1;
constexpr int kRankShift = COMMLIB_TAG_BITS + 3;
enum Kind : uint64_t {
  kExpected = 0,
  kCharged = uint64_t{1} << COMMLIB_TAG_BITS,
  kOffered = uint64_t{2} << COMMLIB_TAG_BITS,
  kAcceptance = uint64_t{3} << COMMLIB_TAG_BITS,  // with a ticket
  kAccepted = uint64_t{4} << COMMLIB_TAG_BITS,    // likewise: the data of an offer
  kAnyKind = uint64_t{7} << COMMLIB_TAG_BITS,
};

uint64_t with_rank(int rank, uint64_t tag) { return uint64_t(rank) << kRankShift | tag; }

// Each send that UCX cannot make at once holds a request of some hundred bytes.
constexpr int kMostQueued = 64;
// Charged for each message. However small, a waiting one may hold a whole buffer of UCX's.
constexpr size_t kOverhead = 512;
// The active message whose header is a Repayment.
constexpr unsigned kCreditMessage = 0;

ucp_request_param_t request_for(void* transfer) {
  ucp_request_param_t params;
  // Naming the memory's type spares UCX a look-up, and a call into CUDA.
  params.op_attr_mask =
      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.user_data = transfer;
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  return params;
}

// These two keep a circular list by its last item, which is null if it is empty.
template <class T>
void push(T*& last, T& item) {
  item.next = last ? std::exchange(last->next, &item) : &item;
  last = &item;
}

template <class T>
T& pop(T*& last) {
  T& first = *last->next;
  last->next = first.next;
  if (&first == last) last = nullptr;
  return first;
}

}  // namespace

Messenger::Messenger(const Network& network, const commlib_worker_config& config)
    : log_(network.log()),
      config_(config),
      accounts_(config.size, {config.window}),
      worker_(network, config.size) {
  if (config.size > 1 << (64 - kRankShift)) throw std::runtime_error("too many ranks for UCX tags");
  ucp_am_handler_param_t handler = {};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                       UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kCreditMessage;
  handler.arg = this;
  handler.cb = [](void* self, const void* header, size_t size, void*, size_t,
                  const ucp_am_recv_param_t*) {
    Messenger& me = *static_cast<Messenger*>(self);
    Repayment paid = {};
    if (size == sizeof paid) std::memcpy(&paid, header, size);
    if (paid.from < me.accounts_.size() && paid.total > me.accounts_[paid.from].repaid) {
      Account& account = me.accounts_[paid.from];
      account.credit += paid.total - std::exchange(account.repaid, paid.total);
    }
    return UCS_OK;
  };
  check(ucp_worker_set_am_recv_handler(worker_.handle(), &handler), "take active messages");
}

Messenger::Entry& Messenger::add(const Entry& entry) {
  if (!spare_) return entries_.emplace_back(entry);
  return *std::exchange(spare_, spare_->next) = entry;
}

void Messenger::recycle(Entry& entry) { entry.next = std::exchange(spare_, &entry); }

void Messenger::finish(Entry& entry) {
  config_.finish(entry.transfer, entry.size);
  --unfinished_;
  recycle(entry);
}

// The first entry that `entry` matches. If there is none, `entry` waits for one.
Messenger::Entry* Messenger::take_partner(uint64_t key, Entry& entry) {
  auto place = unmatched_.find(key);
  if (place == unmatched_.end() && spare_node_) {
    spare_node_.key() = key;
    place = unmatched_.insert(std::move(spare_node_)).position;
  } else if (place == unmatched_.end()) {
    place = unmatched_.try_emplace(key).first;
  }
  Entry*& last = place->second;
  if (!last || last->has_arrived() == entry.has_arrived()) {
    push(last, entry);
    return nullptr;
  }
  Entry& partner = pop(last);
  if (!last) spare_node_ = unmatched_.extract(place);
  return &partner;
}

void Messenger::send(int peer, uint64_t tag, const void* data, size_t size, bool expected,
                     void* transfer) {
  ++unfinished_;
  // Credit may be waiting.
  if (!expected && size + kOverhead > accounts_[peer].credit) progress();
  dispatch_in_order(add({this, transfer, const_cast<void*>(data), size, tag, peer,
                         expected ? Role::kExpectedSend : Role::kSend}));
}

void Messenger::receive(int peer, uint64_t tag, size_t most, void* transfer) {
  ++unfinished_;
  Entry& entry = add({this, transfer, nullptr, most, tag, peer, Role::kReceive});
  if (Entry* arrival = take_partner(with_rank(peer, tag), entry)) match(entry, *arrival);
}

bool Messenger::cancel(int peer, uint64_t tag, void* transfer) {
  const auto place = unmatched_.find(with_rank(peer, tag));
  if (place == unmatched_.end()) return false;
  Entry*& last = place->second;
  Entry* before = last;
  while (before->next->transfer != transfer) {
    if ((before = before->next) == last) return false;
  }
  const bool is_last = before->next == last;
  recycle(pop(before));
  if (is_last && !(last = before)) unmatched_.erase(place);
  --unfinished_;
  return true;
}

void Messenger::on_arrival(ucp_tag_message_h message, const ucp_tag_recv_info_t& info) {
  const uint64_t rank = info.sender_tag >> kRankShift, kind = info.sender_tag & kAnyKind;
  if (kind == kOffered || kind == kAcceptance || rank >= accounts_.size()) {
    // Left with UCX, even an empty message would hold a whole buffer.
    const ucp_request_param_t params = {};
    const ucs_status_ptr_t request =
        ucp_tag_msg_recv_nbx(worker_.handle(), nullptr, 0, message, &params);
    if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
    if (rank >= accounts_.size()) return;
  }
  const int peer = static_cast<int>(rank);
  Entry& arrival =
      add({this, nullptr, message, info.length, 0, peer, Role::kMessage, kind == kCharged});
  if (kind == kOffered) {
    arrival.role = Role::kOffer;
    arrival.tag = ++accounts_[peer].offers_seen & kCoreTag;
  }
  const bool has_ticket = kind >= kAcceptance;
  Entry* partner =
      take_partner(has_ticket ? info.sender_tag : info.sender_tag & ~kAnyKind, arrival);
  if (!partner) {
    if (!has_ticket) config_.announce(config_.context, peer, info.sender_tag & kCoreTag);
  } else if (kind == kAcceptance) {
    recycle(arrival);
    partner->role = Role::kAcceptedSend;
    partner->tag = info.sender_tag & kCoreTag;
    dispatch_in_order(*partner);
  } else {
    match(*partner, arrival);
  }
}

void Messenger::match(Entry& receive, Entry& arrival) {
  const Entry arrived = arrival;
  recycle(arrival);
  if (arrived.role == Role::kOffer) {
    repay(arrived.peer);  // it can use whatever there is
    receive.role = Role::kAcceptance;
    receive.tag = arrived.tag;
    return dispatch_in_order(receive);
  }
  post_receive(receive, static_cast<ucp_tag_message_h>(arrived.data), arrived.size);
  if (!arrived.is_charged) return;
  size_t& owed = accounts_[arrived.peer].owed;
  if ((owed += arrived.size + kOverhead) >= config_.window / 2) repay(arrived.peer);
}

void Messenger::dispatch_in_order(Entry& entry) {
  Account& account = accounts_[entry.peer];
  if (!account.backlog && account.queued < kMostQueued) return dispatch(entry);
  if (!account.backlog) backlogged_.push_back(entry.peer);
  push(account.backlog, entry);
}

bool Messenger::dispatch_backlogs() {
  bool moved = false;
  std::erase_if(backlogged_, [&](int peer) {
    Account& account = accounts_[peer];
    for (; account.backlog && account.queued < kMostQueued; moved = true) {
      dispatch(pop(account.backlog));
    }
    return !account.backlog;
  });
  return moved;
}

// Sends a message, its offer, or the acceptance of one.
void Messenger::dispatch(Entry& entry) {
  Account& account = accounts_[entry.peer];
  const size_t cost = entry.size + kOverhead;
  const auto await = [&](uint64_t tag) { push(unmatched_[with_rank(entry.peer, tag)], entry); };
  if (entry.role == Role::kAcceptance) {
    await(kAccepted | entry.tag);
    post_notice(entry.peer, kAcceptance | entry.tag);
  } else if (entry.role == Role::kAcceptedSend) {
    post_send(entry, kAccepted | entry.tag, false);
  } else if (entry.role == Role::kExpectedSend) {
    const bool synchronous = (account.unseen += cost) > config_.window;
    if (synchronous) account.unseen = 0;
    post_send(entry, kExpected | entry.tag, synchronous);
  } else if (cost <= account.credit) {
    account.credit -= cost;
    post_send(entry, kCharged | entry.tag, false);
  } else {
    await(kAcceptance | (++account.offers_made & kCoreTag));
    post_notice(entry.peer, kOffered | entry.tag);
  }
}

void Messenger::post_notice(int peer, uint64_t tag) {
  const ucp_ep_h endpoint = worker_.endpoint(peer);
  if (!endpoint) return;
  ucp_request_param_t params = request_for(&accounts_[peer]);
  // If it fails later, the endpoint's handler is told.
  params.cb.send = [](void* request, ucs_status_t, void* account) {
    ucp_request_free(request);
    --static_cast<Account*>(account)->queued;
  };
  const ucs_status_ptr_t request =
      ucp_tag_send_nbx(endpoint, nullptr, 0, with_rank(config_.rank, tag), &params);
  if (UCS_PTR_IS_ERR(request)) worker_.fail(peer, UCS_PTR_STATUS(request));
  if (UCS_PTR_IS_PTR(request)) ++accounts_[peer].queued;
}

void Messenger::post_send(Entry& entry, uint64_t tag, bool synchronous) {
  const ucp_ep_h endpoint = worker_.endpoint(entry.peer);
  if (!endpoint) return;
  ucp_request_param_t params = request_for(&entry);
  params.cb.send = [](void* request, ucs_status_t status, void* sent) {
    ucp_request_free(request);
    static_cast<Entry*>(sent)->owner->on_released(*static_cast<Entry*>(sent), status);
  };
  entry.in_flight = true;
  if (entry.role == Role::kAcceptedSend) ++accounts_[entry.peer].queued;
  const ucs_status_ptr_t request = (synchronous ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(
      endpoint, entry.data, entry.size, with_rank(config_.rank, tag), &params);
  if (!UCS_PTR_IS_PTR(request)) on_released(entry, UCS_PTR_STATUS(request));
}

void Messenger::post_receive(Entry& entry, ucp_tag_message_h message, size_t size) {
  ucp_request_param_t params = request_for(&entry);
  // Versions of UCX differ in how else they report a receive that completes at once.
  params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
  params.cb.recv = [](void* request, ucs_status_t status, const ucp_tag_recv_info_t*,
                      void* posted) {
    static_cast<Entry*>(posted)->owner->on_released(*static_cast<Entry*>(posted), status);
    ucp_request_free(request);
  };
  entry.size = std::min(entry.size, size);  // UCX reports a longer message as truncated
  entry.in_flight = true;
  const ucs_status_ptr_t request =
      ucp_tag_msg_recv_nbx(worker_.handle(), config_.make_room(entry.transfer, entry.size),
                           entry.size, message, &params);
  if (UCS_PTR_IS_ERR(request)) on_released(entry, UCS_PTR_STATUS(request));
}

// UCX no longer holds the entry's memory. This runs inside UCX, and must not call it.
void Messenger::on_released(Entry& entry, ucs_status_t status) {
  entry.in_flight = false;
  if (entry.role == Role::kAcceptedSend) --accounts_[entry.peer].queued;
  if (is_abandoned_) return;
  status == UCS_OK ? finish(entry) : worker_.fail(entry.peer, status);
}

void Messenger::repay(int peer) {
  if (!accounts_[peer].owed || !worker_.endpoint(peer)) return;
  Repayment& paid = accounts_[peer].repayment;
  paid = {uint64_t(config_.rank), paid.total + std::exchange(accounts_[peer].owed, 0)};
  const ucp_request_param_t params = {};
  const ucs_status_ptr_t request = ucp_am_send_nbx(worker_.endpoint(peer), kCreditMessage, &paid,
                                                   sizeof paid, nullptr, 0, &params);
  if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);  // it goes on
}

bool Messenger::progress() {
  bool moved = worker_.progress();
  if (is_abandoned_) return moved;
  // Every message matches an empty mask, so UCX gives its oldest with no search.
  ucp_tag_recv_info_t info;
  while (const ucp_tag_message_h message = ucp_tag_probe_nb(worker_.handle(), 0, 0, 1, &info)) {
    on_arrival(message, info);
    moved = true;
  }
  return (!backlogged_.empty() && dispatch_backlogs()) || moved;
}

// In steps of growing force, because a communicator that is only closing still owes its peers
// what it has sent.
void Messenger::abandon() {
  is_abandoned_ = true;
  unfinished_ = 0;
  if (!worker_.handle()) return;
  for (const Entry& entry : entries_) {
    if (entry.in_flight) worker_.disconnect(entry.peer);
  }
  // A receive that has had some of its fragments belongs to no endpoint, and cannot be cancelled.
  const auto all_released = [&] { return std::ranges::none_of(entries_, &Entry::in_flight); };
  if (!worker_.progress_until(all_released)) worker_.destroy();
}

}  // namespace commlib::ucx
