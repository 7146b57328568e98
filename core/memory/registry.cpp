#include "memory/registry.h"

#include <pthread.h>

#include <atomic>
#include <map>
#include <mutex>

#include "base/error.h"

namespace commlib::registry {
namespace {

struct Registry {
  Registry();

  std::mutex mutex;
  // By the allocation's address, last first.
  std::map<const std::byte*, std::shared_ptr<Region>, std::greater<>> regions;
  std::atomic<bool> is_empty = true;
  bool has_copies = false;  // from a fork
};

// Never destroyed: arrays may outlive static destructors.
Registry& all() {
  static auto* registry = new Registry;
  return *registry;
}

void before_fork() {
  all().mutex.lock();
  for (const auto& entry : all().regions) entry.second->copy_for_child();
  all().has_copies = true;
}

void after_fork_in_child() {
  for (const auto& entry : all().regions) entry.second->switch_to_copy();
  all().mutex.unlock();
}

// These are installed after the handlers of fork_mutex(), so a fork takes this mutex first, as
// everything else does.
Registry::Registry() {
  pthread_atfork(before_fork, [] { all().mutex.unlock(); }, after_fork_in_child);
}

void insert(const void* allocation, std::shared_ptr<Region> region) {
  if (!all().regions.emplace(static_cast<const std::byte*>(allocation), std::move(region)).second) {
    throw Error{COMMLIB_BAD_VALUE, "this memory is registered already"};
  }
  all().is_empty.store(false, std::memory_order_relaxed);
}

// A body begins and ends on a multiple of this, so that it cuts no element.
constexpr size_t kLargestElement = 16;

}  // namespace

void* allocate(size_t size, bool shares) {
  Mapping memory = map_private(std::max<size_t>(size, 1));
  if (!memory) throw_errno("allocate an array");
  auto region = std::make_shared<Region>(std::move(memory));
  const std::lock_guard lock(all().mutex);
  insert(region->start(), region);
  if (shares) region->share_all();
  return region->start();
}

void add(void* allocation, size_t size) {
  auto region = std::make_shared<Region>(static_cast<std::byte*>(allocation), size);
  const std::lock_guard lock(all().mutex);
  insert(allocation, std::move(region));
}

bool remove(void* allocation, bool keeps_values) {
  const std::lock_guard lock(all().mutex);
  const auto found = all().regions.find(static_cast<std::byte*>(allocation));
  if (found == all().regions.end()) return true;
  if (!found->second->restore(keeps_values)) return false;
  all().regions.erase(found);
  all().is_empty.store(all().regions.empty(), std::memory_order_relaxed);
  return true;
}

Lease lease(std::byte* data, size_t size, const Log& log) {
  Registry& registry = all();
  if (registry.is_empty.load(std::memory_order_relaxed)) return {};
  const std::lock_guard lock(registry.mutex);
  if (std::exchange(registry.has_copies, false)) {
    for (const auto& entry : registry.regions) entry.second->drop_copy();
  }
  const auto found = registry.regions.lower_bound(data);
  if (found == registry.regions.end()) return {};
  Region& region = *found->second;
  const int64_t origin = data - region.start();
  const int64_t end = origin + static_cast<int64_t>(size);
  const Range pages = {round_up(origin, page_size()),
                       round_down(std::max<int64_t>(end, 0), page_size())};
  if (pages.begin >= pages.end || pages.end > region.size()) return {};
  if (!region.is_shared(pages)) {
    region.use(pages, found->second.use_count() == 1, log);
    if (!region.is_shared(pages)) return {};
  }
  const Range body = {round_up(pages.begin - origin, kLargestElement),
                      round_down(pages.end - origin, kLargestElement)};
  return {{region.name(), origin, body}, found->second};
}

void detach(const Lease& lease) {
  const Offer& offer = lease.offer;
  const std::lock_guard lock(all().mutex);
  lease.region->detach({round_down(offer.origin + offer.body.begin, page_size()),
                        round_up(offer.origin + offer.body.end, page_size())});
}

size_t promoted_bytes() {
  const std::lock_guard lock(all().mutex);
  return Region::promoted_bytes();
}

}  // namespace commlib::registry
