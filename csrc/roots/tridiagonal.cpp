// Each reflection takes one pass over the leading block. Bound by the second-level cache.
#include "roots/tridiagonal.h"

namespace fastproto::ISA {
namespace {

double dot(const double* a, const double* b, int64_t size) {
  Doubles sums{};
  for (int64_t index = 0; index < size; index += kDoubleLanes) sums = fused(load(a + index), load(b + index), sums);
  double sum = 0;
  for (int lane = 0; lane < kDoubleLanes; ++lane) sum += sums[lane];
  return sum;
}

// In one pass over the leading block: matrix -= v w^T + w v^T, then image = matrix next.
void update_and_multiply(Table<double>& matrix, int64_t size, const double* v, const double* w, const double* next,
                         double* image) {
  const int64_t stride = matrix.stride;
  for (int64_t column = 0; column < size; column += kStrip * kDoubleLanes) {
    Doubles minus_v[kStrip], minus_w[kStrip], sums[kStrip] = {};
#pragma GCC unroll 4
    for (int part = 0; part < kStrip; ++part) {
      minus_v[part] = -load(v + column + part * kDoubleLanes);
      minus_w[part] = -load(w + column + part * kDoubleLanes);
    }
    double* entries = matrix[0] + column;
    for (int64_t row = 0; row < size; ++row, entries += stride) {
      const Doubles row_v = splat(v[row]), row_w = splat(w[row]), weight = splat(next[row]);
#pragma GCC unroll 4
      for (int part = 0; part < kStrip; ++part) {
        const Doubles updated =
            fused(row_v, minus_w[part], fused(row_w, minus_v[part], load(entries + part * kDoubleLanes)));
        store(entries + part * kDoubleLanes, updated);
        sums[part] = fused(updated, weight, sums[part]);
      }
    }
#pragma GCC unroll 4
    for (int part = 0; part < kStrip; ++part) store(image + column + part * kDoubleLanes, sums[part]);
  }
}

// Clears the rows from the last to the first. Row i of `reflectors` becomes the v of that step's I - v v^T.
Tridiagonal tridiagonalise(Table<double>& matrix, int64_t dim, Matrix& reflectors) {
  Tridiagonal result{std::vector<double>(dim), std::vector<double>(dim + 1)};
  const int64_t width = round_up(dim, kStrip * kDoubleLanes);
  Table<double> vectors(3, width);
  double *v = vectors[0], *w = vectors[1], *next = vectors[2];
  std::vector<double> image(width);
  for (int64_t last = dim - 1; last >= 0; --last) {
    const double *row = matrix[last], last_v = v[last], last_w = w[last];
    for (int64_t column = 0; column <= last; ++column)
      next[column] = row[column] - last_v * w[column] - last_w * v[column];
    result.diagonal[last] = next[last];
    if (last == 0) break;
    const double pivot = next[last - 1];
    std::fill(next + last - 1, next + width, 0.0);
    result.coupling[last] = pivot;
    if (const double rest = dot(next, next, last); rest > 1e-60) {
      const double length = std::copysign(std::sqrt(rest + pivot * pivot), pivot);
      const double scale = 1 / std::sqrt(length * (length + pivot));
      result.coupling[last] = -length;
      next[last - 1] = pivot + length;
      for (int64_t column = 0; column < last; ++column) next[column] *= scale;
    } else {
      std::fill_n(next, last, 0.0);
    }
    std::copy_n(next, last, reflectors[last]);
    update_and_multiply(matrix, last, v, w, next, image.data());
    std::swap(v, next);
    const double half = dot(v, image.data(), last) / 2;
    for (int64_t column = 0; column < last; ++column) w[column] = image[column] - half * v[column];
  }
  return result;
}

// Q, a strip of columns at a time. Reflector i touches the first i rows and columns only.
Matrix accumulate(const Matrix& reflectors, int64_t dim) {
  Matrix q(dim, round_up(dim, kStrip * kLanes));
  for (int64_t row = 0; row < dim; ++row) q[row][row] = 1;
  const int64_t stride = q.stride;
  for (int64_t column = 0; column < dim; column += kStrip * kLanes) {
    float* strip = q[0] + column;
    Floats minus_dots[kStrip] = {};
    // Each pass applies one reflector and takes the dot products for the next.
    for (int64_t step = column; step < dim; ++step) {
      const float *v = reflectors[step], *next = reflectors[step + 1];
      Floats dots[kStrip] = {};
      for (int64_t row = 0; row <= step; ++row) {
        const Floats row_v = splat(v[row]), weight = splat(next[row]);
#pragma GCC unroll 4
        for (int part = 0; part < kStrip; ++part) {
          float* entries = strip + row * stride + part * kLanes;
          const Floats updated = fused(row_v, minus_dots[part], load(entries));
          store(entries, updated);
          dots[part] = fused(updated, weight, dots[part]);
        }
      }
#pragma GCC unroll 4
      for (int part = 0; part < kStrip; ++part) minus_dots[part] = -dots[part];
    }
  }
  return q;
}

}  // namespace

bool Tridiagonal::exceeds(double bound) const {
  double pivot = 1;
  for (size_t row = 0; row < diagonal.size() && pivot > 0; ++row) {
    pivot = diagonal[row] - bound - coupling[row] * coupling[row] / pivot;
  }
  return pivot > 0;
}

Reduction::Reduction(const float* source, int64_t dim, double scale, double shift)
    : dim(dim), q_transposed(dim, dim), scratch(dim + 1, dim) {
  Table<double> matrix(dim, round_up(dim, kStrip * kDoubleLanes));
  for (int64_t row = 0; row < dim; ++row) {
    for (int64_t column = 0; column < dim; ++column) {
      matrix[row][column] = 0.5 * scale * (double(source[row * dim + column]) + source[column * dim + row]);
    }
    matrix[row][row] += shift;
  }
  t = tridiagonalise(matrix, dim, scratch);
  q = accumulate(scratch, dim);
  transpose(
      dim, dim, [&](int64_t row, int64_t column) { return load(q[row] + column); },
      [&](int64_t row, int64_t column, Floats values) { store(q_transposed[row] + column, values); });
}

void Reduction::rotate(Matrix& matrix) {
  multiply(matrix.view(), q.view(), scratch[0], scratch.stride, dim, dim, dim);
  multiply(q_transposed.view(), scratch.view(), matrix[0], matrix.stride, dim, dim, dim);
}

void Reduction::rotate_back(Matrix& matrix, double factor, float* out) {
  multiply(matrix.view(), q_transposed.view(), scratch[0], scratch.stride, dim, dim, dim);
  multiply_lower(q.view(), scratch.view(), matrix, dim, dim);
  mirror_lower(matrix, dim, factor, out);
}

}  // namespace fastproto::ISA
