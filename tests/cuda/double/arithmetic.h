// NCCL's reductions, with the habits that set them apart from NumPy's.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <nccl.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "double.h"

inline size_t size_of(ncclDataType_t type) {
  constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return kSizes[type];
}

// Every step rounds to the type, a NaN loses a comparison, and a scaled sum, such as an average,
// rounds its scale to the type too.
template <class T>
void reduce_as(const std::vector<const char*>& inputs, char* out, size_t count, ncclRedOp_t op,
               double scale, auto widen, auto narrow) {
  using Wide = decltype(widen(T{}));
  require(op < ncclAvg || std::is_floating_point_v<Wide>, "the plugin averages only floats");
  const auto load = [&](const char* input, size_t i) {
    T value;
    std::memcpy(&value, input + i * sizeof value, sizeof value);
    return widen(op >= ncclAvg ? narrow(widen(value) * widen(narrow(scale))) : value);
  };
  for (size_t i = 0; i < count; ++i) {
    Wide total = load(inputs[0], i);
    for (size_t r = 1; r < inputs.size(); ++r) {
      using Operand = std::conditional_t<std::is_integral_v<Wide>, uint64_t, Wide>;
      const Wide next = load(inputs[r], i);
      if (op == ncclMin || op == ncclMax) {
        if (total != total || (op == ncclMin ? next < total : next > total)) total = next;
      } else {
        total = widen(narrow(op == ncclProd ? Operand(total) * next : Operand(total) + next));
      }
    }
    const T result = narrow(total);
    std::memcpy(out + i * sizeof result, &result, sizeof result);
  }
}

inline void reduce(const std::vector<const char*>& inputs, char* out, size_t count,
                   ncclDataType_t type, ncclRedOp_t op, double scale) {
  const auto plain = [&]<class T>(T) {
    const auto same = [](auto value) { return static_cast<T>(value); };
    reduce_as<T>(inputs, out, count, op, scale, same, same);
  };
  // clang-format off
  switch (type) {
    case ncclInt8:     return plain(int8_t{});
    case ncclUint8:    return plain(uint8_t{});
    case ncclInt32:    return plain(int32_t{});
    case ncclUint32:   return plain(uint32_t{});
    case ncclInt64:    return plain(int64_t{});
    case ncclUint64:   return plain(uint64_t{});
    case ncclFloat32:  return plain(float{});
    case ncclFloat64:  return plain(double{});
    case ncclFloat16:  return reduce_as<__half>(inputs, out, count, op, scale, __half2float,
                                                __float2half_rn);
    case ncclBfloat16: return reduce_as<__nv_bfloat16>(inputs, out, count, op, scale, __bfloat162float,
                                                       __float2bfloat16_rn);
  }
  // clang-format on
}
