#include "device/comm.h"

namespace commlib {

commlib_device_comm_id DeviceComm::make_id() {
  commlib_device_comm_id id;
  succeeded(device_plugin().make_comm_id(&id));
  return id;
}

DeviceComm::DeviceComm(const DeviceWork& work, const commlib_device_comm_id& id, int rank, int size,
                       const commlib_device_route& route) {
  succeeded(device_plugin().join(work.get(), &id, rank, size, &route, &comm_));
}

}  // namespace commlib
