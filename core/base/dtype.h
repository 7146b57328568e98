#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "commlib/commlib.h"

namespace commlib {

struct DtypeInfo {
  const char* name;
  size_t size;
  uint64_t hash = 0;  // of an opaque dtype, whose number differs between processes
};

inline constexpr int kDtypeCount = 15;
inline constexpr DtypeInfo kDtypes[kDtypeCount] = {
    {"bool", 1},     {"int8", 1},    {"int16", 2},   {"int32", 4},     {"int64", 8},
    {"uint8", 1},    {"uint16", 2},  {"uint32", 4},  {"uint64", 8},    {"float16", 2},
    {"bfloat16", 2}, {"float32", 4}, {"float64", 8}, {"complex64", 8}, {"complex128", 16}};

inline constexpr int kOpCount = 8;
inline constexpr const char* kOpNames[kOpCount] = {"sum",  "mean", "min", "max",
                                                   "prod", "band", "bor", "bxor"};

constexpr bool is_bitwise(int op) { return op >= COMMLIB_BAND; }

// See commlib_opaque_dtype. Any thread may call these two.
int opaque_dtype(std::string_view name, size_t size);
// Null for an unknown number. It is never freed.
const DtypeInfo* find_opaque_dtype(int dtype);

constexpr bool is_numeric(int dtype) { return dtype >= 0 && dtype < kDtypeCount; }
inline const DtypeInfo* find_dtype(int dtype) {
  return is_numeric(dtype) ? &kDtypes[dtype] : find_opaque_dtype(dtype);
}
constexpr bool is_integral(int dtype) { return dtype < COMMLIB_FLOAT16; }
constexpr bool is_half(int dtype) { return dtype == COMMLIB_FLOAT16 || dtype == COMMLIB_BFLOAT16; }
constexpr bool is_complex(int dtype) {
  return dtype == COMMLIB_COMPLEX64 || dtype == COMMLIB_COMPLEX128;
}

}  // namespace commlib
