// The reductions, written once over the compiler's vector types, and compiled once for each
// instruction set. An instruction set brings its vector width and its float16 conversions.
//
// Everything here has internal linkage and calls no inline library function: the linker could
// otherwise pick an AVX-512 copy of it for the whole library.
#pragma once

#include <cstdint>

#include "kernels/kernels.h"

namespace commlib {
namespace {

template <class T, size_t Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, size_t Bytes>
using Vector = typename VectorOf<T, Bytes>::type;

template <class T>
T load_as(const std::byte* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store_as(std::byte* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// A format widens kBytes of memory to a Value that can be computed with, and narrows it back.
template <class T, size_t Width>
struct Plain {
  using Value = Vector<T, Width>;
  using Scalar = T;
  static constexpr size_t kBytes = Width;
  static Value load(const std::byte* from) { return load_as<Value>(from); }
  static void store(std::byte* to, Value value) { store_as(to, value); }
};

template <size_t Width>
struct Bool : Plain<int8_t, Width> {
  using Value = Vector<int8_t, Width>;
  static Value load(const std::byte* from) { return (load_as<Value>(from) != 0) & 1; }
};

// The base of each instruction set's float16 format.
template <size_t Width>
struct Widened {
  using Value = Vector<float, Width>;
  using Scalar = float;
  static constexpr size_t kBytes = Width / 2;
};

// bfloat16 is the upper half of a float32. A vector of them is two vectors of floats, the even and
// the odd elements, which needs no shuffle either way.
template <size_t Width>
struct BFloat16 {
  using Floats = Vector<float, Width>;
  using Bits = Vector<uint32_t, Width>;
  using Scalar = float;
  struct Value {
    Floats even, odd;
  };
  static constexpr size_t kBytes = Width;

  static Value load(const std::byte* from) {
    const auto bits = load_as<Bits>(from);
    return {Floats(bits << 16), Floats(bits & 0xffff0000)};
  }
  // To the nearest, ties to even. A NaN needs no care: its low half is zero, so nothing carries.
  static Bits round(Floats value) { return Bits(value) + 0x7fff + (Bits(value) >> 16 & 1); }
  static void store(std::byte* to, Value value) {
    store_as(to, round(value.even) >> 16 | (round(value.odd) & 0xffff0000));
  }
};

template <class T>
struct Complex {
  struct Value {
    T real, imag;
    Value operator*(Value other) const {
      return {real * other.real - imag * other.imag, real * other.imag + imag * other.real};
    }
  };
  static constexpr size_t kBytes = sizeof(Value);
  static Value load(const std::byte* from) { return load_as<Value>(from); }
  static void store(std::byte* to, Value value) { store_as(to, value); }
};

// As in NumPy, a NaN wins a minimum or maximum.
template <int Op, class V>
V combine(V a, V b) {
  if constexpr (requires { a.even; }) {
    return {combine<Op>(a.even, b.even), combine<Op>(a.odd, b.odd)};
  } else if constexpr (Op == COMMLIB_PROD) {
    return a * b;
  } else if constexpr (Op == COMMLIB_MIN) {
    return a != a ? a : (a < b ? a : b);
  } else if constexpr (Op == COMMLIB_MAX) {
    return a != a ? a : (a > b ? a : b);
  } else if constexpr (Op == COMMLIB_BAND) {
    return a & b;
  } else if constexpr (Op == COMMLIB_BOR) {
    return a | b;
  } else if constexpr (Op == COMMLIB_BXOR) {
    return a ^ b;
  } else {
    return a + b;
  }
}

template <class V, class T>
V divide(V sum, T divisor) {
  if constexpr (requires { sum.even; }) {
    return {sum.even / divisor, sum.odd / divisor};
  } else {
    return sum / divisor;
  }
}

// Reduces `Count` vectors, reading each source through `load` and writing through `store`.
template <class Format, int Op, int Count, class Load, class Store>
[[gnu::always_inline]] inline void reduce_block(const Reduction& r, size_t at, Load load,
                                                Store store) {
  typename Format::Value values[Count];
  const std::byte* first = r.sources[0] + at;
  for (int v = 0; v < Count; ++v) values[v] = load(first + v * Format::kBytes);
  for (int s = 1; s < r.source_count; ++s) {
    const std::byte* source = r.sources[s] + at;
    for (int v = 0; v < Count; ++v) {
      values[v] = combine<Op>(values[v], load(source + v * Format::kBytes));
    }
  }
  if constexpr (Op == COMMLIB_MEAN) {
    const auto divisor = static_cast<typename Format::Scalar>(r.divisor);
    for (int v = 0; v < Count; ++v) values[v] = divide(values[v], divisor);
  }
  for (int t = 0; t < r.target_count; ++t) {
    std::byte* target = r.targets[t] + at;
    for (int v = 0; v < Count; ++v) store(target + v * Format::kBytes, values[v]);
  }
}

template <class Format, int Op, class Load, class Store>
[[gnu::always_inline]] inline void reduce_lines(const Reduction& r, size_t at, Load load,
                                                Store store) {
  constexpr size_t kLine = 64, kAhead = 1024, kBytes = 4 * Format::kBytes;
  for (int s = 0; r.hints.prefetches && s < r.source_count; ++s) {
    for (size_t line = 0; line < kBytes; line += kLine) {
      __builtin_prefetch(r.sources[s] + at + kAhead + line);
    }
  }
  reduce_block<Format, Op, 4>(r, at, load, store);
  for (int s = 0; s < r.hints.taken_count; ++s) {
    volatile std::byte* const source = const_cast<std::byte*>(r.hints.taken[s]) + at;
    for (size_t line = 0; line < kBytes; line += kLine) source[line] = std::byte(source[line]);
  }
}

// The bulk of a reduction with this many sources and targets, whose pointers then stay in
// registers. Returns the bytes done.
template <class Format, int Op, int Sources, int Targets>
size_t reduce_fixed(const Reduction& given, auto load, auto store) {
  if (given.source_count != Sources || given.target_count != Targets) return 0;
  const std::byte* sources[Sources];
  std::byte* targets[Targets];
  for (int i = 0; i < Sources; ++i) sources[i] = given.sources[i];
  for (int i = 0; i < Targets; ++i) targets[i] = given.targets[i];
  const Reduction r = {targets, Targets, sources, Sources, given.bytes, given.divisor, given.hints};
  size_t at = 0;
  for (; at + 4 * Format::kBytes <= r.bytes; at += 4 * Format::kBytes) {
    reduce_lines<Format, Op>(r, at, load, store);
  }
  return at;
}

template <class Format, int Op>
void reduce(const Reduction& reduction) {
  using Value = typename Format::Value;
  static constexpr size_t kBytes = Format::kBytes;
  const Reduction r = reduction;  // a copy, which the stores cannot alias
  const auto load = [](const std::byte* from) { return Format::load(from); };
  const auto store = [](std::byte* to, Value value) { Format::store(to, value); };
  size_t at = 0;
  if constexpr (Op == COMMLIB_SUM || Op == COMMLIB_MEAN) {
    // A copy, a `take`, and a reduction of two ranks.
    at = reduce_fixed<Format, Op, 1, 1>(r, load, store) +
         reduce_fixed<Format, Op, 1, 2>(r, load, store) +
         reduce_fixed<Format, Op, 2, 1>(r, load, store) +
         reduce_fixed<Format, Op, 2, 2>(r, load, store);
  }
  for (; at + 4 * kBytes <= r.bytes; at += 4 * kBytes) {
    reduce_lines<Format, Op>(r, at, load, store);
  }
  for (; at + kBytes <= r.bytes; at += kBytes) reduce_block<Format, Op, 1>(r, at, load, store);
  const size_t tail = r.bytes - at;
  if (!tail) return;
  // The tail is padded to a vector, so that no scalar twin of the arithmetic is needed.
  reduce_block<Format, Op, 1>(
      r, at,
      [tail](const std::byte* from) {
        std::byte padded[kBytes] = {};
        __builtin_memcpy(padded, from, tail);
        return Format::load(padded);
      },
      [tail](std::byte* to, Value value) {
        std::byte padded[kBytes];
        Format::store(padded, value);
        __builtin_memcpy(to, padded, tail);
      });
}

template <class Format>
constexpr void add_floats(Kernel* row) {
  row[COMMLIB_SUM] = reduce<Format, COMMLIB_SUM>;
  row[COMMLIB_MEAN] = reduce<Format, COMMLIB_MEAN>;
  row[COMMLIB_MIN] = reduce<Format, COMMLIB_MIN>;
  row[COMMLIB_MAX] = reduce<Format, COMMLIB_MAX>;
  row[COMMLIB_PROD] = reduce<Format, COMMLIB_PROD>;
}

// Sums and products wrap around, which C++ defines only for unsigned types.
template <class T, class Unsigned, size_t Width>
constexpr void add_integers(Kernel* row) {
  row[COMMLIB_SUM] = reduce<Plain<Unsigned, Width>, COMMLIB_SUM>;
  row[COMMLIB_MIN] = reduce<Plain<T, Width>, COMMLIB_MIN>;
  row[COMMLIB_MAX] = reduce<Plain<T, Width>, COMMLIB_MAX>;
  row[COMMLIB_PROD] = reduce<Plain<Unsigned, Width>, COMMLIB_PROD>;
  row[COMMLIB_BAND] = reduce<Plain<uint64_t, Width>, COMMLIB_BAND>;
  row[COMMLIB_BOR] = reduce<Plain<uint64_t, Width>, COMMLIB_BOR>;
  row[COMMLIB_BXOR] = reduce<Plain<uint64_t, Width>, COMMLIB_BXOR>;
}

template <class T, size_t Width>
constexpr void add_complex(Kernel* row) {
  row[COMMLIB_SUM] = reduce<Plain<T, Width>, COMMLIB_SUM>;
  row[COMMLIB_MEAN] = reduce<Plain<T, Width>, COMMLIB_MEAN>;
  row[COMMLIB_PROD] = reduce<Complex<T>, COMMLIB_PROD>;
}

template <size_t Width, class Float16>
constexpr KernelSet make_kernels(const char* name, decltype(KernelSet::stream) stream = nullptr) {
  KernelSet set = {name, {}, stream};
  auto& rows = set.kernels;
  Kernel* const bools = rows[COMMLIB_BOOL];
  bools[COMMLIB_SUM] = bools[COMMLIB_MAX] = bools[COMMLIB_BOR] = reduce<Bool<Width>, COMMLIB_MAX>;
  bools[COMMLIB_PROD] = bools[COMMLIB_MIN] = bools[COMMLIB_BAND] = reduce<Bool<Width>, COMMLIB_MIN>;
  bools[COMMLIB_BXOR] = reduce<Bool<Width>, COMMLIB_BXOR>;
  add_integers<int8_t, uint8_t, Width>(rows[COMMLIB_INT8]);
  add_integers<int16_t, uint16_t, Width>(rows[COMMLIB_INT16]);
  add_integers<int32_t, uint32_t, Width>(rows[COMMLIB_INT32]);
  add_integers<int64_t, uint64_t, Width>(rows[COMMLIB_INT64]);
  add_integers<uint8_t, uint8_t, Width>(rows[COMMLIB_UINT8]);
  add_integers<uint16_t, uint16_t, Width>(rows[COMMLIB_UINT16]);
  add_integers<uint32_t, uint32_t, Width>(rows[COMMLIB_UINT32]);
  add_integers<uint64_t, uint64_t, Width>(rows[COMMLIB_UINT64]);
  add_floats<Float16>(rows[COMMLIB_FLOAT16]);
  add_floats<BFloat16<Width>>(rows[COMMLIB_BFLOAT16]);
  add_floats<Plain<float, Width>>(rows[COMMLIB_FLOAT32]);
  add_floats<Plain<double, Width>>(rows[COMMLIB_FLOAT64]);
  add_complex<float, Width>(rows[COMMLIB_COMPLEX64]);
  add_complex<double, Width>(rows[COMMLIB_COMPLEX128]);
  return set;
}

}  // namespace
}  // namespace commlib
