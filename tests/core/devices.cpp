// Calls on CUDA tensors through the C API, against the double in tests/cuda/double.
#include <cuda_runtime.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <span>

#include "ranks.h"

extern "C" {
cudaError_t cudaMallocAsync(void** data, size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* argument);
}

namespace {

constexpr int64_t kCount = 20'011;

// One rank's device and stream. The host can address the double's memory, which keeps this short.
struct Device {
  explicit Device(int id) : id(id) {
    CHECK(!cudaSetDevice(id) && !cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
    options.stream = stream;
    options.allocate_context = this;
    options.allocate = [](void* context, const commlib_tensor* result, size_t, uint32_t) {
      auto& self = *static_cast<Device*>(context);
      CHECK(result->device_type == COMMLIB_DEVICE_CUDA && result->device_id == self.id);
      CHECK(gettid() == self.thread);
      return self.upload(Values(result->shape[0]))->data;
    };
  }

  Tensor& upload(const Values& values) {
    void* data = nullptr;
    CHECK(!cudaMallocAsync(&data, 4 * values.size(), stream));
    std::ranges::copy(values, static_cast<int32_t*>(data));
    Tensor& tensor = tensors.emplace_back(static_cast<int32_t*>(data), std::ssize(values));
    tensor->device_type = COMMLIB_DEVICE_CUDA;
    tensor->device_id = id;
    return tensor;
  }

  // The newest tensor, as it is now.
  Values peek() {
    const auto* data = static_cast<int32_t*>(tensors.back()->data);
    return {data, data + tensors.back()->shape[0]};
  }

  Values download() {
    cudaStreamSynchronize(stream);
    return peek();
  }

  void delay() const {
    cudaLaunchHostFunc(stream, [](void*) { usleep(30'000); }, nullptr);
  }

  const int id;
  const pid_t thread = gettid();
  cudaStream_t stream = nullptr;
  commlib_options options = {.struct_size = sizeof(commlib_options)};
  std::list<Tensor> tensors;
};

void make_calls(Rank& self, int id) {
  Device device(id);
  Tensor& x = device.upload(input(self.rank, kCount));
  const Values sum = total(self.size, kCount);
  device.delay();
  OK(commlib_allreduce(self.comm, x, nullptr, COMMLIB_SUM, &device.options));
  CHECK(device.download() == sum);

  // Off the root there is no tensor to name a device, so a rank gets the usual one.
  OK(commlib_scatter(self.comm, self.rank ? nullptr : static_cast<const commlib_tensor*>(x),
                     nullptr, 0, &device.options));
  CHECK(device.download() == share(input(0, kCount), self.rank, self.size));

  commlib_request *sending = nullptr, *reducing = nullptr;
  commlib_options later = device.options;
  later.request = &sending;
  OK(commlib_send(self.comm, x, self.next(), 0, &later));
  OK(commlib_recv(self.comm, device.upload(Values(kCount)), self.previous(), 0, &device.options));
  CHECK(device.download() == input(self.previous(), kCount));
  OK(commlib_wait(sending, -1));
  commlib_request_free(sending);

  device.delay();
  later.request = &reducing;
  OK(commlib_reduce_scatter(self.comm, x, nullptr, COMMLIB_SUM, &later));
  OK(commlib_wait_on(reducing, -1, COMMLIB_NO_STREAM));
  CHECK(commlib_done(reducing) && device.peek() == share(sum, self.rank, self.size));
  commlib_request_free(reducing);

  Tensor& y = device.upload(input(self.rank, kCount));
  device.delay();
  OK(commlib_allreduce(self.comm, y, y, COMMLIB_SUM, &device.options));
  commlib_close(self.comm);
  CHECK(device.peek() == sum);
}

const Scenario own_devices("own_devices", [](Rank& self) { make_calls(self, self.rank); });

const Scenario one_device("one_device", [](Rank& self) { make_calls(self, 0); });

const Scenario two_groups("two_groups", [](Rank& self) {
  Device device(self.rank);
  commlib_comm* other = nullptr;
  OK(commlib_split(self.comm, 0, self.rank, &other, nullptr));
  for (int round = 0; round < 4; ++round) {
    Tensor &x = device.upload(input(self.rank, kCount)), &y = device.upload(input(self.rank, 9));
    Tensor& received = device.upload(Values(kCount));
    commlib_request* requests[3] = {};
    commlib_options later = device.options;
    OK(commlib_start_batch(self.comm));
    later.request = &requests[0];
    OK(commlib_send(self.comm, x, self.next(), 0, &later));
    later.request = &requests[1];
    OK(commlib_recv(self.comm, received, self.previous(), 0, &later));
    OK(commlib_end_batch(self.comm));
    later.request = &requests[2];
    device.delay();
    OK(commlib_allreduce(round % 2 ? self.comm : other, y, y, COMMLIB_SUM, &later));
    for (commlib_request* request : requests) OK(commlib_wait(request, -1));
    for (commlib_comm* comm : {self.comm, other}) OK(commlib_await_device(comm, -1));
    for (commlib_request* request : requests) {
      CHECK(commlib_done(request));
      commlib_request_free(request);
    }
    CHECK(device.peek() == input(self.previous(), kCount));
    CHECK(std::ranges::equal(std::span(static_cast<int32_t*>(y->data), 9), total(self.size, 9)));
  }
  commlib_destroy(other);
});

const Scenario aborted("aborted", [](Rank& self) {
  Device device(self.rank);
  Tensor& x = device.upload(input(self.rank, kCount));
  OK(commlib_allreduce(self.comm, x, x, COMMLIB_SUM, &device.options));
  std::atomic<bool> may_go_on = false;
  const auto hold = [](void* flag) {
    for (int i = 0; i < 60'000 && !*static_cast<std::atomic<bool>*>(flag); ++i) usleep(1000);
  };
  cudaLaunchHostFunc(device.stream, hold, &may_go_on);
  OK(commlib_allreduce(self.comm, x, x, COMMLIB_SUM, &device.options));
  commlib_barrier(self.comm, nullptr);  // which the break may overtake
  if (self.rank == 0) OK(commlib_break(self.comm, "a test"));
  EXPECT(COMMLIB_FAILED, commlib_await_device(self.comm, -1));
  CHECK(last_error_says("results are invalid"));
  may_go_on = true;
  CHECK(device.download() == Values(kCount, -1));
  EXPECT(COMMLIB_FAILED, commlib_close(self.comm));
});

const Scenario bad_tensors("bad_tensors", [](Rank& self) {
  Device device(self.rank);
  Tensor& x = device.upload(input(self.rank, 8));
  const auto refused = [&](commlib_status status, const char* cause, auto spoil) {
    commlib_tensor spoiled = *x.operator->();
    spoil(spoiled);
    EXPECT(status, commlib_allreduce(self.comm, &spoiled, &spoiled, COMMLIB_SUM, &device.options));
    CHECK(last_error_says(cause));
  };
  refused(COMMLIB_BAD_VALUE, "byte order", [](auto& t) { t.flags = COMMLIB_TENSOR_SWAPPED; });
  refused(COMMLIB_BAD_VALUE, "aligned", [](auto& t) { t.data = static_cast<char*>(t.data) + 2; });
  refused(COMMLIB_BAD_TYPE, "neither CPU nor CUDA", [](auto& t) { t.device_type = 10; });
  refused(COMMLIB_FAILED, "invalid device", [](auto& t) { t.device_id = 99; });
  refused(COMMLIB_FAILED, "stream, which must be on", [](auto& t) { t.device_id = 7; });
  void* memory = nullptr;
  EXPECT(COMMLIB_BAD_TYPE, commlib_empty(self.comm, x, &memory, nullptr));
  OK(commlib_allreduce(self.comm, x, x, COMMLIB_SUM, &device.options));
  CHECK(device.download() == total(self.size, 8));
});

}  // namespace
