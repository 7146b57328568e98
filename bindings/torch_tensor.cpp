#include "torch_tensor.h"

#include <memory>
#include <utility>

#include "dlpack.h"
#include "imports.h"

namespace commlib::python {
namespace {

// See TorchInterface in commlib.communicator._compat. These are never released.
struct {
  bool is_learnt = false;
  nb::handle tensor, parameter, to_dlpack, is_neg, is_conj, increment_version, untyped_storage;
  const dlpack::ExchangeApi* exchange = nullptr;
} torch;

bool is_true(nb::handle method, nb::handle tensor) { return method(tensor).is(Py_True); }

// PyTorch refuses a tensor that has no plain memory, and the general path then says why.
bool export_tensor(nb::handle object, dlpack::Tensor& exported, nb::object& capsule) {
  if (torch.exchange) {
    if (torch.exchange->describe(object.ptr(), &exported) == 0) return true;
  } else {
    capsule = nb::steal(PyObject_CallFunctionObjArgs(torch.to_dlpack.ptr(), object.ptr(), nullptr));
    if (void* managed = capsule ? PyCapsule_GetPointer(capsule.ptr(), "dltensor") : nullptr) {
      exported = *static_cast<dlpack::Tensor*>(managed);  // its first field
      return true;
    }
  }
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
  PyErr_Clear();
  return false;
}

struct MadeTensor : dlpack::ManagedTensor {
  static constexpr size_t kMostDims = 8;

  void (*free)(void*);
  int64_t shape[kMostDims], strides[kMostDims];
};

}  // namespace

void learn_torch() {
  static Import interface = {"commlib.communicator._compat", "torch_interface"};
  if (torch.is_learnt) return;
  const nb::object found = interface.get()();
  torch.is_learnt = true;
  if (found.is_none()) return;
  const auto field = [&](const char* name) { return nb::getattr(found, name).release(); };
  if (const nb::handle capsule = field("exchange_api"); !capsule.is_none()) {
    const auto* api = static_cast<const dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!api) throw nb::python_error();
    if (api->version.major == 1 && api->describe) torch.exchange = api;
  }
  torch.to_dlpack = field("to_dlpack");
  torch.is_neg = field("is_neg");
  torch.is_conj = field("is_conj");
  torch.increment_version = field("increment_version");
  torch.untyped_storage = field("untyped_storage");
  torch.parameter = field("parameter");
  torch.tensor = field("tensor");
}

bool describe_torch(nb::handle object, commlib_tensor& tensor, int64_t* shape, int64_t* strides) {
  if (!object.type().is(torch.tensor) && !object.type().is(torch.parameter)) return false;
  // First, since the export may point into the tensor, and a mode of PyTorch's can run any code.
  // DLPack knows neither lazy bit, and would export the memory with the wrong sign.
  if (is_true(torch.is_neg, object)) return false;
  dlpack::Tensor exported;
  nb::object capsule;
  if (!export_tensor(object, exported, capsule)) return false;
  const int dtype = dlpack::dtype_of(exported.dtype);
  if (dtype < 0 || exported.device.device_type != COMMLIB_DEVICE_CPU || !exported.data ||
      exported.ndim > COMMLIB_MAX_DIMS || (exported.ndim && !exported.strides)) {
    return false;
  }
  for (int d = 0; d < exported.ndim; ++d) {
    shape[d] = exported.shape[d];
    strides[d] = exported.strides[d] * (exported.dtype.bits / 8);
  }
  tensor = {static_cast<char*>(exported.data) + exported.byte_offset,
            dtype,
            exported.ndim,
            shape,
            strides,
            COMMLIB_DEVICE_CPU,
            0,
            0};
  return dtype < COMMLIB_COMPLEX64 || !is_true(torch.is_conj, object);
}

void increment_version(nb::handle tensor) { torch.increment_version(nb::make_tuple(tensor)); }

nb::object storage_of(nb::handle tensor) { return torch.untyped_storage(tensor); }

nb::object make_torch(void* data, int dtype, std::span<const int64_t> shape, void*& allocation,
                      void (*free)(void*)) {
  if (!torch.exchange || shape.size() > MadeTensor::kMostDims) return {};
  auto* made = new MadeTensor;
  made->version = torch.exchange->version;
  made->context = std::exchange(allocation, nullptr);
  made->free = free;
  made->deleter = [](dlpack::ManagedTensor* self) {
    const std::unique_ptr<MadeTensor> ended(static_cast<MadeTensor*>(self));
    ended->free(ended->context);
  };
  made->flags = 0;
  int64_t stride = 1;
  for (size_t d = shape.size(); d--;) {
    made->shape[d] = shape[d];
    made->strides[d] = std::exchange(stride, stride * std::max<int64_t>(shape[d], 1));
  }
  made->tensor = {data,
                  {COMMLIB_DEVICE_CPU, 0},
                  int32_t(shape.size()),
                  dlpack::type_of(dtype),
                  made->shape,
                  made->strides,
                  0};
  void* object = nullptr;
  if (torch.exchange->to_python(made, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace commlib::python
