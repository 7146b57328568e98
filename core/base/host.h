// What this process can learn about the machine that it runs on.
#pragma once

#include <sched.h>

#include <string>
#include <vector>

namespace commlib {

// Equal for processes that can pass descriptors to each other: one kernel, one network namespace.
std::string host_identity();

cpu_set_t usable_cores();
std::vector<int> list_cores(const cpu_set_t& cores);

// The cores' worth of time that this process's control groups allow; infinite without a limit.
double cpu_quota();

// Whether this thread may be under one. There is no safe way to learn what a filter forbids.
bool has_seccomp_filter();

// Whether the kernel knows of one, usable or not.
bool has_rdma_device();

// Memory and swap together, in bytes.
size_t total_memory();

}  // namespace commlib
