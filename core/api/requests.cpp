// Waiting for non-blocking calls, and cancelling them.
#include "api/handles.h"
#include "base/text.h"

namespace commlib {
namespace {

Engine& engine_of(const commlib_request* request) {
  if (!request) throw Error{COMMLIB_BAD_VALUE, "the request is NULL"};
  return usable(request->communicator).engine();
}

}  // namespace

void await(commlib_request& request, Seconds limit, void* stream) {
  Operation& operation = request;
  const Engine::Goal& goal = stream == COMMLIB_NO_STREAM ? operation.done : operation.issued;
  if (!goal) engine_of(&request).wait(operation, goal, limit);
  if (operation.done && operation.error.status == COMMLIB_CANCELLED) {
    throw Error{COMMLIB_CANCELLED, operation.title() + " was cancelled, and took no message"};
  }
  if (operation.done && operation.error) throw operation.error;
  if (operation.device) operation.device->hand_over(stream, operation.options);
}

}  // namespace commlib

using namespace commlib;

commlib_status commlib_wait_on(commlib_request* request, double timeout, void* stream) {
  return guarded([&] {
    if (!request) throw Error{COMMLIB_BAD_VALUE, "the request is NULL"};
    await(*request, timeout >= 0 ? timeout : kForever, stream);
  });
}

commlib_status commlib_wait(commlib_request* request, double timeout) {
  return commlib_wait_on(request, timeout, request ? request->options.stream : nullptr);
}

commlib_status commlib_wait_any(commlib_request* const* requests, size_t count, double timeout,
                                size_t* index) {
  return guarded([&] {
    if (!requests || !index) throw Error{COMMLIB_BAD_VALUE, "requests and index must not be NULL"};
    commlib_request* first = nullptr;
    for (commlib_request* each : std::span(requests, count)) {
      if (!first) first = each;
      if (each && each->communicator != first->communicator) {
        throw Error{COMMLIB_BAD_VALUE, "the requests must be of one communicator"};
      }
    }
    if (!first) throw Error{COMMLIB_BAD_VALUE, "there is no request to wait for"};
    const auto find_done = [&] {
      const commlib_request* found = nullptr;
      for (size_t i = 0; i < count; ++i) {
        const commlib_request* each = requests[i];
        if (!each || !each->done || (found && found->end_order <= each->end_order)) continue;
        found = each;
        *index = i;
      }
      return found != nullptr;
    };
    if (find_done()) return;
    engine_of(first).wait_until(*first, std::ref(find_done), timeout >= 0 ? timeout : kForever);
  });
}

commlib_status commlib_cancel(commlib_request* request, int* cancelled) {
  return guarded([&] {
    Engine& engine = engine_of(request);
    if (request->kind != Kind::kRecv) {
      throw Error{COMMLIB_BAD_VALUE, cat("only a receive can be cancelled, not ", request->name())};
    }
    engine.cancel(*request);
    if (cancelled) *cancelled = request->error.status == COMMLIB_CANCELLED;
  });
}

commlib_status commlib_watch(commlib_request* request, void (*on_end)(void*), void* context) {
  return guarded([&] {
    if (!on_end) throw Error{COMMLIB_BAD_VALUE, "on_end must not be NULL"};
    engine_of(request).watch(*request, {on_end, context});
  });
}

commlib_status commlib_unwatch(commlib_request* request, void* context) {
  return guarded([&] { engine_of(request).unwatch(*request, context); });
}

int commlib_done(const commlib_request* request) {
  const Operation& operation = *request;
  return operation.done && (!operation.error || !operation.device || operation.device->is_idle());
}

void commlib_request_free(commlib_request* request) {
  if (!request || request->communicator->is_inherited()) return;
  const std::shared_ptr<Communicator> communicator = std::move(request->communicator);
  const PostedOperation::Owner released(request);
}
