#pragma once

#include <span>

#include "device/work.h"

namespace commlib {

// A communicator of the device plugin (an NCCL communicator). Destroying it aborts what is under
// way.
class DeviceComm {
 public:
  static commlib_device_comm_id make_id();

  // Returns at once. The first command waits for the other ranks.
  DeviceComm(const DeviceWork& work, const commlib_device_comm_id& id, int rank, int size,
             const commlib_device_route& route);
  DeviceComm(const DeviceComm&) = delete;
  ~DeviceComm() { device_plugin().release(comm_); }

  // See commlib_device_table.
  void start(std::span<const commlib_command> commands) {
    succeeded(device_plugin().start(comm_, commands.data(), commands.size()));
  }
  bool is_launched(const DeviceWork& work) {
    return succeeded(device_plugin().poll_launched(comm_, work.get()));
  }
  bool is_finished(const DeviceWork& work) {
    return succeeded(device_plugin().poll_finished(comm_, work.get()));
  }
  // Aborts, and returns whether the abort has finished or failed.
  bool poll_aborted() { return device_plugin().poll_aborted(comm_) != COMMLIB_PENDING; }

 private:
  commlib_device_comm* comm_ = nullptr;
};

}  // namespace commlib
