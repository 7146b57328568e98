// Memory that the ranks of a host can use directly.
#include "api/handles.h"
#include "base/host.h"
#include "memory/registry.h"

using namespace commlib;

commlib_status commlib_empty(commlib_comm* comm, const commlib_tensor* like, void** data,
                             const commlib_options* options) {
  return guarded([&] {
    if (!like || !data) throw Error{COMMLIB_BAD_VALUE, "like and data must not be NULL"};
    *data = nullptr;
    const Communicator& communicator = usable(comm);
    if (read_sized(options).request) throw Error{COMMLIB_BAD_VALUE, "empty cannot be non-blocking"};
    commlib_tensor described = *like;
    described.data = data;  // any address will do: it is never read
    View view;
    view.assign(described, "the array");
    if (view.shape().device) throw Error{COMMLIB_BAD_TYPE, "empty gives only the host's memory"};
    if (view.bytes() > total_memory()) {
      throw Error{COMMLIB_BAD_VALUE,
                  cat("the shape ", view.shape().text(), " needs more memory than this host has")};
    }
    const bool shares = communicator.can_share_memory() && view.bytes() >= thresholds::kMappedPages;
    *data = registry::allocate(view.bytes(), shares);
  });
}

void commlib_free(void* data) { registry::remove(data, false); }

commlib_status commlib_register_memory(void* data, size_t size) {
  return guarded([&] {
    if (!data) throw Error{COMMLIB_BAD_VALUE, "data must not be NULL"};
    registry::add(data, size);
  });
}

commlib_status commlib_unregister_memory(void* data, int keeps_values) {
  return guarded([&] {
    if (!registry::remove(data, keeps_values)) throw_errno("take memory out of shared pages");
  });
}

void commlib_mapped_bytes(uint64_t* promoted, uint64_t* used) {
  if (promoted) *promoted = registry::promoted_bytes();
  if (used) *used = PeerAccess::total_bytes;
}
