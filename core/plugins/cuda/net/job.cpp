#include "job.h"

#include <algorithm>
#include <mutex>

namespace commlib::net {
namespace {

struct JobTable {
  std::mutex mutex;
  Jobs open;
  std::shared_ptr<const Job> last_closed;
};

// Never destroyed: NCCL's threads run on while the process exits.
JobTable& job_table() {
  static JobTable& table = *new JobTable;
  return table;
}

}  // namespace

Job::Job(const commlib_device_job& job)
    : id(job.id),
      address(Address::parse(job.address)),
      first_port(job.first_port),
      last_port(job.last_port),
      streams(job.streams),
      allow_clear(job.allow_clear),
      member(job.member),
      names(job.names, job.names + job.size) {
  std::copy_n(job.key, key.size(), key.data());
}

std::string Job::link(size_t sender, size_t receiver) const {
  const auto name = [&](size_t member) { return member < names.size() ? names[member] : "a peer"; };
  return "NCCL's connection from " + name(sender) + " to " + name(receiver);
}

void add_job(const commlib_device_job& job) {
  JobTable& table = job_table();
  const std::lock_guard lock(table.mutex);
  table.open.insert(table.open.begin(), std::make_shared<Job>(job));
}

void close_job(uint64_t id, uint32_t member) {
  JobTable& table = job_table();
  const std::lock_guard lock(table.mutex);
  const auto found = std::ranges::find_if(
      table.open, [&](const auto& job) { return job->id == id && job->member == member; });
  if (found == table.open.end()) return;
  table.last_closed = *found;
  table.open.erase(found);
}

Jobs usable_jobs() {
  JobTable& table = job_table();
  const std::lock_guard lock(table.mutex);
  Jobs jobs = table.open;
  if (table.last_closed) jobs.push_back(table.last_closed);
  return jobs;
}

bool may_be_clear(const Job& job) {
  JobTable& table = job_table();
  const std::lock_guard lock(table.mutex);
  return job.allow_clear && std::ranges::all_of(table.open, &Job::allow_clear);
}

}  // namespace commlib::net
