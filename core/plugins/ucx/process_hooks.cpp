#include "process_hooks.h"

#include <dlfcn.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace commlib::ucx {
namespace {

const void* library_of(void* code) {
  Dl_info info = {};
  return dladdr(code, &info) ? info.dli_fbase : nullptr;
}

// Puts back the handler that libucs replaced as it was loaded.
void restore_handler(int signal) {
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  // The program may have set its own since, if something else loaded UCX first.
  if (library_of(reinterpret_cast<void*>(action.sa_handler)) ==
      library_of(reinterpret_cast<void*>(&ucs_debug_disable_signal))) {
    ucs_debug_disable_signal(signal);
  }
}

ucs_log_func_rc_t on_message(const char*, unsigned, const char*, ucs_log_level_t level,
                             const ucs_log_component_config_t*, const char* format,
                             va_list arguments) {
  if (level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN) return UCS_LOG_FUNC_RC_CONTINUE;
  char message[1024];
  std::vsnprintf(message, sizeof message, format, arguments);
  static const bool wanted = std::getenv("UCX_LOG_LEVEL") || std::getenv("UCX_LOG_FILE");
  const bool captured = LogCapture::forward(level == UCS_LOG_LEVEL_ERROR, message);
  return captured && !wanted ? UCS_LOG_FUNC_RC_STOP : UCS_LOG_FUNC_RC_CONTINUE;
}

}  // namespace

void undo_process_hooks() {
  // UCX would answer a hang-up by turning on its debug log, and the rank would live on.
  if (!std::getenv("UCX_DEBUG_SIGNO")) restore_handler(SIGHUP);
  if (!std::getenv("UCX_HANDLE_ERRORS") && !std::getenv("UCX_ERROR_SIGNALS")) {
    for (const int signal : {SIGILL, SIGSEGV, SIGBUS, SIGFPE}) restore_handler(signal);
  }
  // As it loads, the module for cross-memory attach lets any process of the user trace this one.
  // It would not be used: a peer could go on reading a buffer that we have given back.
  if (!std::getenv("UCX_MODULES")) ucs_global_opts_set_value("MODULES", "^cma");
  ucs_log_push_handler(on_message);
}

bool LogCapture::forward(bool is_error, const char* message) {
  if (!current_) return false;
  if (is_error && current_->first_error_.empty()) current_->first_error_ = message;
  // UCX logs this about our own settings for a transport that is not in use.
  const bool ours = std::string_view(message).starts_with("invalid configuration");
  // An error that matters comes back through explain().
  current_->log_(is_error || ours ? COMMLIB_LOG_DEBUG : current_->level_,
                 std::string("UCX: ") + message);
  return true;
}

std::string LogCapture::explain(ucs_status_t status) {
  const std::string words = ucs_status_string(status);
  if (!current_ || current_->first_error_.empty()) return words;
  return words + " (" + current_->first_error_ + ")";
}

SignalsBlocked::SignalsBlocked() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before_);
}

}  // namespace commlib::ucx
