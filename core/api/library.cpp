// The calls that need no communicator.
#include "api/handles.h"
#include "control/nccl_choice.h"
#include "engine/record.h"
#include "plugins/loader.h"

namespace commlib {
namespace {

// Not thread_local: exit handlers run after those are destroyed, and may still call us.
struct LastError {
  Error error;
  std::string reason;
  std::string facts;   // of the last plugin that was checked
  std::string record;  // the last that was read
  NcclChoice nccl;     // the last that was asked for
  commlib_error view = {COMMLIB_OK, 0, nullptr, "", 0, 0, ""};
};

LastError& last_error() {
  static const pthread_key_t key = [] {
    pthread_key_t made;
    pthread_key_create(&made, [](void* last) { delete static_cast<LastError*>(last); });
    return made;
  }();
  if (!pthread_getspecific(key)) pthread_setspecific(key, new LastError);
  return *static_cast<LastError*>(pthread_getspecific(key));
}

}  // namespace

commlib_status set_last_error(Error error) {
  LastError& last = last_error();
  last.error = std::move(error);
  last.reason = last.error.message.substr(0, last.error.reason_size);
  last.view = {last.error.status,       static_cast<int32_t>(last.error.ranks.size()),
               last.error.ranks.data(), last.error.message.c_str(),
               last.error.excluded,     last.error.exited,
               last.reason.c_str()};
  return last.view.status;
}

}  // namespace commlib

using namespace commlib;

const commlib_error* commlib_last_error() { return &last_error().view; }

const char* commlib_version() { return COMMLIB_VERSION; }

const char* const* commlib_kernels() { return runnable_kernels(); }

const char* commlib_dtype_name(int32_t dtype) {
  const DtypeInfo* info = find_dtype(dtype);
  return info ? info->name : nullptr;
}

size_t commlib_dtype_size(int32_t dtype) {
  const DtypeInfo* info = find_dtype(dtype);
  return info ? info->size : 0;
}

commlib_status commlib_opaque_dtype(const char* name, size_t size, int32_t* dtype) {
  return guarded([&] {
    if (!name || !dtype) throw Error{COMMLIB_BAD_VALUE, "name and dtype must not be NULL"};
    *dtype = opaque_dtype(name, size);
  });
}

commlib_status commlib_check_thresholds(const char* text) {
  return guarded([&] { Tuning::parse(text ? text : ""); });
}

const char* commlib_threshold(int32_t index, size_t* bytes) {
  if (index < 0 || index >= std::ssize(thresholds::kAll)) return nullptr;
  *bytes = thresholds::kAll[index].bytes;
  return thresholds::kAll[index].name;
}

commlib_status commlib_check_plugin(const char* name, const char** facts) {
  return guarded([&] {
    if (!name || !facts) throw Error{COMMLIB_BAD_VALUE, "name and facts must not be NULL"};
    *facts = nullptr;
    const commlib_plugin& plugin = open_plugin(name);
    *facts = (last_error().facts = plugin.describe ? plugin.describe() : "{}").c_str();
    probe_plugin(plugin);
  });
}

commlib_status commlib_nccl_network(const char* encryption, const char** name,
                                    const char** description) {
  return guarded([&] {
    if (!name || !description) throw Error{COMMLIB_BAD_VALUE, "the results must not be NULL"};
    *name = *description = nullptr;
    if (!is_installed(kNcclPluginFile)) return;
    NcclChoice& choice = last_error().nccl;
    choice = choose_nccl_network(!encryption || std::string_view(encryption) != "off");
    *name = choice.name.c_str();
    *description = choice.description.c_str();
  });
}

commlib_status commlib_keep_record(void* memory, size_t size) {
  return guarded([&] { record::keep_in(memory, size); });
}

commlib_status commlib_read_record(const void* copy, size_t size, const char** json) {
  return guarded([&] {
    if (!json) throw Error{COMMLIB_BAD_VALUE, "json must not be NULL"};
    *json = nullptr;
    last_error().record =
        copy ? record::describe(std::span(static_cast<const std::byte*>(copy), size))
             : record::describe();
    *json = last_error().record.c_str();
  });
}
