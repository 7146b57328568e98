// The parts of DLPack's ABI that nanobind does not declare, and our dtypes in its terms.
#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>

#include "errors.h"

namespace commlib::python::dlpack {

using Code = nb::dlpack::dtype_code;
using Tensor = nb::dlpack::dltensor;

struct Version {
  uint32_t major, minor;
};

// DLManagedTensorVersioned
struct ManagedTensor {
  Version version;
  void* context;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// DLPackExchangeAPI, of the major version 1. A function that fails leaves a Python exception.
struct ExchangeApi {
  Version version;
  const void* earlier_version;
  const void* allocate;
  const void* to_managed_tensor;
  int (*to_python)(ManagedTensor* tensor, void** object);  // which takes the tensor over
  int (*describe)(void* object, Tensor* tensor);           // may be null
};

// By commlib_dtype.
inline constexpr struct {
  Code code;
  uint8_t bits;
} kTypes[] = {{Code::Bool, 8},   {Code::Int, 8},      {Code::Int, 16},     {Code::Int, 32},
              {Code::Int, 64},   {Code::UInt, 8},     {Code::UInt, 16},    {Code::UInt, 32},
              {Code::UInt, 64},  {Code::Float, 16},   {Code::Bfloat, 16},  {Code::Float, 32},
              {Code::Float, 64}, {Code::Complex, 64}, {Code::Complex, 128}};

inline nb::dlpack::dtype type_of(int dtype) {
  return {static_cast<uint8_t>(kTypes[dtype].code), kTypes[dtype].bits, 1};
}

// Negative if it is not ours.
inline int dtype_of(nb::dlpack::dtype type) {
  for (int dtype = std::ssize(kTypes) - 1; dtype >= 0; --dtype) {
    if (type == type_of(dtype)) return dtype;
  }
  return -1;
}

}  // namespace commlib::python::dlpack
