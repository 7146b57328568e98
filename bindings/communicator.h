#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "log.h"
#include "result.h"
#include "tensor.h"

namespace commlib::python {

// What one call holds on to until it is done. A program may have very many messages under way, and
// each keeps only this much.
struct Pending {
  Pending() {}
  virtual ~Pending() {
    if (request) commlib_request_free(request);
  }

  static void* operator new(size_t size);
  static void operator delete(void* memory);

  bool is_on_device() const { return device.is_valid(); }
  // The stream that the caller's framework is using now.
  void* stream() const { return is_on_device() ? stream_of(device) : COMMLIB_NO_STREAM; }
  // The call's return value. It releases the arguments, unless a device still uses them.
  virtual nb::object finish();
  // Nobody will ask for the return value.
  virtual void drop_result() {}
  void report_sender_in(commlib_options& options) {
    options.source = &source;
    options.received_tag = &tag;
  }

  commlib_request* request = nullptr;
  nb::object value;                       // to return, if it is an argument
  nb::object keeper;                      // of the tensors' memory
  nb::object device;                      // of the tensors, if it is not the host
  int32_t source = COMMLIB_ANY, tag = 0;  // of a receive, once they are known
  bool is_object = false;                 // it is a receive of one
  bool reported = false;                  // its outcome has reached the caller
};

// The same with all of the call's arguments, and its result.
struct PendingCall final : Pending {
  PendingCall() {}

  static void* operator new(size_t size);
  static void operator delete(void* memory);

  void borrow(nb::handle x, nb::handle out);
  const commlib_tensor* output() const { return in_place ? in.get() : out.get(); }
  // Once the arguments are borrowed: takes their device and its stream, if they have one.
  void find_device();
  nb::object finish() override;
  void drop_result() override { result.is_wanted = false; }

  Tensor in, out;
  bool in_place = false;
  nb::object variable;  // to assign the result to
  Result result;
  std::vector<int64_t> splits, out_splits, rows;
  commlib_options options = {sizeof options,
                             nullptr,
                             Result::allocate,
                             &result,
                             nullptr,
                             nullptr,
                             COMMLIB_NO_STREAM,
                             0,
                             0,
                             nullptr,
                             0,
                             nullptr,
                             0,
                             nullptr,
                             0,
                             0,
                             nullptr,
                             nullptr};
};

class Communicator {
 public:
  explicit Communicator(commlib_comm* comm) : comm_(comm), rank_(commlib_rank(comm)) {}
  Communicator(const Communicator&) = delete;
  ~Communicator();

  commlib_comm* get() const { return comm_; }
  int rank() const { return rank_; }
  int callers() const { return callers_; }
  void close();
  // Takes the place of a collective, to tell the other ranks of `reason`.
  void reject(const char* reason, bool wait);
  // Breaks the communicator on every rank.
  commlib_status abort(const char* reason);
  // Keeps the tensors of a request that nobody holds any more.
  void adopt(std::unique_ptr<Pending> orphan);
  // So that the framework has a finished call's memory back before it is asked for more.
  void sweep_devices() {
    if (!device_orphans_.pending.empty()) sweep(device_orphans_);
  }
  // Raises a call's failure.
  void check(commlib_status status) {
    if (status >= COMMLIB_PEER_LOST && status <= COMMLIB_FAILED) has_raised_break_ = true;
    python::check(status);
  }
  // Returns the call's value, as Request.wait does.
  nb::object wait(Pending& pending, double limit);
  // The timeout of the calls that this thread makes, or zero for the communicator's own.
  double call_timeout() const;
  void set_call_timeout(nb::handle timeout);
  // Whether the calls that this thread makes have commlib_options.is_private.
  bool is_private() const {
    return !private_threads_.empty() && private_threads_.contains(PyThread_get_thread_ident());
  }
  void set_private(bool is_private);
  // Applies those two to a call that is about to be made.
  void prepare(commlib_options& options) {
    options.timeout = call_timeout();
    options.is_private |= is_private();
    sweep_devices();
  }
  // See commlib_await_device.
  void await_device(nb::handle timeout);

  template <class Body>
  commlib_status without_gil(Body body) {
    // Once closed nothing waits, and a daemon thread might never get the GIL back.
    if (closed_) return body();
    ++callers_;
    PyThreadState* thread = PyEval_SaveThread();
    const commlib_status status = body();
    PyEval_RestoreThread(thread);
    flush_log();
    --callers_;
    return status;
  }

  // The same, but a call that need not wait keeps the GIL. Giving it up would cost a fifth of a
  // small collective, and milliseconds if another thread took it.
  template <class Body>
  commlib_status without_gil_if_slow(commlib_options& options, Body body) {
    PyThreadState* thread = nullptr;
    options.waiting_context = &thread;
    options.before_waiting = [](void* to) {
      *static_cast<PyThreadState**>(to) = PyEval_SaveThread();
    };
    ++callers_;
    const commlib_status status = body();
    if (thread) {
      PyEval_RestoreThread(thread);
      flush_log();
    }
    --callers_;
    return status;
  }

 private:
  struct Orphans {
    std::vector<std::unique_ptr<Pending>> pending;
    size_t swept_to = 0;  // how many the last sweep left
  };

  // Releases those that are done.
  void sweep(Orphans& orphans);

  commlib_comm* const comm_;
  const int rank_;
  int callers_ = 0;
  bool closed_ = false, has_raised_break_ = false;
  Orphans host_orphans_, device_orphans_;  // apart, since the latter are swept at every call
  std::map<unsigned long, double> call_timeouts_;  // by thread
  std::set<unsigned long> private_threads_;
};

}  // namespace commlib::python
