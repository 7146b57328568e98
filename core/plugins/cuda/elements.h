// Each dtype's arithmetic on a device, with the results that the CPU's kernels give.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "commlib/commlib.h"

#define COMMLIB_KERNEL_CODE __device__ __forceinline__

namespace commlib::cuda {

// Not `bool`, because a tensor's true may be any byte but zero.
struct Boolean {
  uint8_t byte;
};

template <class Real>
struct Complex {
  Real real, imaginary;
};

// Calls `use` with a value of the dtype's type.
template <class Use>
void with_type(int dtype, Use use) {
  // clang-format off
  switch (dtype) {
    case COMMLIB_BOOL:       return use(Boolean{});
    case COMMLIB_INT8:       return use(int8_t{});
    case COMMLIB_INT16:      return use(int16_t{});
    case COMMLIB_INT32:      return use(int32_t{});
    case COMMLIB_INT64:      return use(int64_t{});
    case COMMLIB_UINT8:      return use(uint8_t{});
    case COMMLIB_UINT16:     return use(uint16_t{});
    case COMMLIB_UINT32:     return use(uint32_t{});
    case COMMLIB_UINT64:     return use(uint64_t{});
    case COMMLIB_FLOAT16:    return use(__half{});
    case COMMLIB_BFLOAT16:   return use(__nv_bfloat16{});
    case COMMLIB_FLOAT32:    return use(float{});
    case COMMLIB_FLOAT64:    return use(double{});
    case COMMLIB_COMPLEX64:  return use(Complex<float>{});
    case COMMLIB_COMPLEX128: return use(Complex<double>{});
  }
  // clang-format on
}

// 16-bit floats are computed in float32, and rounded once.
template <class T>
COMMLIB_KERNEL_CODE auto widen(T value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

template <class T, class Wide>
COMMLIB_KERNEL_CODE T narrow(Wide value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// The rest take widened values.

template <class T>
COMMLIB_KERNEL_CODE T combine(int op, T a, T b) {
  // A NaN in either wins, as in NumPy.
  if (op == COMMLIB_MIN) return a < b || a != a ? a : b;
  if (op == COMMLIB_MAX) return a > b || a != a ? a : b;
  // Integers wrap around.
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  using Operand = std::conditional_t<std::is_integral_v<T>, Bits, T>;
  return T(op == COMMLIB_PROD ? Operand(a) * Operand(b) : Operand(a) + Operand(b));
}

COMMLIB_KERNEL_CODE Boolean combine(int op, Boolean a, Boolean b) {
  return {op == COMMLIB_SUM || op == COMMLIB_MAX ? a.byte || b.byte : a.byte && b.byte};
}

template <class Real>
COMMLIB_KERNEL_CODE Complex<Real> combine(int op, Complex<Real> a, Complex<Real> b) {
  if (op != COMMLIB_PROD) return {a.real + b.real, a.imaginary + b.imaginary};
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

// Only floats have a mean.
template <class T>
COMMLIB_KERNEL_CODE T divided(T value, double divisor) {
  if constexpr (std::is_floating_point_v<T>) value /= T(divisor);
  return value;
}

template <class Real>
COMMLIB_KERNEL_CODE Complex<Real> divided(Complex<Real> value, double divisor) {
  return {divided(value.real, divisor), divided(value.imaginary, divisor)};
}

// Integers are scaled in double precision, and truncated.
template <class T>
COMMLIB_KERNEL_CODE T times(T value, double factor) {
  if constexpr (std::is_integral_v<T>) value = T(double(value) * factor);
  if constexpr (std::is_floating_point_v<T>) value *= T(factor);
  return value;
}

template <class Real>
COMMLIB_KERNEL_CODE Complex<Real> times(Complex<Real> value, double factor) {
  return {times(value.real, factor), times(value.imaginary, factor)};
}

}  // namespace commlib::cuda
