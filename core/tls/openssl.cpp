#include "tls/openssl.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <poll.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>

#include "base/error.h"
#include "base/fd.h"
#include "base/text.h"

namespace commlib {
namespace {

std::atomic<int> openssl_callers = 0;
std::atomic<bool> is_exiting = false;

// The wait has a limit, since a signal handler may call exit() from inside a call.
void stop_openssl_calls() {
  is_exiting = true;
  for (int waited = 0; openssl_callers && waited < 1000; ++waited) poll(nullptr, 0, 1);
}

#ifdef COMMLIB_STATIC_OPENSSL
// $OPENSSL_CONF is meant for the system's OpenSSL. The providers that it names link to that one.
constexpr uint64_t kInitOptions = OPENSSL_INIT_NO_ATEXIT | OPENSSL_INIT_NO_LOAD_CONFIG;
#else
// The program shares this OpenSSL, and may need its configuration.
constexpr uint64_t kInitOptions = OPENSSL_INIT_NO_ATEXIT;
#endif

// This runs as the library loads. So the handler runs after those of the program, which may still
// call us, and before OpenSSL's, if that was registered before we could prevent it.
[[maybe_unused]] const int exit_handler_installed = [] {
  OPENSSL_init_crypto(kInitOptions, nullptr);
  pthread_atfork(nullptr, nullptr, [] { openssl_callers = 0; });
  return std::atexit(stop_openssl_calls);
}();

}  // namespace

OSSL_LIB_CTX* openssl_context() {
  struct Context {
    OSSL_LIB_CTX* context;
    uint32_t generation;
    Context* inherited;  // never freed, since another thread of the parent may have been using it
  };
  static Context* current = nullptr;
  if (!current || current->generation != fork_generation()) {
    OSSL_LIB_CTX* const context = OSSL_LIB_CTX_new();
    require_openssl(context, "start OpenSSL");
    current = new Context{context, fork_generation(), current};
  }
  return current->context;
}

OpenSslCall::OpenSslCall() {
  ++openssl_callers;
  is_allowed_ = !is_exiting;
  // A thread's first use of the error queue takes a lock of the whole process.
  thread_local bool has_error_queue = false;
  if (is_allowed_ && !has_error_queue) {
    const std::lock_guard lock(fork_mutex());
    ERR_clear_error();
    has_error_queue = true;
  }
}

OpenSslCall::~OpenSslCall() { --openssl_callers; }

OpenSslSetup::OpenSslSetup() : lock_(fork_mutex()) {}

OpenSslSetup::~OpenSslSetup() {
  if (is_allowed()) ERR_clear_error();
}

void OpenSslSetup::require_allowed() const {
  if (!is_allowed()) throw Error{COMMLIB_FAILED, "the process is exiting"};
}

void require_openssl(bool has_succeeded, const char* action) {
  if (has_succeeded) return;
  char reason[256];
  ERR_error_string_n(ERR_peek_error(), reason, sizeof reason);
  ERR_clear_error();
  throw Error{COMMLIB_FAILED, cat("cannot ", action, ": OpenSSL says ", reason)};
}

}  // namespace commlib
