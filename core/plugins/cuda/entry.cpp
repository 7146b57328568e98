// The plugin's table. Each function makes its device current, and lets no exception out.
#include <cstring>

#include "installation.h"
#include "nccl_comm.h"
#include "transfers.h"

namespace commlib::cuda {
namespace {

// Not a string: exit handlers run after those are destroyed, and may still call us.
thread_local char text[2048];

const char* keep(const std::string& message) {
  text[message.copy(text, sizeof text - 1)] = '\0';
  return text;
}

// A `body` that polls returns whether it is done.
template <class Body>
commlib_status guarded(Body body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return COMMLIB_OK;
    } else {
      return body() ? COMMLIB_OK : COMMLIB_PENDING;
    }
  } catch (...) {
    const Failure failure = current_failure();
    keep(failure.message);
    return failure.status;
  }
}

template <class Body>
commlib_status on(Gpu& gpu, Body body) {
  const OnDevice current(gpu);
  return guarded(body);
}

template <class Body>
commlib_status on(int device, Body body) {
  return guarded([&] {
    Gpu& gpu = Gpu::get(device);
    const OnDevice current(gpu);
    return body(gpu);
  });
}

std::byte* bytes(void* memory) { return static_cast<std::byte*>(memory); }
cudaStream_t as_stream(void* handle) { return static_cast<cudaStream_t>(handle); }

constexpr commlib_device_table kDeviceTable = {
    .error = []() -> const char* { return text; },
    .count =
        [](int32_t* devices) {
          return guarded([&] { check(cudaGetDeviceCount(devices), "count the devices"); });
        },

    .begin =
        [](int32_t device, void* stream, double timeout, Work** work) {
          return on(device, [&](Gpu& gpu) {
            const auto made = std::make_shared<Work>(gpu, as_stream(stream), timeout);
            *work = (made->self = made).get();
          });
        },
    .identity = [](Work* work) { return work->gpu.identity; },
    .poll_ready =
        [](Work* work) { return on(work->gpu, [&] { return has_happened(work->ready); }); },
    .copy =
        [](Work* work, const commlib_layout* tensor, commlib_part part, void* host, int to_device) {
          return on(work->gpu,
                    [&] { work->gpu.copy(*tensor, part, bytes(host), to_device, work->timeout); });
        },
    .reserve = [](Work* work, size_t size,
                  void** data) { return on(work->gpu, [&] { *data = work->reserve(size); }); },
    .hand_over =
        [](Work* work, void* stream, void* result, int block) {
          return on(work->gpu, [&] { work->hand_over(as_stream(stream), bytes(result), block); });
        },
    .poll_idle = [](Work* work) { return on(work->gpu, [&] { return work->is_idle(); }); },
    .end = [](Work* work) { guarded([&] { const auto last = std::move(work->self); }); },

    .make_comm_id =
        [](commlib_device_comm_id* id) {
          return guarded([&] {
            ncclUniqueId unique;
            check(ncclGetUniqueId(&unique), "create a unique id");
            std::memcpy(id, &unique, sizeof unique);
          });
        },
    .join =
        [](Work* work, const commlib_device_comm_id* id, int32_t rank, int32_t size,
           const commlib_device_route* route, NcclComm** nccl) {
          return on(work->gpu, [&] { *nccl = NcclComm::join(work->gpu, *id, rank, size, *route); });
        },
    .start = [](NcclComm* nccl, const commlib_command* commands,
                size_t count) { return on(nccl->gpu, [&] { nccl->start({commands, count}); }); },
    .poll_launched = [](NcclComm* nccl,
                        Work* work) { return guarded([&] { return nccl->poll_launched(*work); }); },
    .poll_finished =
        [](NcclComm* nccl, Work* work) {
          return on(nccl->gpu, [&] { return nccl->poll_finished(*work); });
        },
    .poll_aborted =
        [](NcclComm* nccl) { return on(nccl->gpu, [&] { return nccl->poll_aborted(); }); },
    .release = [](NcclComm* nccl) { guarded([&] { nccl->release(); }); },

    .fuse =
        [](int32_t device, void* stream, const commlib_layout* parts, size_t count, void* fused,
           double scale, int unpack) {
          return on(device, [&](Gpu&) {
            fuse({parts, count}, bytes(fused), scale, unpack, as_stream(stream));
          });
        },
};

constexpr commlib_plugin kPlugin = {
    .abi = COMMLIB_PLUGIN_ABI,
    .probe = []() -> const char* {
      const std::string problem = find_problem();
      return problem.empty() ? nullptr : keep(problem);
    },
    .describe = [] { return keep(describe_installation()); },
    .transport = nullptr,
    .device = &kDeviceTable,
    .device_network = nullptr,
};

}  // namespace
}  // namespace commlib::cuda

const commlib_plugin* commlib_plugin_entry() { return &commlib::cuda::kPlugin; }
