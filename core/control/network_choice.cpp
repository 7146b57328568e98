#include "control/network_choice.h"

#include <poll.h>

#include <map>

#include "base/clock.h"
#include "base/host.h"
#include "control/allgather.h"

namespace commlib {
namespace {

// For a first message over the fabric. Connecting takes milliseconds where it works at all.
constexpr Seconds kTimeForTrial = 10;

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

struct FabricCheck {
  std::string problems;
  bool has_hardware;  // on some rank
};

FabricCheck check_fabrics(const commlib_config& config) {
  struct {
    char fabric[31];
    bool has_hardware;
  } mine = {};
  std::string problems = problems_of(config, [&] {
    mine.has_hardware = has_rdma_device();  // all that is known if the plugin is missing
    const commlib_fabric_info found = load_transport().find_fabric();
    mine.has_hardware = found.fabric || found.has_hardware;
    if (!found.fabric) throw Error{COMMLIB_FAILED, found.problem};
    std::string(found.fabric).copy(mine.fabric, sizeof mine.fabric - 1);
  });
  bool has_hardware = false, alike = true;
  std::vector<std::string> fabrics;
  for (const auto& theirs : allgather(config, mine)) {
    has_hardware |= theirs.has_hardware;
    alike &= fabrics.emplace_back(theirs.fabric) == mine.fabric;
  }
  if (problems.empty() && !alike) problems = "the fabrics differ: " + group_by_text(fabrics);
  return {problems, has_hardware};
}

// Each rank sends to the next. An active port alone proves little: it may be on another switch.
void test_ring(const commlib_config& config, const Network& network, commlib_worker* worker,
               const std::vector<std::string>& addresses) {
  const commlib_transport_table& table = network.table;
  const int next = (config.rank + 1) % config.size;
  const int previous = (config.rank + config.size - 1) % config.size;
  table.connect(worker, next, addresses[next].data());
  if (previous != next) table.connect(worker, previous, addresses[previous].data());
  bool sent = false, received = false;
  table.receive(worker, previous, 0, 0, &received);
  table.send(worker, next, 0, nullptr, 0, true, &sent);
  const Seconds deadline = now() + std::min(kTimeForTrial, config.timeout / 2);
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

std::string test_network(const commlib_config& config, const Network& network) {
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
  return problems_of(config, [&] { test_ring(config, network, worker.get(), addresses); });
}

}  // namespace

std::unique_ptr<Network> choose_network(const commlib_config& config, bool one_host,
                                        int local_rank) {
  std::unique_ptr<Network> network;
  const auto open = [&](commlib_scope scope) {
    return problems_of(config,
                       [&] { network = std::make_unique<Network>(config, scope, local_rank); });
  };
  const std::string transport = config.transport;
  if (transport == kNetworkPlugin) {
    const std::string problems = open(one_host ? COMMLIB_ONE_HOST : COMMLIB_ANY_NETWORK);
    if (problems.empty()) return network;
    throw Error{COMMLIB_FAILED, cat("the transport '", transport, "' fails on ", problems)};
  }
  if (transport != "auto" || one_host) return nullptr;

  auto [problems, has_hardware] = check_fabrics(config);
  if (problems.empty()) problems = open(COMMLIB_FABRIC_ONLY);
  if (problems.empty()) problems = test_network(config, *network);
  if (problems.empty()) return network;
  if (config.rank == 0) {
    const Log log(config);
    const std::string message = "using TCP between hosts, not RDMA: " + problems;
    has_hardware ? log.warning(message) : log.info(message);
  }
  return nullptr;
}

}  // namespace commlib
