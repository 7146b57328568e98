#include "messenger.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace commlib::ucx {
namespace {

// A UCP tag holds, from the top: the sender's rank, these marks, and the core's tag.
constexpr uint64_t kCharged = uint64_t{1} << COMMLIB_TAG_BITS;
constexpr uint64_t kOffer = kCharged << 1;
constexpr uint64_t kAccepted = kCharged << 2;  // the data of an offer
constexpr int kRankShift = COMMLIB_TAG_BITS + 3;
constexpr uint64_t kMatched = ~(kCharged | kOffer);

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

}  // namespace

Messenger::Messenger(const Network& network, const commlib_worker_config& config)
    : log_(network.log()),
      rank_(config.rank),
      window_(config.window),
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

Messenger::Transfer& Messenger::begin(const Transfer& transfer) {
  ++unfinished_;
  if (spare_.empty()) return transfers_.emplace_back(transfer);
  Transfer& reused = *spare_.back();
  spare_.pop_back();
  return reused = transfer;
}

void Messenger::finish(Transfer& transfer) {
  *std::exchange(transfer.done, nullptr) = true;
  --unfinished_;
  spare_.push_back(&transfer);
}

void Messenger::send(int peer, uint64_t tag, const void* data, size_t size, bool expected,
                     bool* done) {
  Transfer& transfer = begin({this, peer, tag, const_cast<void*>(data), size, nullptr, done});
  Account& account = accounts_[peer];
  const size_t cost = size + kOverhead;
  if (expected) {
    const bool synchronous = (account.unseen += cost) > window_;
    if (synchronous) account.unseen = 0;
    return post_send(transfer, 0, synchronous);
  }
  if (cost > account.credit) progress();  // credit may be waiting
  if (const auto held = account.held.find(tag); held != account.held.end()) {
    return held->second.push_back(&transfer);
  }
  if (!charge_or_offer(transfer)) account.held.try_emplace(tag);
}

// Returns whether there was credit.
bool Messenger::charge_or_offer(Transfer& transfer) {
  size_t& credit = accounts_[transfer.peer].credit;
  const bool charged = transfer.size + kOverhead <= credit;
  if (charged) credit -= transfer.size + kOverhead;
  transfer.offering = !charged;
  post_send(transfer, charged ? kCharged : kOffer, !charged);
  return charged;
}

void Messenger::send_accepted(Transfer& transfer) {
  auto& held = accounts_[transfer.peer].held;
  const auto behind = held.find(transfer.tag);
  post_send(transfer, kAccepted, false);
  for (std::deque<Transfer*>& sends = behind->second; !sends.empty();) {
    Transfer& next = *sends.front();
    sends.pop_front();
    if (!charge_or_offer(next)) return;
  }
  held.erase(behind);
}

void Messenger::receive(int peer, uint64_t tag, void* data, size_t* size, bool* done) {
  post_receive(begin({this, peer, tag, data, *size, size, done}), 0);
  if (owes_follow_up()) follow_up();
}

bool Messenger::has_message(int peer, uint64_t tag) {
  ucp_tag_recv_info_t message;
  return ucp_tag_probe_nb(worker_.handle(), uint64_t(peer) << kRankShift | tag, kMatched, 0,
                          &message);
}

void Messenger::post_send(Transfer& transfer, uint64_t marks, bool synchronous) {
  const ucp_ep_h endpoint = worker_.endpoint(transfer.peer);
  if (!endpoint) return;
  ucp_request_param_t params = request_for(&transfer);
  params.cb.send = [](void* request, ucs_status_t status, void* sent) {
    ucp_request_free(request);
    static_cast<Transfer*>(sent)->owner->on_sent(*static_cast<Transfer*>(sent), status);
  };
  transfer.in_flight = true;
  const ucs_status_ptr_t request = (synchronous ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(
      endpoint, transfer.data, transfer.offering ? 0 : transfer.size,
      uint64_t(rank_) << kRankShift | marks | transfer.tag, &params);
  if (!request) return on_sent(transfer, UCS_OK);
  track(transfer, request);
}

void Messenger::post_receive(Transfer& transfer, uint64_t marks) {
  ucp_request_param_t params = request_for(&transfer);
  // The callback is the one way in which every version of UCX tells what has come.
  params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
  params.cb.recv = [](void* request, ucs_status_t status, const ucp_tag_recv_info_t* message,
                      void* posted) {
    auto& received = *static_cast<Transfer*>(posted);
    received.owner->on_received(received, status, message);
    ucp_request_free(request);
  };
  transfer.in_flight = true;
  const uint64_t tag = uint64_t(transfer.peer) << kRankShift | marks | transfer.tag;
  track(transfer,
        ucp_tag_recv_nbx(worker_.handle(), transfer.data, transfer.size, tag, kMatched, &params));
}

// The callback may have run by now.
void Messenger::track(Transfer& transfer, ucs_status_ptr_t request) {
  transfer.request = request;
  if (UCS_PTR_IS_ERR(request)) on_released(transfer, UCS_PTR_STATUS(request));
}

// UCX has released the transfer. Returns whether it goes on.
bool Messenger::on_released(Transfer& transfer, ucs_status_t status) {
  transfer.in_flight = false;
  if (!transfer.done) return false;
  if (status != UCS_OK) worker_.fail(transfer.peer, status);
  return status == UCS_OK;
}

void Messenger::on_sent(Transfer& transfer, ucs_status_t status) {
  if (!on_released(transfer, status)) return;
  if (std::exchange(transfer.offering, false)) return accepted_.push_back(&transfer);
  finish(transfer);
}

void Messenger::on_received(Transfer& transfer, ucs_status_t status,
                            const ucp_tag_recv_info_t* message) {
  if (!on_released(transfer, status)) return;
  if (message->sender_tag & kOffer) {
    creditors_.push_back(transfer.peer);  // it can use whatever there is
    return accepted_.push_back(&transfer);
  }
  if (message->sender_tag & kCharged) {
    size_t& owed = accounts_[transfer.peer].owed;
    owed += message->length + kOverhead;
    if (owed >= window_ / 2) creditors_.push_back(transfer.peer);
  }
  *transfer.received = message->length;
  finish(transfer);
}

// A tag has one offer out at a time, so its data needs no ticket.
void Messenger::follow_up() {
  // Posting may add to either list.
  for (size_t i = 0; i < accepted_.size(); ++i) {
    Transfer& transfer = *accepted_[i];
    transfer.received ? post_receive(transfer, kAccepted) : send_accepted(transfer);
  }
  accepted_.clear();
  for (size_t i = 0; i < creditors_.size(); ++i) repay(creditors_[i]);
  creditors_.clear();
}

void Messenger::repay(int peer) {
  if (!accounts_[peer].owed || !worker_.endpoint(peer)) return;
  Repayment& paid = accounts_[peer].repayment;
  paid = {uint64_t(rank_), paid.total + std::exchange(accounts_[peer].owed, 0)};
  const ucp_request_param_t params = {};
  const ucs_status_ptr_t request = ucp_am_send_nbx(worker_.endpoint(peer), kCreditMessage, &paid,
                                                   sizeof paid, nullptr, 0, &params);
  if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);  // it goes on
}

bool Messenger::progress() {
  const bool moved = worker_.progress();
  if (owes_follow_up()) follow_up();
  return moved;
}

// In steps of growing force, because a communicator that is only closing still owes its peers
// what it has sent.
void Messenger::abandon() {
  const auto holds_memory = [](const Transfer& each) { return each.in_flight && !each.offering; };
  const auto all_released = [&] { return std::ranges::none_of(transfers_, holds_memory); };
  accepted_.clear();
  unfinished_ = 0;
  for (Transfer& transfer : transfers_) transfer.done = nullptr;
  if (!worker_.handle()) return;
  for (const Transfer& transfer : transfers_) {
    if (transfer.in_flight && transfer.received) {
      ucp_request_cancel(worker_.handle(), transfer.request);
    }
  }
  for (const Transfer& transfer : transfers_) {
    if (holds_memory(transfer)) worker_.disconnect(transfer.peer);
  }
  // A receive that has had some of its fragments belongs to no endpoint, and cannot be cancelled.
  if (!worker_.progress_until(all_released)) worker_.destroy();
}

}  // namespace commlib::ucx
