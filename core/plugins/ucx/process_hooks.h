// UCX changes the whole process when it loads: it handles signals, widens ptrace rights and prints
// to stdout. These undo that, except where a UCX_* variable asks for it.
#pragma once

#include <ucs/type/status.h>

#include <csignal>
#include <cstdint>
#include <string>

#include "commlib/plugin_transport.h"

namespace commlib::ucx {

// Once, after UCX is loaded.
void undo_process_hooks();

// The core's log.
struct Log {
  decltype(commlib_network_config::log) write;
  const void* context;

  void operator()(int32_t level, const std::string& message) const {
    write(context, level, message.c_str());
  }
};

// While one exists, UCX's warnings and errors on this thread go to `log`, at `level`.
// Other users of UCX in the process, such as MPI, are not affected.
class LogCapture {
 public:
  LogCapture(const Log& log, int32_t level) : log_(log), level_(level), outer_(current_) {
    current_ = this;
  }
  LogCapture(const LogCapture&) = delete;
  ~LogCapture() { current_ = outer_; }

  // Returns whether this thread has a LogCapture.
  static bool forward(bool is_error, const char* message);
  // The status in words, with the first captured error: that is where UCX names the cause.
  static std::string explain(ucs_status_t status);

 private:
  static inline thread_local LogCapture* current_ = nullptr;

  const Log& log_;
  const int32_t level_;
  LogCapture* const outer_;
  std::string first_error_;
};

// Threads that UCX starts while one lives get no signals, which keep reaching the program's own.
class SignalsBlocked {
 public:
  SignalsBlocked();
  SignalsBlocked(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

}  // namespace commlib::ucx
