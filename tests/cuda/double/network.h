// NCCL's use of a network plugin: it looks for one once, and then connects every pair of hosts.
#pragma once

#include <dlfcn.h>
#include <strings.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "../../../core/plugins/cuda/net/nccl_net.h"
#include "double.h"

using NetTable = commlib::net::Table;

// The plugin, null for NCCL's own sockets, or nothing if it has no such network. It has no RDMA.
inline std::optional<const NetTable*> find_network(const char* name) {
  static const NetTable* const plugin = []() -> const NetTable* {
    const char* const file = std::getenv("NCCL_NET_PLUGIN");
    void* const library = dlopen(file ? file : "libnccl-net.so", RTLD_NOW | RTLD_LOCAL);
    const auto* table =
        static_cast<NetTable*>(library ? dlsym(library, "ncclNetPlugin_v6") : nullptr);
    int devices = 0;
    return table && !table->init(nullptr) && !table->devices(&devices) && devices ? table : nullptr;
  }();
  if (const char* const forced = std::getenv("NCCL_NET")) name = forced;
  if (plugin && (!name || !strcasecmp(name, plugin->name))) return plugin;
  if (!name || !strcasecmp(name, "Socket")) return nullptr;
  return {};
}

// A connection each way with one peer. Its functions return false once the plugin has failed.
class NetPeer {
 public:
  explicit NetPeer(const NetTable& net) : net_(net) {}
  NetPeer(const NetPeer&) = delete;
  ~NetPeer() {
    if (listener_) net_.close_listen(listener_);
    if (sender_) net_.close_send(sender_);
    if (receiver_) net_.close_receive(receiver_);
  }

  bool listen(std::string& handle) {
    handle.resize(commlib::net::kHandleSize);
    return !net_.listen(0, handle.data(), &listener_);
  }
  bool connect(std::string& handle) {
    if (!sender_ && net_.connect(0, handle.data(), &sender_)) return false;
    if (!receiver_ && net_.accept(listener_, &receiver_)) return false;
    if (receiver_ && listener_) net_.close_listen(std::exchange(listener_, nullptr));
    return true;
  }
  bool is_connected() const { return sender_ && receiver_; }

  // Sends `outgoing` from `sent` on, and fills `incoming` from `got` on, as far as it can now. The
  // two ends may divide the bytes differently, so a message is received into a buffer first.
  bool advance(std::string& outgoing, size_t& sent, std::string& incoming, size_t& got) {
    int size = int(std::min(outgoing.size() - sent, kChunk)), done = 0, tag = 0;
    if (size && !sending_) {
      std::copy_n(&outgoing[sent], size, send_buffer_.data());
      if (net_.isend(sender_, send_buffer_.data(), size, tag, nullptr, &sending_)) return false;
    }
    if (sending_ && net_.test(sending_, &done, &size)) return false;
    if (std::exchange(done, 0)) sent += size, sending_ = nullptr;

    if (got < incoming.size() && unread_.empty() && !receiving_) {
      void *data = receive_buffer_.data(), *region = nullptr;
      size = kChunk;
      if (net_.irecv(receiver_, 1, &data, &size, &tag, &region, &receiving_)) return false;
    }
    if (receiving_ && net_.test(receiving_, &done, &size)) return false;
    if (done) unread_ = {receive_buffer_.data(), size_t(size)}, receiving_ = nullptr;
    const size_t taken = unread_.copy(&incoming[got], incoming.size() - got);
    unread_.remove_prefix(taken);
    got += taken;
    return true;
  }

 private:
  static constexpr size_t kChunk = 512 << 10;

  const NetTable& net_;
  std::string send_buffer_ = std::string(kChunk, 0), receive_buffer_ = send_buffer_;
  std::string_view unread_;
  void *listener_ = nullptr, *sender_ = nullptr, *receiver_ = nullptr;
  void *sending_ = nullptr, *receiving_ = nullptr;
};
