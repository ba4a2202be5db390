// Both roots of one matrix per task, with no eigenvectors and no iteration:
//
//   1. Householder reflections, in double, give A = Q T Q^T with T tridiagonal.
//   2. x^(-1/2) = (2 / pi) * integral of dt / (t^2 + x), so a quadrature makes T^(-1/2) a sum of inverses of shifted T.
//      Each of those takes O(dim^2). T^(1/2) = T T^(-1/2).
//   3. Q and the products back are float: they are orthogonal, so the condition number does not amplify their error.
//
// That is about 9 dim^3 operations, where Newton-Schulz needs 70. Step 1 is bound by the second-level cache.
#include <vector>

#include "cpu/entries.h"
#include "cpu/matrix.h"
#include "cpu/parallel.h"

namespace fastproto::ISA {
namespace {

constexpr int kStrip = 4, kDoubleLanes = kLanes / 2;

// The entries of an inverse decay into the denormal range, which x86 computes slowly.
struct FlushToZero {
#ifdef __x86_64__
  FlushToZero() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved); }
  const unsigned saved = _mm_getcsr();
#endif
};

struct Tridiagonal {
  std::vector<double> diagonal, coupling;  // coupling[i] joins i - 1 and i; it is zero at 0 and at dim.
};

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

bool exceeds(const Tridiagonal& t, double bound) {
  double pivot = 1;
  for (size_t row = 0; row < t.diagonal.size() && pivot > 0; ++row) {
    pivot = t.diagonal[row] - bound - t.coupling[row] * t.coupling[row] / pivot;
  }
  return pivot > 0;
}

// x^(-1/2) = sum of weights / (x + shifts) to 1e-9 on [low, high]: the trapezoid rule in log t, with each tail
// folded into one term that matches its first two moments.
struct Quadrature {
  Quadrature(double low, double high) {
    const double step = 0.45, margin = std::exp(4.0), first = std::expm1(step), third = std::expm1(3 * step);
    const auto add = [&](double weight, double shift) {
      weights.push_back(2 * step / M_PI * weight);
      shifts.push_back(shift);
    };
    double t = std::sqrt(low) / margin;
    add(t / first, t * t * first / third);
    for (add(t, t * t); t < std::sqrt(high) * margin; add(t, t * t)) t *= first + 1;
    add(t * third / (first * first), t * t * third / first);
  }
  std::vector<double> weights, shifts;
};

// T^(-1/2) in rows and columns 1..dim, with a border of zeros. Below the diagonal, a row of a tridiagonal matrix's
// inverse is the row above times one ratio.
Table<double> inverse_root_of(const Tridiagonal& t, int64_t dim, const Quadrature& rule) {
  const int64_t terms = rule.shifts.size();
  Table<double> ratios(dim + 1, terms), rows(terms, round_up(dim + 1, kStrip * kDoubleLanes)),
      result(dim + 2, rows.stride);
  for (int64_t row = dim - 1; row >= 0; --row) {
    for (int64_t term = 0; term < terms; ++term) {
      ratios[row][term] =
          -t.coupling[row] / (t.diagonal[row] + rule.shifts[term] + t.coupling[row + 1] * ratios[row + 1][term]);
    }
  }
  std::vector<double> pivots(terms, 1.0);
  for (int64_t row = 0; row < dim; ++row) {
    for (int64_t column = 0; column <= row; column += kStrip * kDoubleLanes) {
      Doubles sums[kStrip] = {};
      for (int64_t term = 0; term < terms; ++term) {
        const Doubles ratio = splat(ratios[row][term]);
        double* entries = rows[term] + column;
#pragma GCC unroll 4
        for (int part = 0; part < kStrip; ++part) {
          const Doubles scaled = load(entries + part * kDoubleLanes) * ratio;
          store(entries + part * kDoubleLanes, scaled);
          sums[part] += scaled;
        }
      }
#pragma GCC unroll 4
      for (int part = 0; part < kStrip; ++part) store(result[row + 1] + column + part * kDoubleLanes, sums[part]);
    }
    double sum = 0;
    for (int64_t term = 0; term < terms; ++term) {
      pivots[term] = t.diagonal[row] + rule.shifts[term] - t.coupling[row] * t.coupling[row] / pivots[term];
      sum += rows[term][row + 1] = rule.weights[term] / (pivots[term] + t.coupling[row + 1] * ratios[row + 1][term]);
    }
    result[row + 1][row + 1] = sum;
    for (int64_t above = 1; above <= row; ++above) result[above][row + 1] = result[row + 1][above];
  }
  return result;
}

// Declines a matrix that is not finite, or not positive definite by half the ridge.
bool roots_of(const float* source, int64_t dim, double ridge, float* root, float* inverse_root) {
  if (std::all_of(source, source + dim * dim, [](float value) { return value == 0; })) {
    std::fill_n(root, dim * dim, 0.f);
    std::fill_n(inverse_root, dim * dim, 0.f);
    return true;
  }
  double scale = 0;
  for (int64_t row = 0; row < dim; ++row) scale += source[row * dim + row];
  scale *= (1 + ridge) / dim;
  if (!(scale > 0 && scale < 1e60)) return false;

  [[maybe_unused]] const FlushToZero guard;
  const double shift = ridge / (1 + ridge), half = 0.5 / scale, floor = std::max(shift / 2, 1e-9);
  Table<double> matrix(dim, round_up(dim, kStrip * kDoubleLanes));
  for (int64_t row = 0; row < dim; ++row) {
    for (int64_t column = 0; column < dim; ++column) {
      matrix[row][column] = half * (double(source[row * dim + column]) + source[column * dim + row]);
    }
    matrix[row][row] += shift;
  }
  Matrix scratch(dim + 1, dim);
  const Tridiagonal t = tridiagonalise(matrix, dim, scratch);
  if (!exceeds(t, floor)) return false;
  const Table<double> inverse = inverse_root_of(t, dim, Quadrature(floor, dim));

  const Matrix q = accumulate(scratch, dim);
  Matrix q_transposed(dim, dim), inner(dim, dim);
  transpose(
      dim, dim, [&](int64_t row, int64_t column) { return load(q[row] + column); },
      [&](int64_t row, int64_t column, Floats values) { store(q_transposed[row] + column, values); });
  const auto rotate_back = [&](double factor, float* out) {
    multiply(inner.view(), q_transposed.view(), scratch[0], scratch.stride, dim, dim, dim);
    multiply_lower(q.view(), scratch.view(), inner, dim, dim);
    mirror_lower(inner, dim, factor, out);
  };
  for (int64_t row = 0; row < dim; ++row) std::copy_n(inverse[row + 1] + 1, dim, inner[row]);
  rotate_back(1 / std::sqrt(scale), inverse_root);
  for (int64_t row = 0; row < dim; ++row) {
    const double *above = inverse[row] + 1, *level = inverse[row + 1] + 1, *below = inverse[row + 2] + 1;
    for (int64_t column = 0; column < dim; ++column) {
      inner[row][column] =
          t.coupling[row] * above[column] + t.diagonal[row] * level[column] + t.coupling[row + 1] * below[column];
    }
  }
  rotate_back(std::sqrt(scale), root);
  return true;
}

}  // namespace

int64_t matrix_roots(const float* matrices, float* roots, float* inverse_roots, bool* declined, int64_t batch,
                     int64_t dim, double ridge) {
  for_each_task(batch, [&](int64_t task) {
    const int64_t offset = task * dim * dim;
    declined[task] = !roots_of(matrices + offset, dim, ridge, roots + offset, inverse_roots + offset);
  });
  return std::count(declined, declined + batch, true);
}

}  // namespace fastproto::ISA
