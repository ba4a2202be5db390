// Nearest-row searches screen by a product and decide by direct differences.
//
// The screen rounds each centred row to 16-bit multiples of its own unit, which multiply twice as fast as floats. A
// score is the squared distance between two such rows, so it has a bounded error. Whatever that error leaves in doubt
// is measured directly, so the screen never changes a result.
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

// A rounded row is `pairs` words of two channels each, then its unit and its squared length, the norm. The norm of a
// row that is not finite, or is nearly so, is NaN, which keeps all its pairs in doubt.
class Screen {
 public:
  explicit Screen(int64_t dim);

  int64_t width() const { return pairs_ + 2; }
  int64_t norm_at() const { return pairs_ + 1; }

  // Fills out (count, width).
  void round(const Centred& block, Matrix& out) const;

  // Transposes rounded rows into out (width, count). The columns that pad the last vector are infinitely far away.
  void to_columns(const Matrix& rounded, int64_t count, float* out, int64_t stride) const;

  // Fills out (height, count) for rounded rows and columns.
  void score(View rows, View columns, float* out, int64_t stride, int64_t height, int64_t count) const;

  // The largest score of a pair that may truly be as near as a pair with this score. Both pairs share the row a with
  // this norm. Rounding moves a distance d by at most error (|a| + |b|) <= error (2 |a| + d), and the floats in a
  // score move it by at most kFloatError (3 norm + 2 d^2).
  FASTPROTO_INLINE Floats doubt_limit(Floats score, Floats norm) const {
    const Floats slack = 3 * kFloatError * norm;
    const Floats reach = square_root(greater(Floats{}, score + slack)) + 4 * (error_ * square_root(norm) + kShortest);
    return (reach * reach + slack) * growth_;
  }
  FASTPROTO_INLINE float doubt_limit(float score, float norm) const {
    return doubt_limit(splat(score), splat(norm))[0];
  }

 private:
  static constexpr float kUnits = 32000;      // in a row's length, which keeps a channel in 16 bits and a product in 32
  static constexpr float kShortest = 1e-16f;  // A shorter row, whose squares may underflow, is rounded to zero.
  static constexpr float kFloatError = 8 * FLT_EPSILON;

  int64_t pairs_;
  float error_, growth_;
};

}  // namespace fastproto::ISA
