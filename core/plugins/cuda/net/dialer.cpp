#include "dialer.h"

#include <cerrno>
#include <map>
#include <optional>

namespace commlib::net {
namespace {

// The receiver drops unproven streams when it has too many.
constexpr int kMaxAttempts = 100;
constexpr std::chrono::milliseconds kRetryDelay{100};
// NCCL does not tell us of a connection that it has given up, as it does in an abort.
constexpr std::chrono::minutes kAbandonedAfter{10};

class StreamDial {
 public:
  StreamDial(std::shared_ptr<const Job> job, const Address& address, const Preamble& preamble)
      : job_(std::move(job)), address_(address), preamble_(preamble) {}

  // Returns whether the stream is open.
  bool advance() {
    if (confirmed_ == sizeof receiver) return true;
    if (Clock::now() < next_attempt_) return false;
    const commlib_tls_result result = attempt();
    if (result == COMMLIB_TLS_OK || result == COMMLIB_TLS_PENDING) return result == COMMLIB_TLS_OK;
    const bool was_dropped =
        result == COMMLIB_TLS_ENDED && (!errno || errno == ECONNRESET || errno == EPIPE);
    if (!was_dropped || ++attempts_ == kMaxAttempts) {
      const int error = errno;
      const std::string link =
          "NCCL's connection from " + job_->names[job_->member] + " to " + address_.text();
      errno = error;
      throw tls_failure(result, link);
    }
    socket = {};
    announced_ = confirmed_ = 0;
    confirm_by_.reset();
    next_attempt_ = Clock::now() + kRetryDelay;
    return false;
  }

  Socket socket;
  Confirmation receiver = 0;

 private:
  commlib_tls_result attempt() {
    if (!socket && !(socket = Socket::connect(address_))) return COMMLIB_TLS_ENDED;
    while (announced_ < sizeof preamble_) {
      const ssize_t sent = send(socket.fd(), reinterpret_cast<const char*>(&preamble_) + announced_,
                                sizeof preamble_ - announced_, MSG_NOSIGNAL);
      if (sent < 0) return errno == EAGAIN ? COMMLIB_TLS_PENDING : COMMLIB_TLS_ENDED;
      announced_ += sent;
    }
    if (!socket.tls()) socket.start_tls(false, stream_key(*job_, preamble_), may_be_clear(*job_));
    if (const commlib_tls_result result = commlib_tls_handshake(socket.tls())) return result;
    if (!confirm_by_) confirm_by_ = Clock::now() + 3 * kTimeToProve;
    for (size_t got = 0; confirmed_ < sizeof receiver; confirmed_ += got) {
      if (const commlib_tls_result result =
              commlib_tls_receive(socket.tls(), reinterpret_cast<char*>(&receiver) + confirmed_,
                                  sizeof receiver - confirmed_, &got)) {
        // Nothing follows the Confirmation, so only time shows that its record was cut short.
        const bool is_late = result == COMMLIB_TLS_PENDING && Clock::now() > *confirm_by_;
        return is_late ? COMMLIB_TLS_CORRUPTED : result;
      }
    }
    return COMMLIB_TLS_OK;
  }

  std::shared_ptr<const Job> job_;
  Address address_;
  Preamble preamble_;
  size_t announced_ = 0, confirmed_ = 0;  // bytes
  int attempts_ = 0;
  Clock::time_point next_attempt_;
  std::optional<Clock::time_point> confirm_by_;
};

class Dial {
 public:
  explicit Dial(const Handle& handle) {
    const Jobs own = usable_jobs();
    for (const Handle::Offer offer : handle.offers) {
      for (const auto& job : own) {
        if (job->id != offer.job) continue;
        job_ = job;
        for (uint32_t stream = 0; stream < job->streams; ++stream) {
          streams_.emplace_back(job, Address::unpack(offer.address, job->address),
                                Preamble{handle.listener, job->id, job->member, stream});
        }
        return;
      }
    }
    throw foreign_peer("shares none of its four newest commlib jobs with this process");
  }

  std::unique_ptr<Connection> advance() {
    bool is_open = true;
    for (StreamDial& stream : streams_) is_open &= stream.advance();
    if (!is_open) return nullptr;
    std::vector<Socket> sockets;
    for (StreamDial& stream : streams_) sockets.push_back(std::move(stream.socket));
    return std::make_unique<Connection>(std::move(sockets), true,
                                        job_->link(job_->member, streams_[0].receiver));
  }

  static Failure foreign_peer(const std::string& what) {
    return {kInvalidUsage, "a peer of this NCCL communicator " + what +
                               ", so commlib's network cannot reach it. To use NCCL with such "
                               "processes, in clear, set NCCL_NET=Socket"};
  }

  Clock::time_point last_used;

 private:
  std::shared_ptr<const Job> job_;
  std::vector<StreamDial> streams_;
};

// Those that are between two calls.
struct Dials {
  std::mutex mutex;
  std::map<ListenerId, Dial> by_listener;
};

Dials& dials() {
  static Dials& dials = *new Dials;
  return dials;
}

Dial resume_or_start(const Handle& handle) {
  const std::lock_guard lock(dials().mutex);
  if (auto node = dials().by_listener.extract(handle.listener)) return std::move(node.mapped());
  std::erase_if(dials().by_listener, [now = Clock::now()](const auto& each) {
    return now > each.second.last_used + kAbandonedAfter;
  });
  return Dial(handle);
}

}  // namespace

std::unique_ptr<Connection> dial(const Handle& handle) {
  if (handle.magic != Handle::kMagic) throw Dial::foreign_peer("uses another network");
  Dial attempt = resume_or_start(handle);
  if (auto connection = attempt.advance()) return connection;
  attempt.last_used = Clock::now();
  const std::lock_guard lock(dials().mutex);
  dials().by_listener.emplace(handle.listener, std::move(attempt));
  return nullptr;
}

}  // namespace commlib::net
