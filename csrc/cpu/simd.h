// Vectors of the widest kind that this file is compiled for. The build turns contraction off, so a product is fused
// with a sum exactly where `fused` says so.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FASTPROTO_INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
#define FASTPROTO_X86(name) _mm512_##name
#define FASTPROTO_BYTES 64
#elif defined(__AVX2__)
#define FASTPROTO_X86(name) _mm256_##name
#define FASTPROTO_BYTES 32
#elif defined(__x86_64__)
#define FASTPROTO_X86(name) _mm_##name
#define FASTPROTO_BYTES 16
#else
#define FASTPROTO_BYTES 16
#endif

namespace fastproto::ISA {

typedef float Floats __attribute__((vector_size(FASTPROTO_BYTES)));
typedef int32_t Ints __attribute__((vector_size(FASTPROTO_BYTES)));
typedef double Doubles __attribute__((vector_size(FASTPROTO_BYTES)));

constexpr int kLanes = FASTPROTO_BYTES / 4;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr int32_t kNoIndex = std::numeric_limits<int32_t>::max();
using EachLane = std::make_integer_sequence<int, kLanes>;

constexpr int64_t ceil_div(int64_t size, int64_t step) { return (size + step - 1) / step; }
constexpr int64_t round_up(int64_t size, int64_t step) { return ceil_div(size, step) * step; }

template <class To, class From>
FASTPROTO_INLINE To read_as(const From* source) {
  To value;
  std::memcpy(&value, source, sizeof value);
  return value;
}
FASTPROTO_INLINE Floats load(const float* source) { return read_as<Floats>(source); }
FASTPROTO_INLINE Ints load(const int32_t* source) { return read_as<Ints>(source); }
FASTPROTO_INLINE Doubles load(const double* source) { return read_as<Doubles>(source); }

template <class T, class Vector>
FASTPROTO_INLINE void store(T* target, Vector value) {
  static_assert(sizeof(T) == sizeof(value[0]));
  typedef Vector Unaligned __attribute__((aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(target) = value;
}

FASTPROTO_INLINE Floats splat(float value) { return value - Floats{}; }
FASTPROTO_INLINE Ints splat(int32_t value) { return value - Ints{}; }
FASTPROTO_INLINE Doubles splat(double value) { return value - Doubles{}; }

template <int... Lane>
FASTPROTO_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
FASTPROTO_INLINE Ints lane_numbers() { return lane_numbers(EachLane{}); }

// Which lanes are among the first `count`.
FASTPROTO_INLINE Ints first_lanes(int64_t count) { return lane_numbers() < int32_t(std::min<int64_t>(count, kLanes)); }

// Bit i is set where lane i of a comparison is true.
FASTPROTO_INLINE uint32_t bits(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__x86_64__)
  return FASTPROTO_X86(movemask_ps)((Floats)mask);
#else
  uint32_t result = 0;
  for (int lane = 0; lane < kLanes; ++lane) result |= mask[lane] & (1 << lane);
  return result;
#endif
}

// Calls visit(lane) for each set bit, lowest first.
template <class Visit>
FASTPROTO_INLINE void for_each_bit(uint32_t set, Visit visit) {
  for (; set; set &= set - 1) visit(__builtin_ctz(set));
}

// Reads min(count, kLanes) values and fills up with zeros. The count is positive.
FASTPROTO_INLINE Floats load_first(const float* source, int64_t count) {
  if (count >= kLanes) return load(source);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(source, (__m256i)first_lanes(count));
#else
  return Floats{source[0], count > 1 ? source[1] : 0, count > 2 ? source[2] : 0, 0};
#endif
}

FASTPROTO_INLINE void store_first(float* target, Floats value, int64_t count) {
  if (count >= kLanes) return store(target, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, (1u << count) - 1, value);
#else
  for (int lane = 0; lane < count; ++lane) target[lane] = value[lane];
#endif
}

// Moves the chosen lanes to the front, in order. The other lanes are unspecified.
FASTPROTO_INLINE Ints compress(uint32_t chosen, Ints values) {
#if defined(__AVX512F__)
  return (Ints)_mm512_mask_compress_epi32((__m512i)values, chosen, (__m512i)values);
#elif defined(__AVX2__)
  static constexpr auto kOrders = [] {
    std::array<uint32_t, 256> orders{};
    for (int set = 0; set < 256; ++set) {
      for (int lane = 7; lane >= 0; --lane) orders[set] = set >> lane & 1 ? orders[set] << 4 | lane : orders[set];
    }
    return orders;
  }();
  return (Ints)_mm256_permutevar8x32_epi32((__m256i)values,
                                           (__m256i)(splat(int32_t(kOrders[chosen])) >> 4 * lane_numbers()));
#else
  Ints result = values;
  for (int lane = 0, kept = 0; lane < kLanes; kept += chosen >> lane++ & 1) result[kept] = values[lane];
  return result;
#endif
}

// a * b + c
#if defined(__FMA__)
FASTPROTO_INLINE Floats fused(Floats a, Floats b, Floats c) { return FASTPROTO_X86(fmadd_ps)(a, b, c); }
FASTPROTO_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return FASTPROTO_X86(fmadd_pd)(a, b, c); }
#elif defined(__aarch64__)
FASTPROTO_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FASTPROTO_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
#else
FASTPROTO_INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
FASTPROTO_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return a * b + c; }
#endif

// A lane of a and of b holds two 16-bit integers. Adds both their products to that lane of the sum.
FASTPROTO_INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
#if defined(__x86_64__)
  typedef long long Words __attribute__((vector_size(FASTPROTO_BYTES)));
  return sum + (Ints)FASTPROTO_X86(madd_epi16)((Words)a, (Words)b);
#elif defined(__aarch64__)
  return vmlal_s16(vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b)), vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
#else
  const auto low = [](Ints pairs) { return ((pairs & 0xffff) ^ 0x8000) - 0x8000; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// `lesser` and `greater` return b where either is NaN.
#if defined(__x86_64__)
FASTPROTO_INLINE Floats lesser(Floats a, Floats b) { return FASTPROTO_X86(min_ps)(a, b); }
FASTPROTO_INLINE Floats greater(Floats a, Floats b) { return FASTPROTO_X86(max_ps)(a, b); }
FASTPROTO_INLINE Floats square_root(Floats a) { return FASTPROTO_X86(sqrt_ps)(a); }
#else
FASTPROTO_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
FASTPROTO_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }
FASTPROTO_INLINE Floats square_root(Floats a) {
  return Floats{std::sqrt(a[0]), std::sqrt(a[1]), std::sqrt(a[2]), std::sqrt(a[3])};
}
#endif
FASTPROTO_INLINE Ints lesser(Ints a, Ints b) { return a < b ? a : b; }

// Picks lanes of the concatenation of a and b.
template <int... Source, class Vector>
FASTPROTO_INLINE Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source...);
#else
  return __builtin_shuffle(a, b, Ints{Source...});
#endif
}

template <int Span = kLanes / 2, class Vector, class Combine, int... Lane>
FASTPROTO_INLINE auto reduce(Vector values, Combine combine, std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Span == 0) {
    return +values[0];
  } else {
    return reduce<Span / 2>(combine(values, shuffle<(Lane ^ Span)...>(values, values)), combine, lanes);
  }
}
template <class Vector>
FASTPROTO_INLINE auto sum_of(Vector values) {
  return reduce(values, [](Vector a, Vector b) { return a + b; }, EachLane{});
}
template <class Vector>
FASTPROTO_INLINE auto least_of(Vector values) {
  return reduce(values, [](Vector a, Vector b) { return lesser(a, b); }, EachLane{});
}
FASTPROTO_INLINE float greatest_of(Floats values) {
  return reduce(values, [](Floats a, Floats b) { return greater(a, b); }, EachLane{});
}

// Transposes a square of kLanes vectors, by swapping ever smaller blocks across the diagonal.
template <int Span = kLanes / 2, int... Lane>
FASTPROTO_INLINE void transpose_square(Floats* rows, std::integer_sequence<int, Lane...> lanes) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & Span) continue;
    const Floats a = rows[row], b = rows[row + Span];
    rows[row] = shuffle<(Lane & Span ? kLanes + Lane - Span : Lane)...>(a, b);
    rows[row + Span] = shuffle<(Lane & Span ? kLanes + Lane : Lane + Span)...>(a, b);
  }
  if constexpr (Span > 1) transpose_square<Span / 2>(rows, lanes);
}

// e^x for x below 88, within two units in the last place. Under -60 it is zero, which keeps denormals out of products.
FASTPROTO_INLINE Floats exponential(Floats x) {
  const Floats rounder = splat(0x1.8p23f), bounded = lesser(splat(88.f), greater(splat(-60.f), x));
  const Floats shifted = fused(bounded, splat(1.44269504f), rounder), power = shifted - rounder;
  // ln 2 in two parts, the first so short that its product is exact.
  const Floats rest = fused(power, splat(-1.42860682e-6f), fused(power, splat(-0x1.62e4p-1f), bounded));
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = fused(series, rest, splat(term));
  return x < -60.f ? Floats{} : series * (Floats)((((Ints)shifted + 127) & 255) << 23);
}

}  // namespace fastproto::ISA
