// One tile holds its sums in registers over the whole depth: a is broadcast, b is read in vectors. Bound by the
// multiply-add units as long as a panel of b stays in the first two caches.
#include "cpu/matrix.h"

namespace fastproto::ISA {
namespace {

template <int Rows, int Vectors>
void tile(View a, const float* b, int64_t b_stride, float* out, int64_t out_stride, int64_t depth, Write write) {
  Floats sums[Rows][Vectors] = {};
  const float* column = a.data;
  for (int64_t level = 0; level < depth; ++level, column += a.step, b += b_stride) {
    Floats right[Vectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) right[vector] = load(b + vector * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const Floats left = splat(column[row * a.stride]);
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector)
        sums[row][vector] = fused(left, right[vector], sums[row][vector]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      float* target = out + row * out_stride + vector * kLanes;
      store(target, write == Write::kAdd ? sums[row][vector] + load(target) : sums[row][vector]);
    }
  }
}

template <int... Shape>
constexpr auto tiles(std::integer_sequence<int, Shape...>) {
  return std::array{&tile<Shape / kTileVectors + 1, Shape % kTileVectors + 1>...};
}
constexpr auto kTiles = tiles(std::make_integer_sequence<int, kTileRows * kTileVectors>{});

// With `lower`, each tile stops at the vector that holds the diagonal element of its last row.
void cover(View a, View b, float* out, int64_t out_stride, int64_t rows, int64_t columns, int64_t depth, Write write,
           bool lower) {
  for (int64_t column = 0; column < columns; column += kTileColumns) {
    for (int64_t row = lower ? column : 0; row < rows; row += kTileRows) {
      const int64_t height = std::min<int64_t>(kTileRows, rows - row);
      const int64_t width = std::min<int64_t>(kTileColumns, (lower ? row + height : columns) - column);
      kTiles[(height - 1) * kTileVectors + (width - 1) / kLanes](
          {a.data + row * a.stride, a.stride, a.step}, b.data + column, b.stride, out + row * out_stride + column,
          out_stride, depth, write);
    }
  }
}

}  // namespace

void multiply(View a, View b, float* out, int64_t out_stride, int64_t rows, int64_t columns, int64_t depth,
              Write write) {
  cover(a, b, out, out_stride, rows, columns, depth, write, false);
}

void multiply_lower(View a, View b, Matrix& out, int64_t size, int64_t depth, Write write) {
  cover(a, b, out[0], out.stride, size, size, depth, write, true);
}

void mirror_lower(const Matrix& lower, int64_t size, float scale, float* out) {
  transpose(
      size, size, [&](int64_t row, int64_t column) { return load(lower[row] + column); },
      [&](int64_t row, int64_t column, Floats mirrored) {
        const Floats values = first_lanes(row - column) ? load(lower[row] + column) : mirrored;
        store_first(out + row * size + column, values * scale, size - column);
      });
}

void sum_matrices(const Matrix* first, const Matrix* last, int64_t rows, int64_t columns, float* out) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats sum{};
      for (const Matrix* part = first; part != last; ++part) sum += load((*part)[row] + column);
      store_first(out + row * columns + column, sum, columns - column);
    }
  }
}

Matrix padded(View source, int64_t rows, int64_t columns) {
  Matrix result(rows, columns);
  for (int64_t row = 0; row < rows; ++row) {
    const float* values = source.data + row * source.stride;
    for (int64_t column = 0; column < columns; ++column) result[row][column] = values[column * source.step];
  }
  return result;
}

}  // namespace fastproto::ISA
