#pragma once

#include <unistd.h>

#include "base/text.h"
#include "commlib/commlib.h"

namespace commlib {

// Sends messages to commlib_config.log, or else to stderr.
class Log {
 public:
  explicit Log(const commlib_config& config)
      : level_(config.log_level),
        rank_(config.rank),
        handler_(config.log),
        context_(config.log_context) {}

  Log for_rank(int rank) const {
    Log log = *this;
    log.rank_ = rank;
    return log;
  }

  template <class... Parts>
  void warning(const Parts&... parts) const {
    print(COMMLIB_LOG_WARNING, "warning", parts...);
  }
  template <class... Parts>
  void info(const Parts&... parts) const {
    print(COMMLIB_LOG_INFO, "info", parts...);
  }
  template <class... Parts>
  void debug(const Parts&... parts) const {
    print(COMMLIB_LOG_DEBUG, "debug", parts...);
  }

 private:
  template <class... Parts>
  void print(int needed, const char* name, const Parts&... parts) const {
    if (level_ < needed) return;
    if (handler_) return handler_(context_, needed, rank_, cat(parts...).c_str());
    // One write, so that the lines of several ranks do not mix.
    const std::string line = cat("commlib ", name, " (rank ", rank_, "): ", parts..., "\n");
    [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
  }

  int level_, rank_;
  decltype(commlib_config::log) handler_;
  void* context_;
};

}  // namespace commlib
