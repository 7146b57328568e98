#include "promotion.h"

#include <cstdlib>
#include <cstring>

#include "result.h"

namespace commlib::python {
namespace {

// NumPy's PyDataMem_Handler (NEP 49). Each array that owns its memory holds one in a capsule.
struct Handler {
  char name[127];
  uint8_t version;
  void* context;
  void* (*malloc)(void* context, size_t size);
  void* (*calloc)(void* context, size_t count, size_t size);
  void* (*realloc)(void* context, void* data, size_t size);
  void (*free)(void* context, void* data, size_t size);
};
constexpr const char* kHandlerCapsule = "mem_handler";
constexpr int kDefaultHandlerSlot = 306;  // in NumPy's table of its C API
constexpr int kOwnsData = 0x4;

// A registered array gets a copy of the default handler that tells the core first. NumPy's default
// itself stays as it is, so other arrays pay nothing. None of these is ever released.
Handler numpys, ours;
PyObject *default_capsule = nullptr, *our_capsule = nullptr;

// Memory that cannot be taken out of shared pages is never given back to its allocator.
void free_array(void* context, void* data, size_t size) {
  if (commlib_unregister_memory(data, false) == COMMLIB_OK) numpys.free(context, data, size);
}

void free_result(void* allocation) {
  if (commlib_unregister_memory(allocation, false) == COMMLIB_OK) std::free(allocation);
}

void* resize_array(void* context, void* data, size_t size) {
  if (commlib_unregister_memory(data, true) != COMMLIB_OK) return nullptr;
  void* resized = numpys.realloc(context, data, size);
  if (resized && size >= least_registered_bytes) commlib_register_memory(resized, size);
  return resized;
}

void register_result(Memory& memory) {
  if (memory.free != std::free || memory.size < least_registered_bytes) return;
  const size_t padding = static_cast<char*>(memory.data) - static_cast<char*>(memory.allocation);
  if (commlib_register_memory(memory.allocation, padding + memory.size) == COMMLIB_OK) {
    memory.free = free_result;
  }
}

size_t least_mapped_bytes() {
  size_t bytes = 0;
  for (int i = 0; std::strcmp(commlib_threshold(i, &bytes), "mapped") != 0;) ++i;
  return bytes;
}

}  // namespace

void start_registering_arrays() {
  if (our_capsule || !numpy_array_type()) return;
  const nb::module_ numpy = nb::module_::import_("numpy");
  const nb::object sample = numpy.attr("empty")(1);
  if (nb::cast<size_t>(sample.type().attr("__basicsize__")) < sizeof(ArrayFields)) return;
  // The module has the second name in NumPy 1.
  const nb::object modules = nb::module_::import_("sys").attr("modules");
  const nb::object core = modules.attr("get")("numpy._core._multiarray_umath",
                                              modules.attr("get")("numpy.core._multiarray_umath"));
  const nb::object api = nb::getattr(core, "_ARRAY_API", nb::none());
  if (!PyCapsule_IsValid(api.ptr(), nullptr)) return;
  auto* const table = static_cast<PyObject***>(PyCapsule_GetPointer(api.ptr(), nullptr));
  PyObject* const capsule = *table[kDefaultHandlerSlot];
  // Otherwise the field has moved, or the program has an allocator of its own.
  if (fields_of(sample).handler != capsule) return;
  ours = numpys = *static_cast<Handler*>(PyCapsule_GetPointer(capsule, kHandlerCapsule));
  if (numpys.version != 1) return;
  ours.realloc = resize_array;
  ours.free = free_array;
  our_capsule = PyCapsule_New(&ours, kHandlerCapsule, nullptr);
  if (!our_capsule) throw nb::python_error();
  default_capsule = capsule;
  least_registered_bytes = least_mapped_bytes();
}

void register_array(const ArrayFields& array) {
  if (bytes_of(array) < least_registered_bytes) return;
  const ArrayFields* owner = &array;
  while (!(owner->flags & kOwnsData)) {
    PyObject* const base = owner->base;
    if (!base) return;
    if (!PyObject_TypeCheck(base, numpy_array_type())) {
      if (nb::isinstance<Memory>(base)) register_result(*nb::inst_ptr<Memory>(base));
      return;
    }
    owner = &fields_of(base);
  }
  if (owner->handler != default_capsule) return;
  const size_t size = bytes_of(*owner);
  if (!size || commlib_register_memory(owner->data, size) != COMMLIB_OK) return;
  const_cast<ArrayFields*>(owner)->handler = Py_NewRef(our_capsule);
  Py_DECREF(default_capsule);
}

}  // namespace commlib::python
