#include "device/team.h"

namespace commlib {

commlib_team_id Team::make_id() {
  commlib_team_id id;
  succeeded(device_plugin().make_team_id(&id));
  return id;
}

Team::Team(const DeviceWork& work, const commlib_team_id& id, int rank, int size) {
  succeeded(device_plugin().join(work.get(), &id, rank, size, &team_));
}

}  // namespace commlib
