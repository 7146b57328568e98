#pragma once

#include <atomic>
#include <optional>

#include "base/clock.h"
#include "device/batch.h"
#include "device/launch_order.h"
#include "device/plugin.h"

namespace commlib {

// One call's state on a device. Views reach the device's memory through it.
class DeviceWork final : public Remote {
 public:
  // The tensors may be used once `stream` has run what it holds now.
  DeviceWork(int device, void* stream, Seconds timeout);
  ~DeviceWork();

  commlib_work* get() const { return work_; }
  commlib_device_identity identity() const { return device_plugin().identity(work_); }
  bool is_ready() const { return succeeded(device_plugin().poll_ready(work_)); }
  // A failed call may still have work on the device.
  bool is_idle() const { return device_plugin().poll_idle(work_) != COMMLIB_PENDING; }
  void copy(const View& view, size_t offset, size_t size, std::byte* host,
            bool to_view) const override;

  // Memory for a result whose shape is known only now. The caller's allocator cannot be asked on
  // this thread, which has neither the caller's stream nor its interpreter.
  void* reserve(const Shape& shape);
  // On the caller's thread, once the call is launched: orders `stream` after it, and moves a
  // reserved result into the caller's memory.
  void hand_over(void* stream, const Allocator& allocator);

  // It will not be launched, or not again, so nothing need wait for it.
  void release_ticket() {
    ticket.end();
    batch = {};
  }

  const int device;
  LaunchTicket ticket{device};
  Batch::Share batch;

 private:
  commlib_work* work_ = nullptr;
  std::optional<Shape> reserved_;
  std::atomic_flag handing_over_;
};

}  // namespace commlib
