// The one register-blocked product. A tile holds its sums in registers over the whole depth: a is broadcast, b is read
// in vectors. Bound by the multiply-add units as long as a panel of b stays in the first two caches.
//
// The arithmetic is a class with a type Sum, add(sum, a, b) for one level, and finish(sum, a, b, out), whose a and b
// point just past the depth.
#pragma once

#include "cpu/matrix.h"

namespace fastproto::ISA {

template <class Arithmetic, int Rows, int Vectors>
void tile(View a, const float* b, int64_t b_stride, float* out, int64_t out_stride, int64_t depth,
          Arithmetic arithmetic) {
  using Sum = typename Arithmetic::Sum;
  using Scalar = std::decay_t<decltype(Sum{}[0])>;
  Sum sums[Rows][Vectors] = {};
  const float* column = a.data;
  for (int64_t level = 0; level < depth; ++level, column += a.step, b += b_stride) {
    Sum right[Vectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) right[vector] = read_as<Sum>(b + vector * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Sum left = splat(read_as<Scalar>(column + row * a.stride));
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector)
        sums[row][vector] = Arithmetic::add(sums[row][vector], left, right[vector]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      arithmetic.finish(sums[row][vector], column + row * a.stride, View{b + vector * kLanes, b_stride},
                        out + row * out_stride + vector * kLanes);
    }
  }
}

template <class Arithmetic, int... Shape>
constexpr auto tiles(std::integer_sequence<int, Shape...>) {
  return std::array{&tile<Arithmetic, Shape / kTileVectors + 1, Shape % kTileVectors + 1>...};
}

// With `lower`, each tile stops at the vector that holds the diagonal element of its last row.
template <class Arithmetic>
void cover(View a, View b, float* out, int64_t out_stride, int64_t rows, int64_t columns, int64_t depth,
           Arithmetic arithmetic, bool lower = false) {
  static constexpr auto kTiles = tiles<Arithmetic>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
  for (int64_t column = 0; column < columns; column += kTileColumns) {
    for (int64_t row = lower ? column : 0; row < rows; row += kTileRows) {
      const int64_t height = std::min<int64_t>(kTileRows, rows - row);
      const int64_t width = std::min<int64_t>(kTileColumns, (lower ? row + height : columns) - column);
      kTiles[(height - 1) * kTileVectors + (width - 1) / kLanes](
          {a.data + row * a.stride, a.stride, a.step}, b.data + column, b.stride, out + row * out_stride + column,
          out_stride, depth, arithmetic);
    }
  }
}

}  // namespace fastproto::ISA
