// Both roots of one matrix per task, with no eigenvectors and no iteration:
//
//   1. Householder reflections, in double, give A = Q T Q^T with T tridiagonal.
//   2. x^(-1/2) = (2 / pi) * integral of dt / (t^2 + x), so a quadrature makes T^(-1/2) a sum of inverses of shifted T.
//      Each of those takes O(dim^2). T^(1/2) = T T^(-1/2).
//   3. Two products with Q take each back.
//
// That is about 9 dim^3 operations, where Newton-Schulz needs 70. Step 1 is bound by the second-level cache.
#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "roots/tridiagonal.h"

namespace fastproto::ISA {
namespace {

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
  const double shift = ridge / (1 + ridge), floor = std::max(shift / 2, 1e-9);
  Reduction reduction(source, dim, 1 / scale, shift);
  const Tridiagonal& t = reduction.t;
  if (!t.exceeds(floor)) return false;
  const Table<double> inverse = inverse_root_of(t, dim, Quadrature(floor, dim));

  Matrix inner(dim, dim);
  for (int64_t row = 0; row < dim; ++row) std::copy_n(inverse[row + 1] + 1, dim, inner[row]);
  reduction.rotate_back(inner, 1 / std::sqrt(scale), inverse_root);
  for (int64_t row = 0; row < dim; ++row) {
    const double *above = inverse[row] + 1, *level = inverse[row + 1] + 1, *below = inverse[row + 2] + 1;
    for (int64_t column = 0; column < dim; ++column) {
      inner[row][column] =
          t.coupling[row] * above[column] + t.diagonal[row] * level[column] + t.coupling[row + 1] * below[column];
    }
  }
  reduction.rotate_back(inner, std::sqrt(scale), root);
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
