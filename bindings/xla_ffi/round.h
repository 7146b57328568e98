// A negotiation round in which this rank announces one operation.
#pragma once

#include "plan.h"

namespace commlib::xla {

class Round {
 public:
  Round(const Plan& plan, int64_t number);

  commlib_status run(commlib_comm* comm);
  // Whether every rank announced this operation, and no other.
  bool is_unanimous() const { return is_unanimous_; }
  // The announcements of all ranks.
  std::string gathered(commlib_comm* comm) const;

 private:
  commlib_status gather(commlib_comm* comm, const std::string& part, bool is_private);

  const bool has_fabric_;
  std::string mine_, gathered_;
  bool is_unanimous_ = false;
};

}  // namespace commlib::xla
