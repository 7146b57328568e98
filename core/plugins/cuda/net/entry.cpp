// The two tables: NCCL's, and the core's. Their functions let no exception out.
#include <ifaddrs.h>

#include <cstring>
#include <fstream>

#include "dialer.h"
#include "listener.h"

namespace commlib::net {
namespace {

// What NCCL assumes of a TCP interface that does not state its speed.
constexpr int kUsualMegabits = 10000;
// The core asks for the reason within a second of NCCL's error.
constexpr std::chrono::seconds kFailureIsRecent{5};

std::atomic<Logger> logger = nullptr;

struct RecentFailure {
  std::mutex mutex;
  std::string message;
  Clock::time_point time;
};

RecentFailure& recent_failure() {
  static RecentFailure& failure = *new RecentFailure;
  return failure;
}

// Not a string: exit handlers run after those are destroyed, and may still call us.
thread_local char text[1024];

const char* keep(const std::string& message) {
  text[message.copy(text, sizeof text - 1)] = '\0';
  return text;
}

void log(int level, const std::string& message) {
  if (const Logger write = logger) {
    write(level, kLogInitAndNet, "commlib", 0, "NET/commlib: %s", message.c_str());
  }
}

Result report(const Failure& failure) {
  log(kLogWarning, failure.message);
  RecentFailure& recent = recent_failure();
  const std::lock_guard lock(recent.mutex);
  // Of several, the first is the cause.
  if (recent.message.empty() || Clock::now() > recent.time + kFailureIsRecent) {
    recent.message = failure.message;
    recent.time = Clock::now();
  }
  return failure.result;
}

template <class Body>
Result guarded(Body body) try {
  body();
  return kSuccess;
} catch (const Failure& failure) {
  return report(failure);
} catch (const std::exception& error) {
  return report({kSystemError, error.what()});
}

int megabits_at(const Address& address) {
  int megabits = 0;
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return kUsualMegabits;
  for (const ifaddrs* each = all; each; each = each->ifa_next) {
    if (each->ifa_addr && each->ifa_addr->sa_family == address.storage.ss_family &&
        Address::of(*each->ifa_addr).pack().ip == address.pack().ip) {
      std::ifstream(std::string("/sys/class/net/") + each->ifa_name + "/speed") >> megabits;
    }
  }
  freeifaddrs(all);
  return megabits > 0 ? megabits : kUsualMegabits;
}

Properties describe_device() {
  const Jobs jobs = usable_jobs();
  return {
      .name = "commlib",
      // Near a GPU, NCCL would use its LL128 protocol, which needs stores of 128 bytes at once.
      .pci_path = nullptr,
      .guid = 0,
      .memory_kinds = kHostMemory,
      .megabits = jobs.empty() ? kUsualMegabits : megabits_at(jobs[0]->address),
      .port = 0,
      .latency = 0,
      .max_connections = 1 << 16,
      .max_grouped_receives = 1,
  };
}

Connection& as_connection(void* connection) { return *static_cast<Connection*>(connection); }

void* hand_out(std::unique_ptr<Connection> connection) {
  if (connection) log(kLogInfo, connection->describe());
  return connection.release();
}

Result close_connection(void* connection) {
  return guarded([&] { delete static_cast<Connection*>(connection); });
}

constexpr commlib_device_network_table kCoreTable = {
    .add_job = [](const commlib_device_job* job) -> const char* {
      try {
        add_job(*job);
        return nullptr;
      } catch (const Failure& failure) {
        return keep(failure.message);
      }
    },
    .close_job = close_job,
    .recent_failure = []() -> const char* {
      RecentFailure& recent = recent_failure();
      const std::lock_guard lock(recent.mutex);
      return keep(Clock::now() > recent.time + kFailureIsRecent ? "" : recent.message);
    },
};

constexpr commlib_plugin kPlugin = {
    .abi = COMMLIB_PLUGIN_ABI,
    .probe = []() -> const char* { return nullptr; },
    .describe = nullptr,
    .transport = nullptr,
    .device = nullptr,
    .device_network = &kCoreTable,
};

constexpr Table kNcclTable = {
    .name = "commlib",
    // It must not fail: NCCL 2.28 then calls a null pointer.
    .init = [](Logger given) { return logger = given, kSuccess; },
    .devices = [](int* count) { return *count = 1, kSuccess; },
    .get_properties =
        [](int, Properties* properties) {
          return guarded([&] { *properties = describe_device(); });
        },
    .listen =
        [](int, void* handle, void** made) {
          return guarded([&] {
            auto* const listener = new Listener;
            std::memset(handle, 0, kHandleSize);
            std::memcpy(handle, &listener->handle(), sizeof(Handle));
            *made = listener;
          });
        },
    .connect =
        [](int, void* bytes, void** sender) {
          *sender = nullptr;
          Handle handle;
          std::memcpy(&handle, bytes, sizeof handle);
          return guarded([&] { *sender = hand_out(dial(handle)); });
        },
    .accept =
        [](void* listener, void** receiver) {
          *receiver = nullptr;
          return guarded([&] { *receiver = hand_out(static_cast<Listener*>(listener)->accept()); });
        },
    .register_memory =
        [](void*, void* data, int, int kind, void** region) {
          *region = data;
          return kind == kHostMemory ? kSuccess : report({kInternalError, "it takes host memory"});
        },
    .register_dma_buffer = nullptr,
    .deregister_memory =
        [](void* connection, void* region) {
          return guarded([&] { as_connection(connection).release(region); });
        },
    .isend =
        [](void* sender, void* data, int size, int tag, void* region, void** request) {
          *request = nullptr;
          return guarded([&] { *request = as_connection(sender).post(data, size, tag, region); });
        },
    .irecv =
        [](void* receiver, int count, void** data, int* sizes, int* tags, void** regions,
           void** request) {
          *request = nullptr;
          return guarded([&] {
            if (count != 1) throw Failure{kInternalError, "it takes no grouped receives"};
            *request = as_connection(receiver).post(*data, *sizes, *tags, *regions);
          });
        },
    // Host memory needs no flush.
    .iflush = [](void*, int, void**, int*, void**,
                 void** request) { return *request = nullptr, kSuccess; },
    .test =
        [](void* given, int* done, int* sizes) {
          *done = false;
          return guarded([&] {
            auto& request = *static_cast<Connection::Request*>(given);
            const std::optional<int> size = request.connection->test(request);
            *done = size.has_value();
            if (size && sizes) *sizes = *size;
          });
        },
    .close_send = close_connection,
    .close_receive = close_connection,
    .close_listen =
        [](void* listener) { return guarded([&] { delete static_cast<Listener*>(listener); }); },
};

}  // namespace
}  // namespace commlib::net

extern "C" COMMLIB_API constinit const commlib::net::Table ncclNetPlugin_v6 =
    commlib::net::kNcclTable;

const commlib_plugin* commlib_plugin_entry() { return &commlib::net::kPlugin; }
