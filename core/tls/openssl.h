// What every use of OpenSSL needs: a library context, and safety from fork() and exit().
#pragma once

#include <openssl/types.h>

#include <memory>
#include <mutex>

namespace commlib {

// A context of our own, which the site's openssl.cnf and the program's providers do not change. A
// forked child gets a new one. The caller holds an OpenSslSetup.
OSSL_LIB_CTX* openssl_context();

// Held around each use of OpenSSL. OpenSSL may free its tables as the process exits, while our
// threads still run. So exit() waits for the holders, and later ones must not call OpenSSL.
class OpenSslCall {
 public:
  OpenSslCall();
  OpenSslCall(const OpenSslCall&) = delete;
  ~OpenSslCall();

  bool is_allowed() const { return is_allowed_; }

 private:
  bool is_allowed_;
};

// For all but the encryption of records. These calls take OpenSSL's locks, which a forked child
// must not find held. It leaves this thread's error queue empty, as Python's ssl expects it.
class OpenSslSetup {
 public:
  OpenSslSetup();
  ~OpenSslSetup();

  bool is_allowed() const { return call_.is_allowed(); }
  // Throws unless it is allowed.
  void require_allowed() const;

 private:
  OpenSslCall call_;
  std::lock_guard<std::mutex> lock_;
};

// Throws what OpenSSL says about a failed attempt to `action`.
void require_openssl(bool has_succeeded, const char* action);

template <auto Free>
struct FreeWith {
  void operator()(auto* object) const { Free(object); }
};
template <class T, auto Free>
using Owned = std::unique_ptr<T, FreeWith<Free>>;

}  // namespace commlib
