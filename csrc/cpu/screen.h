// Nearest-row searches screen by a product and decide by direct differences.
//
// The product of the rows [-2 a, |a|^2, 1] and the columns [b, 1, |b|^2], both centred, gives squared distances with
// a bounded error. Whatever that error leaves in doubt is measured directly, so the screen never changes a result.
#pragma once

#include <cfloat>

#include "cpu/rows.h"

namespace fastproto::ISA {

// From one row to several, which share its loads and hide each other's latency.
template <int Count>
FASTPROTO_INLINE void squared_distances(const float* a, const float* const* others, int64_t dim, float* out) {
  Floats even[Count] = {}, odd[Count] = {};
  int64_t channel = 0;
  for (; channel + 2 * kLanes <= dim; channel += 2 * kLanes) {
#pragma GCC unroll 4
    for (int other = 0; other < Count; ++other) {
      const Floats first = load(a + channel) - load(others[other] + channel);
      const Floats second = load(a + channel + kLanes) - load(others[other] + channel + kLanes);
      even[other] = fused(first, first, even[other]);
      odd[other] = fused(second, second, odd[other]);
    }
  }
  for (; channel < dim; channel += kLanes) {
#pragma GCC unroll 4
    for (int other = 0; other < Count; ++other) {
      const Floats rest = load_first(a + channel, dim - channel) - load_first(others[other] + channel, dim - channel);
      even[other] = fused(rest, rest, even[other]);
    }
  }
#pragma GCC unroll 4
  for (int other = 0; other < Count; ++other) out[other] = sum_of(even[other] + odd[other]);
}

FASTPROTO_INLINE float squared_distance(const float* a, const float* b, int64_t dim) {
  float result;
  squared_distances<1>(a, &b, dim, &result);
  return result;
}

FASTPROTO_INLINE bool is_finite(const float* row, int64_t dim) { return squared_distance(row, row, dim) == 0; }

// The mean of up to 256 evenly spaced finite rows. Any point among the data serves to centre it.
inline std::vector<float> rough_centre(const float* rows, int64_t count, int64_t dim) {
  std::vector<float> centre(dim);
  float used = 0;
  for (int64_t row = 0; row < count; row += ceil_div(count, 256)) {
    if (!is_finite(rows + row * dim, dim)) continue;
    const float share = 1 / ++used;
    for (int64_t channel = 0; channel < dim; ++channel)
      centre[channel] += share * (rows[row * dim + channel] - centre[channel]);
  }
  return centre;
}

// Fills out (count, dim + 2).
inline void screen_rows(const Centred& block, Matrix& out) {
  for (int64_t row = 0; row < block.count; ++row) {
    Floats norm{};
    for (int64_t channel = 0; channel < block.dim; channel += kLanes) {
      const Floats values = block(row, channel);
      norm = fused(values, values, norm);
      store(out[row] + channel, -2.f * values);
    }
    out[row][block.dim] = sum_of(norm);
    out[row][block.dim + 1] = 1;
  }
}

// Fills out (dim + 2, count). The columns that pad the last vector are infinitely far away.
inline void screen_columns(const Centred& block, float* out, int64_t stride) {
  block.as_columns(out, stride);
  for (int64_t column = 0; column < block.count; column += kLanes) {
    Floats norms[2] = {};
    for (int64_t channel = 0; channel < block.dim; ++channel) {
      const Floats values = load(out + channel * stride + column), sum = fused(values, values, norms[0]);
      norms[0] = norms[1];
      norms[1] = sum;
    }
    store(out + block.dim * stride + column, splat(1.f));
    store(out + (block.dim + 1) * stride + column,
          first_lanes(block.count - column) ? norms[0] + norms[1] : splat(kInfinity));
  }
}

// The largest score of a pair that may truly be as near as a pair with this score. Both pairs share the row whose
// centred squared length is `norm`. A score is off by at most error (|a|^2 + |b|^2) <= error (3 norm + 2 d^2).
template <class T>
FASTPROTO_INLINE T doubt_limit(T score, T norm, int64_t dim) {
  const float error = (dim + 8) * FLT_EPSILON;
  return (score + 6 * error * norm) * (1 + 5 * error) + FLT_MIN;
}

}  // namespace fastproto::ISA
