#include "control/network_choice.h"

#include <poll.h>

#include <cstdlib>
#include <map>
#include <sstream>

#include "base/clock.h"
#include "base/host.h"
#include "control/allgather.h"

namespace commlib {
namespace {

// For a first message over the fabric. Connecting takes milliseconds where it works at all.
constexpr Seconds kTimeForTrial = 10;
// Each that fails may delay the job's start by that long.
constexpr size_t kMostTrials = 4;

// "ranks 0-2: this; rank 5: that", for the ranks whose text is not empty.
std::string group_by_text(const std::vector<std::string>& texts) {
  std::map<std::string, std::vector<int>> ranks;
  for (int r = 0; r < std::ssize(texts); ++r) {
    if (!texts[r].empty()) ranks[texts[r]].push_back(r);
  }
  std::string all;
  for (const auto& [text, holders] : ranks) {
    all += cat(all.empty() ? "" : "; ", format_ranks(holders), ": ", text);
  }
  return all;
}

// Runs `step`, and returns what went wrong on any rank.
template <class Step>
std::string problems_of(const commlib_config& config, Step step) {
  std::string problem;
  try {
    step();
  } catch (const Error& error) {
    problem = error.message;
  }
  return group_by_text(allgather_texts(config, problem));
}

// One rank's commlib_fabric.
struct Fabric {
  std::string name, devices;
  uint32_t mbps;
};

struct FabricCheck {
  std::vector<std::vector<Fabric>> by_rank;  // the best first
  std::string problems;                      // of the ranks that have none
  bool has_hardware;                         // on some rank
};

FabricCheck check_fabrics(const commlib_config& config, int local_rank) {
  FabricCheck check = {};
  char has_hardware = has_rdma_device();  // all that is known if the plugin is missing
  std::string mine;
  check.problems = problems_of(config, [&] {
    const commlib_fabric_info found = load_transport().find_fabrics(local_rank);
    has_hardware = found.count || found.has_hardware;
    if (!found.count) throw Error{COMMLIB_FAILED, found.problem};
    for (size_t i = 0; i < found.count; ++i) {
      const commlib_fabric& fabric = found.fabrics[i];
      mine += cat(fabric.name, "\n", fabric.devices, "\n", fabric.mbps, "\n");
    }
  });
  check.has_hardware = std::ranges::max(allgather(config, has_hardware));
  for (const std::string& text : allgather_texts(config, mine)) {
    std::vector<Fabric>& theirs = check.by_rank.emplace_back();
    std::istringstream lines(text);
    for (std::string name, devices, mbps;
         std::getline(lines, name) && std::getline(lines, devices) && std::getline(lines, mbps);) {
      theirs.push_back({name, devices, static_cast<uint32_t>(std::atol(mbps.c_str()))});
    }
  }
  return check;
}

std::string describe_best_fabrics(const FabricCheck& check) {
  std::vector<std::string> names;
  for (const auto& theirs : check.by_rank) names.push_back(theirs.empty() ? "" : theirs[0].name);
  return "the fabrics differ: " + group_by_text(names);
}

// A fabric that every rank has.
struct SharedFabric {
  std::string name;
  std::vector<std::string> devices;  // by rank
  uint32_t mbps = UINT32_MAX;        // of the slowest rank
  bool forgoes_faster = false;       // some rank has faster devices on another fabric
};

// Those worth a trial: the fastest first, and otherwise in rank 0's order. All ranks get the same.
std::vector<SharedFabric> shared_fabrics(const FabricCheck& check) {
  std::vector<SharedFabric> shared;
  for (const Fabric& wanted : check.by_rank[0]) {
    SharedFabric fabric = {wanted.name, {}};
    for (const auto& theirs : check.by_rank) {
      const auto found = std::ranges::find(theirs, wanted.name, &Fabric::name);
      if (found == theirs.end()) break;
      fabric.devices.push_back(found->devices);
      fabric.mbps = std::min(fabric.mbps, found->mbps);
      fabric.forgoes_faster |= found->mbps < theirs[0].mbps && found->devices != theirs[0].devices;
    }
    if (fabric.devices.size() == check.by_rank.size()) shared.push_back(std::move(fabric));
  }
  std::ranges::stable_sort(shared, std::greater(), &SharedFabric::mbps);
  std::vector<SharedFabric> distinct;
  for (SharedFabric& fabric : shared) {
    if (distinct.size() < kMostTrials &&
        !std::ranges::count(distinct, fabric.devices, &SharedFabric::devices)) {
      distinct.push_back(std::move(fabric));
    }
  }
  return distinct;
}

// Each rank sends to the next. An active port alone proves little: it may be on another switch.
void test_ring(const commlib_config& config, const Network& network, commlib_worker* worker,
               const std::vector<std::string>& addresses, Seconds limit) {
  const commlib_transport_table& table = network.table;
  const int next = (config.rank + 1) % config.size;
  const int previous = (config.rank + config.size - 1) % config.size;
  table.connect(worker, next, addresses[next].data());
  if (previous != next) table.connect(worker, previous, addresses[previous].data());
  bool sent = false, received = false;
  table.receive(worker, previous, 0, 0, &received);
  table.send(worker, next, 0, nullptr, 0, true, &sent);
  const Seconds deadline = now() + limit;
  const auto peer = [&] { return sent ? previous : next; };
  while (!(sent && received) && !table.failure(worker, peer())) {
    const bool is_late = now() >= deadline;
    if (table.progress(worker)) continue;
    if (is_late) break;
    poll(nullptr, 0, 1);
  }
  if (sent && received) return;
  const char* failure = table.failure(worker, peer());
  const std::string why = failure ? failure : "no answer";
  table.abandon(worker);
  throw Error{COMMLIB_FAILED, "a trial message did not get through: " + why};
}

std::string test_network(const commlib_config& config, const Network& network, Seconds limit) {
  Network::Worker worker(nullptr, nullptr);
  const std::string problems = problems_of(config, [&] {
    constexpr size_t kAnyWindow = 4096;
    // A transfer of the trial is a flag, and its message is empty.
    worker = network.open_worker({config.rank, config.size, kAnyWindow,
                                  [](void* done, size_t) { *static_cast<bool*>(done) = true; },
                                  [](void*, size_t) -> void* { return nullptr; },
                                  [](void*, int32_t, uint64_t) {}, nullptr});
  });
  if (!problems.empty()) return problems;
  const auto addresses = allgather_texts(config, network.address_of(worker));
  return problems_of(config, [&] { test_ring(config, network, worker.get(), addresses, limit); });
}

struct TrialResult {
  const SharedFabric* fabric = nullptr;  // the first that passed
  std::unique_ptr<Network> network;      // open on it
  std::string problems;                  // of those before it
};

TrialResult try_fabrics(const commlib_config& config, const std::vector<SharedFabric>& fabrics) {
  TrialResult result;
  for (const SharedFabric& fabric : fabrics) {
    const Seconds limit = std::min(kTimeForTrial, config.timeout / 2 / fabrics.size());
    std::unique_ptr<Network> network;
    std::string problems = problems_of(config, [&] {
      network = std::make_unique<Network>(config, COMMLIB_FABRIC_ONLY, fabric.devices[config.rank]);
    });
    if (problems.empty()) problems = test_network(config, *network, limit);
    if (problems.empty()) return {&fabric, std::move(network), result.problems};
    result.problems += cat(result.problems.empty() ? "" : "; ", "on ", fabric.name, ", ", problems);
  }
  return result;
}

void warn_unless_best(const commlib_config& config, const FabricCheck& check,
                      const SharedFabric& taken, const std::string& failed_trials) {
  if (config.rank != 0 || (failed_trials.empty() && !taken.forgoes_faster)) return;
  Log(config).warning(cat("using RDMA on ", taken.name, ", which is not the first choice: ",
                          failed_trials.empty() ? describe_best_fabrics(check) : failed_trials));
}

// For a job that has asked for the plugin by name, and so takes it even if no trial passes.
std::string choose_devices(const commlib_config& config, int local_rank) {
  const FabricCheck check = check_fabrics(config, local_rank);
  const std::vector<SharedFabric> fabrics = shared_fabrics(check);
  if (fabrics.empty()) {
    const std::vector<Fabric>& mine = check.by_rank[config.rank];
    return mine.empty() ? "" : mine[0].devices;
  }
  const TrialResult trial = fabrics.size() > 1 ? try_fabrics(config, fabrics) : TrialResult{};
  const SharedFabric& taken = trial.fabric ? *trial.fabric : fabrics[0];
  if (config.rank == 0 && !trial.fabric && !trial.problems.empty()) {
    Log(config).warning(cat("taking ", taken.name, ", although no trial passed: ", trial.problems));
  }
  warn_unless_best(config, check, taken, trial.fabric ? trial.problems : "");
  return taken.devices[config.rank];
}

}  // namespace

std::unique_ptr<Network> choose_network(const commlib_config& config, bool one_host,
                                        int local_rank) {
  const std::string transport = config.transport;
  if (transport == kNetworkPlugin) {
    const commlib_scope scope = one_host ? COMMLIB_ONE_HOST : COMMLIB_ANY_NETWORK;
    const std::string devices = one_host ? "" : choose_devices(config, local_rank);
    std::unique_ptr<Network> network;
    const std::string problems =
        problems_of(config, [&] { network = std::make_unique<Network>(config, scope, devices); });
    if (problems.empty()) return network;
    throw Error{COMMLIB_FAILED, cat("the transport '", transport, "' fails on ", problems)};
  }
  if (transport != "auto" || one_host) return nullptr;

  const FabricCheck check = check_fabrics(config, local_rank);
  const std::vector<SharedFabric> fabrics = shared_fabrics(check);
  TrialResult trial = try_fabrics(config, fabrics);
  if (trial.fabric) {
    warn_unless_best(config, check, *trial.fabric, trial.problems);
  } else if (config.rank == 0) {
    std::string problems = fabrics.empty() ? check.problems : trial.problems;
    if (problems.empty()) problems = describe_best_fabrics(check);
    const Log log(config);
    const std::string message = "using TCP between hosts, not RDMA: " + problems;
    check.has_hardware ? log.warning(message) : log.info(message);
  }
  return std::move(trial.network);
}

}  // namespace commlib
