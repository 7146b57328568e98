#include "control/job_info.h"

#include <algorithm>
#include <cstring>
#include <iomanip>
#include <map>
#include <string>

#include "base/bytes.h"
#include "base/host.h"
#include "base/random.h"
#include "base/text.h"
#include "control/allgather.h"
#include "control/network_choice.h"
#include "plugins/loader.h"

namespace commlib {
namespace {

// The first exchange. It never changes size, so that any two versions can tell that they differ.
struct Hello {
  char version[32];
  char transport[16];
  Digest host;
  Nonce nonce;
};

struct Contact {
  Address local, tcp;
  cpu_set_t cores;
  double quota;
  Digest key_fingerprint;
  Seconds heartbeat_timeout;
  int32_t pid;
  uint32_t has_seccomp_filter;
  char host_name[72];
  char streams[8];
  char encryption[8];
  char thresholds[256];  // all of them fit, each named once
  uint64_t device_network = 0;
};

std::string plain_host_name(const Contact& contact) {
  std::string name(contact.host_name, strnlen(contact.host_name, sizeof contact.host_name));
  std::ranges::replace_if(
      name, [](char c) { return c < ' ' || c > '~' || c == '"' || c == '\\'; }, '?');
  return name;
}

template <class Message, class Field>
void require_same(const std::vector<Message>& hellos, const char* what, Field field) {
  std::map<std::string, std::vector<int>> ranks;
  for (int r = 0; r < std::ssize(hellos); ++r) {
    const auto& text = hellos[r].*field;
    ranks[std::string(text, strnlen(text, sizeof text))].push_back(r);
  }
  if (ranks.size() == 1) return;
  std::string message = cat("the ranks disagree on the ", what);
  for (const auto& [value, holders] : ranks)
    message += cat("\n  ", format_ranks(holders), "  ", value);
  throw Error{COMMLIB_MISMATCH, message};
}

}  // namespace

std::string job_name(uint64_t job) {
  return cat(std::hex, std::setw(12), std::setfill('0'), job >> 16);
}

JobInfo bootstrap(const commlib_config& config) {
  const std::string transport = config.transport;
  Hello hello = {COMMLIB_VERSION, {}, hmac(config.host_id, host_identity()), random_nonce()};
  transport.copy(hello.transport, sizeof hello.transport);
  const auto hellos = allgather(config, hello);
  require_same(hellos, "version of commlib", &Hello::version);
  require_same(hellos, "transport", &Hello::transport);

  JobInfo job;
  job.me = config.rank;
  job.shared_memory = transport == "auto" || transport == "shm";
  job.encrypts_data = std::string_view(config.encryption) != "off";
  // From every rank's nonce, so that each knows that no earlier job had this key.
  std::string nonces;
  for (const Hello& each : hellos) nonces += bytes_of(each.nonce);
  job.key = hmac({static_cast<const char*>(config.secret), config.secret_size}, nonces);
  // Not from the key, or it could be used to check guesses at the secret.
  std::memcpy(&job.id, hmac(bytes_of(hellos[0].nonce), "job").data(), sizeof job.id);
  std::map<Digest, int> hosts;
  for (int r = 0; r < config.size; ++r) {
    job.members.push_back({hosts.try_emplace(hellos[r].host, r).first->second, {}});
  }
  if (transport == "shm" && hosts.size() > 1) {
    throw Error{COMMLIB_BAD_VALUE, cat("the transport 'shm' needs one host, but the ranks are on ",
                                       hosts.size(), "; use 'auto', 'tcp' or 'ucx'")};
  }

  Contact contact = {{},
                     {},
                     usable_cores(),
                     cpu_quota(),
                     key_fingerprint(job.key),
                     config.heartbeat_timeout,
                     getpid(),
                     has_seccomp_filter(),
                     {},
                     {},
                     {},
                     {}};
  std::to_string(std::max(config.streams, 1)).copy(contact.streams, sizeof contact.streams);
  std::string_view(*config.thresholds ? config.thresholds : "the defaults")
      .copy(contact.thresholds, sizeof contact.thresholds);
  std::string_view(config.encryption).copy(contact.encryption, sizeof contact.encryption);
  gethostname(contact.host_name, sizeof contact.host_name - 1);
  if (config.size > 1 && job.shared_memory) {
    job.listeners.push_back(listen_at(contact.local = Address::local()));
  }
  if (config.size > 1 && (!job.shared_memory || hosts.size() > 1)) {
    contact.tcp = Address::ip(hosts.size() > 1 ? config.address : "127.0.0.1");
    job.listeners.push_back(listen_at(contact.tcp, config.first_port, config.last_port));
  }
  job.device_network = std::make_unique<DeviceNetwork>(config, hosts.size() == 1);
  const bool may_use_nccl_network = hosts.size() > 1 && is_installed(kNcclPluginFile);
  if (may_use_nccl_network) contact.device_network = job.device_network->kind();
  const auto contacts = allgather(config, contact);
  require_same(contacts, "number of streams (COMMLIB_STREAMS)", &Contact::streams);
  require_same(contacts, "encryption (COMMLIB_ENCRYPTION)", &Contact::encryption);
  require_same(contacts, "thresholds (COMMLIB_TUNING)", &Contact::thresholds);

  const int my_host = job.members[job.me].host;
  cpu_set_t cores = contact.cores;
  double quota = contact.quota;
  int neighbours = 0, local_rank = 0;
  std::vector<int> wrong_secret;
  for (int r = 0; r < config.size; ++r) {
    const bool local = job.members[r].host == my_host;
    job.members[r].address = local && job.shared_memory ? contacts[r].local : contacts[r].tcp;
    job.members[r].host_name = plain_host_name(contacts[r]);
    job.members[r].pid = contacts[r].pid;
    job.members[r].device_network = contacts[r].device_network;
    job.heartbeat_timeout = std::max(job.heartbeat_timeout, contacts[r].heartbeat_timeout);
    if (contacts[r].key_fingerprint != contacts[0].key_fingerprint) wrong_secret.push_back(r);
    if (local) {
      CPU_OR(&cores, &cores, &contacts[r].cores);
      quota = std::min(quota, contacts[r].quota);
      job.has_seccomp_filter |= contacts[r].has_seccomp_filter != 0;
      ++neighbours;
      local_rank += r < job.me;
    }
  }
  if (!wrong_secret.empty()) {
    throw Error{COMMLIB_MISMATCH,
                cat("the secret of ", format_ranks(wrong_secret), " differs from that of rank 0")};
  }
  // From every rank's values, because the ranks of a host must choose their algorithms alike.
  job.oversubscribed = neighbours > std::min<double>(CPU_COUNT(&cores), quota);
  job.network = choose_network(config, hosts.size() == 1, local_rank);
  // Now, since another library may be the first to use NCCL.
  if (may_use_nccl_network) job.device_network->open(job);
  return job;
}

}  // namespace commlib
