#include "worker.h"

#include <sched.h>

#include <chrono>
#include <utility>

namespace commlib::ucx {
namespace {

// Closing by force needs no peer, and takes microseconds. This only bounds what never ends.
constexpr std::chrono::milliseconds kProgressLimit{100};

template <class Callback>
ucp_request_param_t calling(Callback callback, void* argument) {
  ucp_request_param_t params = {};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  params.cb.send = callback;
  params.user_data = argument;
  return params;
}

}  // namespace

Worker::Worker(const Network& network, int peers) : peers_(peers) {
  const SignalsBlocked blocked;
  ucp_worker_params_t params = {};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  check(ucp_worker_create(network.context(), &params, &handle_), "make a worker");
  try {
    check(ucp_worker_get_efd(handle_, &events_), "give a descriptor to sleep on");
    ucp_worker_attr_t attributes = {};
    attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
    check(ucp_worker_query(handle_, &attributes), "tell its address");
    address_.assign(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
    ucp_worker_release_address(handle_, attributes.address);
  } catch (...) {
    destroy();
    throw;
  }
}

void Worker::note_failure(void* peer, ucp_ep_h, ucs_status_t status) {
  std::string& failure = static_cast<Peer*>(peer)->failure;
  if (failure.empty()) failure = LogCapture::explain(status);
}

void Worker::connect(int peer, const void* address) {
  ucp_ep_params_t params = {};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = static_cast<const ucp_address_t*>(address);
  // Not to detect a failed rank, which takes UCX tens of seconds. In the other mode it refuses to
  // close an endpoint by force, and aborts the process when a transfer fails.
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {note_failure, &peers_[peer]};
  const ucs_status_t status = ucp_ep_create(handle_, &params, &peers_[peer].endpoint);
  if (status == UCS_OK) return;
  peers_[peer].endpoint = nullptr;
  fail(peer, status);
}

int Worker::arm() { return handle_ && ucp_worker_arm(handle_) == UCS_OK ? events_ : -1; }

bool Worker::flush() {
  bool all = true;
  for (Peer& peer : peers_) {
    if (!peer.endpoint || !peer.failure.empty()) continue;
    if (!std::exchange(peer.flush_started, true)) {
      const auto on_flushed = [](void* request, ucs_status_t, void* flushed) {
        *static_cast<bool*>(flushed) = true;
        ucp_request_free(request);
      };
      const ucp_request_param_t params = calling(on_flushed, &peer.flushed);
      if (!UCS_PTR_IS_PTR(ucp_ep_flush_nbx(peer.endpoint, &params))) peer.flushed = true;
    }
    all &= peer.flushed;
  }
  return all;
}

void Worker::disconnect(int peer) {
  const ucp_ep_h endpoint = std::exchange(peers_[peer].endpoint, nullptr);
  if (!endpoint) return;
  fail(peer, UCS_ERR_CANCELED);
  const auto on_closed = [](void* request, ucs_status_t, void* closing) {
    --*static_cast<int*>(closing);
    ucp_request_free(request);
  };
  ucp_request_param_t params = calling(on_closed, &closing_);
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  if (UCS_PTR_IS_PTR(ucp_ep_close_nbx(endpoint, &params))) ++closing_;
}

bool Worker::progress_until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kProgressLimit;
  while (!condition() && std::chrono::steady_clock::now() < deadline) {
    if (!progress()) sched_yield();
  }
  return condition();
}

void Worker::destroy() {
  if (!handle_) return;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) disconnect(peer);
  progress_until([this] { return closing_ == 0; });
  ucp_worker_destroy(std::exchange(handle_, nullptr));
}

}  // namespace commlib::ucx
