#include "base/host.h"

#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <limits>

#include "base/text.h"

namespace commlib {

std::string host_identity() {
  std::string boot;
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot)) {
    char name[256] = {};
    gethostname(name, sizeof name - 1);
    boot = name;
  }
  struct stat network = {};
  stat("/proc/self/ns/net", &network);
  return cat(boot, "/", network.st_ino);
}

cpu_set_t usable_cores() {
  cpu_set_t cores;
  // It fails only on a machine with more cores than the set can hold.
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) std::memset(&cores, 0xff, sizeof cores);
  return cores;
}

std::vector<int> list_cores(const cpu_set_t& cores) {
  std::vector<int> list;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) list.push_back(core);
  }
  return list;
}

// Not with prctl, which the filter might forbid too.
bool has_seccomp_filter() {
  std::ifstream status("/proc/thread-self/status");
  if (!status) return true;
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("Seccomp:")) return !line.ends_with("\t0");
  }
  return false;  // The kernel has no seccomp.
}

double cpu_quota() {
  double cores = std::numeric_limits<double>::infinity();
  double quota = 0, period = 0;
  const auto note = [&](bool found) {
    if (found && quota > 0 && period > 0) cores = std::min(cores, quota / period);
  };
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const size_t slash = line.find(":/");
    const bool unified = line.starts_with("0::");
    if (slash == std::string::npos || (!unified && line.find("cpuacct") > slash)) continue;
    // Every ancestor's limit applies too.
    for (std::string path = line.substr(slash + 1);; path.resize(path.rfind('/'))) {
      if (unified) {
        note(!!(std::ifstream("/sys/fs/cgroup" + path + "/cpu.max") >> quota >> period));
      } else {
        note(std::ifstream("/sys/fs/cgroup/cpu" + path + "/cpu.cfs_quota_us") >> quota &&
             std::ifstream("/sys/fs/cgroup/cpu" + path + "/cpu.cfs_period_us") >> period);
      }
      if (path.empty()) break;
    }
  }
  return cores;
}

bool has_rdma_device() {
  std::error_code absent;
  return !std::filesystem::is_empty("/sys/class/infiniband", absent) && !absent;
}

size_t total_memory() {
  struct sysinfo info = {};
  sysinfo(&info);
  return (info.totalram + info.totalswap) * info.mem_unit;
}

}  // namespace commlib
