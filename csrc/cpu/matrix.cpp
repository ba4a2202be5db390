// Products of floats, and copies between padded and contiguous matrices.
#include "cpu/matrix.h"

#include "cpu/tile.h"

namespace fastproto::ISA {
namespace {

struct FloatProduct {
  using Sum = Floats;
  static FASTPROTO_INLINE Floats add(Floats sum, Floats a, Floats b) { return fused(a, b, sum); }
  FASTPROTO_INLINE void finish(Floats sum, const float*, View, float* out) const {
    store(out, write == Write::kAdd ? sum + load(out) : sum);
  }
  Write write;
};

}  // namespace

void multiply(View a, View b, float* out, int64_t out_stride, int64_t rows, int64_t columns, int64_t depth,
              Write write) {
  cover(a, b, out, out_stride, rows, columns, depth, FloatProduct{write});
}

void multiply_lower(View a, View b, Matrix& out, int64_t size, int64_t depth, Write write) {
  cover(a, b, out[0], out.stride, size, size, depth, FloatProduct{write}, true);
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
