#include "control/device_network.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include "base/bytes.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"
#include "control/job_info.h"
#include "plugins/loader.h"

namespace commlib {

DeviceNetwork::DeviceNetwork(const commlib_config& config, bool one_host)
    : address_(one_host ? "127.0.0.1" : config.address),
      encrypts_(std::string_view(config.encryption) != "off") {
  job_.address = address_.c_str();
  job_.first_port = config.first_port;
  job_.last_port = config.last_port;
  job_.streams = std::max(config.streams, 1);
  job_.allow_clear = !encrypts_;
  job_.member = config.rank;
  job_.size = config.size;
}

void DeviceNetwork::choose() {
  std::call_once(choosing_, [&] { choice_ = choose_nccl_network(encrypts_); });
}

uint64_t DeviceNetwork::kind() {
  choose();
  uint64_t kind = 0;
  // With encryption off, NCCL's own fallbacks apply.
  if (!encrypts_ && choice_->name != kOwnNcclNetwork) return kind;
  for (const unsigned char letter : choice_->name) kind = mix(kind, std::tolower(letter));
  return kind;
}

void DeviceNetwork::open(const JobInfo& job) {
  choose();
  std::call_once(opening_, [&] {
    if (choice_->name != kOwnNcclNetwork) return;
    std::vector<std::string> names;
    for (const Member& member : job.members) {
      names.push_back(cat("rank ", names.size(), " (", member.host_name, ")"));
    }
    std::vector<const char*> texts;
    for (const std::string& name : names) texts.push_back(name.c_str());
    const Digest key = hmac(bytes_of(job.key), "nccl");
    job_.id = job.id;
    commlib_device_job described = job_;
    described.key = key.data();
    described.names = texts.data();
    try {
      const commlib_device_network_table* plugin = open_plugin_file(kNcclPluginFile).device_network;
      if (const char* problem = plugin->add_job(&described)) throw Error{COMMLIB_FAILED, problem};
      plugin_ = plugin;
    } catch (const Error& error) {
      // CPU tensors do not need it.
      choice_->advice = "commlib's network plugin cannot be used: " + error.message;
    }
  });
}

}  // namespace commlib
