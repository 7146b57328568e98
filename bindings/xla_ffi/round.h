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
  const std::string& gathered() const { return gathered_; }

 private:
  std::string mine_, gathered_;
  bool is_unanimous_ = false;
};

}  // namespace commlib::xla
