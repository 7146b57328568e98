#pragma once

#include <span>

#include "device/work.h"

namespace commlib {

// Ranks whose devices move data among themselves. Destroying it aborts what is under way.
class Team {
 public:
  static commlib_team_id make_id();

  // Returns at once. The first job waits for the other ranks.
  Team(const DeviceWork& work, const commlib_team_id& id, int rank, int size);
  Team(const Team&) = delete;
  ~Team() { device_plugin().release(team_); }

  // See commlib_device_table.
  void start(std::span<const commlib_job> jobs) {
    succeeded(device_plugin().start(team_, jobs.data(), jobs.size()));
  }
  bool is_launched(const DeviceWork& work) {
    return succeeded(device_plugin().poll_launched(team_, work.get()));
  }
  bool is_finished(const DeviceWork& work) {
    return succeeded(device_plugin().poll_finished(team_, work.get()));
  }
  // This also holds once it never will.
  bool has_left() { return device_plugin().poll_left(team_) != COMMLIB_PENDING; }

 private:
  commlib_team* team_ = nullptr;
};

}  // namespace commlib
