// Version 6 of NCCL's interface to network plugins, which every release from 2.18 on accepts.
// Later versions add only what TCP has no use for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace commlib::net {

enum Result : int {
  kSuccess = 0,
  kSystemError = 2,
  kInternalError = 3,  // NCCL has broken a rule of the interface
  kInvalidUsage = 5,
  kRemoteError = 6,
};

// How failures travel inside the plugin. entry.cpp turns them into results.
struct Failure {
  Result result;
  std::string message;
};

inline constexpr size_t kHandleSize = 128;
// For each connection. NCCL asks for 8 up to release 2.18, and for 32 since.
inline constexpr size_t kMaxRequests = 32;
inline constexpr int kHostMemory = 1;

inline constexpr int kLogWarning = 2, kLogInfo = 3;
inline constexpr unsigned long kLogInitAndNet = 1 | 16;
using Logger = void (*)(int level, unsigned long subsystems, const char* file, int line,
                        const char* format, ...);

struct Properties {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int memory_kinds;
  int megabits;
  int port;
  float latency;
  int max_connections;
  int max_grouped_receives;
};

// `connect`, `accept`, `isend` and `irecv` leave their result null to be called again.
struct Table {
  const char* name;
  Result (*init)(Logger logger);
  Result (*devices)(int* count);
  Result (*get_properties)(int device, Properties* properties);
  Result (*listen)(int device, void* handle, void** listener);
  Result (*connect)(int device, void* handle, void** sender);
  Result (*accept)(void* listener, void** receiver);
  Result (*register_memory)(void* connection, void* data, int size, int kind, void** region);
  Result (*register_dma_buffer)(void* connection, void* data, size_t size, int kind,
                                uint64_t offset, int fd, void** region);
  Result (*deregister_memory)(void* connection, void* region);
  Result (*isend)(void* sender, void* data, int size, int tag, void* region, void** request);
  Result (*irecv)(void* receiver, int count, void** data, int* sizes, int* tags, void** regions,
                  void** request);
  Result (*iflush)(void* receiver, int count, void** data, int* sizes, void** regions,
                   void** request);
  Result (*test)(void* request, int* done, int* sizes);
  Result (*close_send)(void* sender);
  Result (*close_receive)(void* receiver);
  Result (*close_listen)(void* listener);
};

}  // namespace commlib::net
