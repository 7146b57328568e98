#include "device/work.h"

#include <memory>

#include "base/error.h"

namespace commlib {

DeviceWork::DeviceWork(int device, void* stream, Seconds timeout) : device(device) {
  succeeded(device_plugin().begin(device, real_stream(stream), timeout, &work_));
}

DeviceWork::~DeviceWork() { device_plugin().end(work_); }

void DeviceWork::copy(const View& view, size_t offset, size_t size, std::byte* host,
                      bool to_view) const {
  const commlib_layout layout = view.layout();
  succeeded(device_plugin().copy(work_, &layout, {offset, size}, host, to_view));
}

void* DeviceWork::reserve(const Shape& shape) {
  void* data = nullptr;
  succeeded(device_plugin().reserve(work_, shape.bytes(), &data));
  reserved_ = shape;
  return data;
}

void DeviceWork::hand_over(void* stream, const Allocator& allocator) {
  // Not a lock: the allocator may need an interpreter's, which the other thread may hold.
  if (handing_over_.test_and_set()) {
    throw Error{COMMLIB_BAD_VALUE, "only one thread at a time may wait for a call on a device"};
  }
  const auto clear = [](std::atomic_flag* flag) { flag->clear(); };
  const std::unique_ptr<std::atomic_flag, decltype(clear)> guard(&handing_over_);
  void* result = reserved_ ? allocate_result(allocator, *reserved_, device) : nullptr;
  reserved_.reset();
  succeeded(
      device_plugin().hand_over(work_, real_stream(stream), result, stream == COMMLIB_NO_STREAM));
}

}  // namespace commlib
