// Making, describing and ending communicators.
#include <numeric>

#include "api/handles.h"
#include "base/host.h"
#include "base/text.h"
#include "engine/record.h"
#include "engine/routes.h"

namespace commlib {
namespace {

// Or the reports of a large job with many groups would fill its control connections.
constexpr size_t kMostIdleReported = 127;

const char* auto_or_off(const char* name, const char* given) {
  if (!given) return "auto";
  if (const std::string_view mode = given; mode != "auto" && mode != "off") {
    throw Error{COMMLIB_BAD_VALUE, cat(name, " must be auto or off, not '", mode, "'")};
  }
  return given;
}

commlib_config with_defaults(commlib_config config) {
  if (config.size < 1 || config.rank < 0 || config.rank >= config.size) {
    throw Error{COMMLIB_BAD_VALUE, cat("there is no rank ", config.rank, " of ", config.size)};
  }
  if (config.size > 1 && !config.allgather) {
    throw Error{COMMLIB_BAD_VALUE, "more than one rank needs an allgather callback"};
  }
  if (!(config.timeout >= 0 && config.stall_warning >= 0 && config.heartbeat_timeout >= 0)) {
    throw Error{COMMLIB_BAD_VALUE,
                "timeout, stall_warning and heartbeat_timeout must not be negative"};
  }
  if (config.first_port > config.last_port || (config.last_port && !config.first_port)) {
    throw Error{COMMLIB_BAD_VALUE,
                cat("there is no range of ports ", config.first_port, "-", config.last_port)};
  }
  if (config.streams < 0 || config.streams > 16) {
    throw Error{COMMLIB_BAD_VALUE, cat("streams must be from 1 to 16, not ", config.streams)};
  }
  if (!config.transport) config.transport = "auto";
  if (!config.kernel) config.kernel = "auto";
  config.zero_copy = auto_or_off("zero_copy", config.zero_copy);
  config.encryption = auto_or_off("encryption", config.encryption);
  if (!config.address) config.address = "127.0.0.1";
  if (!config.thresholds) config.thresholds = "";
  if (!config.host_id) config.host_id = "";
  if (!config.secret) config.secret_size = 0;
  if (config.timeout == 0) {
    config.timeout = 1800;
    config.idle_receives = true;
  }
  if (config.stall_warning == 0) config.stall_warning = 60;
  if (config.heartbeat_timeout == 0) config.heartbeat_timeout = 60;
  return config;
}

void check_transport(const std::string& name) {
  if (name == "auto" || name == "shm" || name == "tcp" || name == kNetworkPlugin) return;
  throw Error{COMMLIB_BAD_VALUE, cat("transport must be auto, shm, tcp or ucx, not '", name, "'")};
}

std::vector<int> checked_ranks(const commlib_subgroup_config& config, const Group& parent) {
  if (!config.ranks || config.size < 1) throw Error{COMMLIB_BAD_VALUE, "a sub-group needs ranks"};
  const std::vector<int> ranks(config.ranks, config.ranks + config.size);
  std::vector<bool> listed(parent.size);
  for (const int rank : ranks) {
    if (rank < 0 || rank >= parent.size) {
      throw Error{COMMLIB_BAD_VALUE,
                  cat("a sub-group's ranks must be from 0 to ", parent.size - 1, ", not ", rank)};
    }
    if (listed[rank])
      throw Error{COMMLIB_BAD_VALUE, cat("the sub-group lists rank ", rank, " twice")};
    listed[rank] = true;
  }
  if (!listed[parent.rank]) {
    throw Error{COMMLIB_BAD_VALUE,
                cat("this rank, rank ", parent.rank, ", is not in the sub-group")};
  }
  return ranks;
}

Naming checked_naming(const commlib_subgroup_config& config, const Group& parent) {
  Naming naming = {printable(config.name ? config.name : "", COMMLIB_MAX_NAME), {}};
  for (int r = 0; r < config.size; ++r) {
    const int global =
        config.global_ranks ? config.global_ranks[r] : parent.naming.of(config.ranks[r]);
    if (global < 0) throw Error{COMMLIB_BAD_VALUE, "global_ranks must not be negative"};
    naming.global_ranks.push_back(global);
  }
  return naming;
}

const char* describe_protection(const JobInfo& job) {
  const auto is_far = [](const Member& member) { return !is_local(member.address.storage); };
  if (std::ranges::none_of(job.members, is_far)) {
    return "connections are authenticated with TLS 1.3, and do not leave this host";
  }
  if (job.network) {
    return "control connections between hosts are encrypted with TLS 1.3; tensors go through "
           "UCX, which does not encrypt them";
  }
  return job.encrypts_data
             ? "tensors and control connections between hosts are encrypted with TLS 1.3"
             : "control connections between hosts are encrypted with TLS 1.3; tensors go in "
               "clear, since encryption is off";
}

std::string describe_member(uint64_t job, int member, size_t depth) {
  return record::describe(
      record::Selection{std::pair(job, member), depth, kMaxReport, kMostIdleReported});
}

}  // namespace

Communicator& usable(const std::shared_ptr<Communicator>& communicator) {
  if (communicator->is_inherited()) {
    throw Error{
        COMMLIB_FAILED,
        "this process was forked from the one that made the communicator, and cannot use it"};
  }
  return *communicator;
}

}  // namespace commlib

using namespace commlib;

commlib_status commlib_create(const commlib_config* given, commlib_comm** comm) {
  return guarded([&] {
    if (!given || !comm) throw Error{COMMLIB_BAD_VALUE, "config and comm must not be NULL"};
    *comm = nullptr;
    const commlib_config config = with_defaults(read_sized(given));
    check_transport(config.transport);
    const KernelSet& kernels = find_kernels(config.kernel);
    const Tuning tuning = Tuning::parse(config.thresholds);
    const Log log(config);
    auto node = std::make_shared<Node>(bootstrap(config), log, describe_member);
    const bool oversubscribed = node->job().oversubscribed;
    const char* const protection = describe_protection(node->job());
    const Settings settings = {
        &kernels,
        {config.timeout, config.stall_warning, oversubscribed, config.idle_receives != 0},
        {config.interrupted, config.context},
        log,
        config.streams,
        tuning,
        std::string_view(config.zero_copy) != "off"};
    std::vector<int> members(config.size);
    std::iota(members.begin(), members.end(), 0);
    Group all(node->job(), 1, members);
    *comm = new commlib_comm{Communicator::open(std::move(node), std::move(all), settings)};
    log.info(config.size, " ranks, ", commlib_local_size(*comm), " on this host; transport ",
             commlib_transport(*comm), "; kernel ", kernels.name, "; cores ",
             format_ranges(list_cores(usable_cores())),
             oversubscribed ? " (more ranks than cores)" : "");
    // bindings/log.cpp knows this line by its start.
    if (config.size > 1) log.info("protection: ", protection);
  });
}

commlib_status commlib_subgroup(commlib_comm* comm, const commlib_subgroup_config* given,
                                commlib_comm** group) {
  return guarded([&] {
    if (!given || !group) throw Error{COMMLIB_BAD_VALUE, "config and group must not be NULL"};
    *group = nullptr;
    Communicator& parent = usable(comm);
    const commlib_subgroup_config config = read_sized(given);
    const std::vector<int> ranks = checked_ranks(config, parent.group());
    if (!(config.timeout >= 0 && config.stall_warning >= 0)) {
      throw Error{COMMLIB_BAD_VALUE, "timeout and stall_warning must not be negative"};
    }
    Settings settings = parent.settings();
    WaitPolicy& policy = settings.wait_policy;
    if (config.timeout) policy.timeout = config.timeout;
    policy.idle_receives &= !config.timeout;
    if (config.stall_warning) policy.stall_warning = config.stall_warning;
    *group =
        new commlib_comm{parent.subgroup(ranks, checked_naming(config, parent.group()), settings)};
  });
}

commlib_status commlib_shrink(commlib_comm* comm, commlib_comm** survivors,
                              const commlib_options* options) {
  return guarded([&] {
    if (!survivors) throw Error{COMMLIB_BAD_VALUE, "survivors must not be NULL"};
    *survivors = nullptr;
    if (read_sized(options).request)
      throw Error{COMMLIB_BAD_VALUE, "shrink cannot be non-blocking"};
    *survivors = new commlib_comm{usable(comm).shrink()};
  });
}

commlib_status commlib_confirm_death(commlib_comm* comm, int32_t member) {
  return guarded([&] { usable(comm).confirm_death(member); });
}

commlib_status commlib_close(commlib_comm* comm) {
  if (!comm || comm->communicator->is_inherited()) return COMMLIB_OK;
  Error aborted = comm->communicator->close();
  return aborted ? set_last_error(std::move(aborted)) : COMMLIB_OK;
}

void commlib_destroy(commlib_comm* comm) {
  if (!comm || comm->communicator->is_inherited()) return;
  comm->communicator->close();
  delete comm;
}

int32_t commlib_rank(const commlib_comm* comm) { return comm->communicator->group().rank; }

int32_t commlib_size(const commlib_comm* comm) { return comm->communicator->group().size; }

int32_t commlib_local_rank(const commlib_comm* comm) {
  return comm->communicator->group().local_rank();
}

int32_t commlib_local_size(const commlib_comm* comm) {
  return comm->communicator->group().local_size;
}

const int32_t* commlib_members(const commlib_comm* comm) {
  return comm->communicator->group().members.data();
}

const char* commlib_job_name(const commlib_comm* comm) { return comm->communicator->job().c_str(); }

const char* commlib_transport(const commlib_comm* comm) {
  return transport_name(comm->communicator->group());
}

const char* commlib_kernel(const commlib_comm* comm) {
  return comm->communicator->settings().kernels->name;
}
