#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "socket.h"
#include "threads.h"

namespace commlib::net {

// Carries messages one way, in order, over one or more streams.
//
// The first stream carries each message's header. A large message is split into stripes, one for
// each stream, and those are encrypted and moved by the streams' own threads. NCCL's thread moves
// the small ones itself. One of NCCL's threads at a time calls the public functions.
class Connection {
 public:
  struct Header {
    uint32_t size;
    int32_t tag;
  };
  struct Request {
    Connection* connection = nullptr;  // null while the request is free
    uint64_t number = 0;
    char* data = nullptr;
    void* region = nullptr;
    Header posted = {}, actual = {};
  };

  Connection(std::vector<Socket> sockets, bool is_sender, std::string link);
  ~Connection() { stop(); }

  // Null while too many are under way.
  Request* post(void* data, int size, int tag, void* region);
  // Returns the size of the message once it is done, and frees the request.
  std::optional<int> test(Request& request);
  // NCCL frees a region next. After an abort, a request may still be using it.
  void release(void* region);

  // For the log.
  std::string describe() const;

 private:
  struct Stream {
    Stream(Connection& connection, size_t index, Socket socket);

    const size_t index;
    const Socket socket;
    std::mutex mutex;                // held by the thread that uses the socket
    std::atomic<uint64_t> done = 0;  // messages of which it has moved its part
    size_t moved = 0;                // bytes of the next one
    uint64_t sent = 0, sent_at_last_tick = 0, sent_when_padded = 0;  // bytes
    Worker worker;
  };
  enum class Progress { kIdle, kBlocked, kLargeMessage };

  void poll_streams();
  void work(Stream& stream);
  Progress advance(Stream& stream, bool takes_large);
  // These three return whether they have finished.
  bool send(Stream& stream, Request& request);
  bool receive_header(Stream& stream, Request& request);
  bool receive(Stream& stream, iovec into);
  iovec stripe(const Request& request, size_t stream) const;
  bool succeeded(commlib_tls_result result) const;
  void pad_idle_streams();
  void fail(uint64_t message, const Failure& failure);
  void stop();

  const bool is_sender_;
  const std::string link_;
  std::array<Request, kMaxRequests> requests_;
  // Messages that are posted, and those of them whose actual size is known.
  std::atomic<uint64_t> posted_ = 0, sized_ = 0;
  // Those before it still arrive: the sender may close as soon as it has sent them.
  std::atomic<uint64_t> failed_at_ = UINT64_MAX;
  std::mutex failure_mutex_;
  Failure failure_;
  std::deque<Stream> streams_;
  std::optional<Ticker> ticker_;
};

}  // namespace commlib::net
