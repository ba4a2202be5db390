// R X + X R = G for one root R per task. In the basis where R is tridiagonal, alternating-direction implicit steps cost
// O(dim^2) each, and about 16 reach float accuracy. Bound by the reduction and the four products with its Q.
#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "roots/tridiagonal.h"

namespace fastproto::ISA {
namespace {

// The shifts that leave 1e-8 of the error on [low, 1]: values of Jacobi's dn, by the first terms of its series.
std::vector<double> optimal_shifts(double low) {
  std::vector<double> shifts(std::ceil(std::log(4e8) * std::log(4 / low) / (M_PI * M_PI)));
  const auto power = [nome = low * low / 16 * (1 + low * low / 2)](double exponent) {
    return std::pow(nome, exponent);
  };
  for (size_t step = 0; step < shifts.size(); ++step) {
    const double u = (step + 0.5) / shifts.size();
    shifts[step] =
        std::sqrt(low) * power((2 * u - 1) / 4) * (1 + power(1 - u) + power(1 + u)) / (1 + power(u) + power(2 - u));
  }
  return shifts;
}

// Multiplies by 2 shift (T + shift I)^-1, by elimination down and back up.
class Resolvent {
 public:
  Resolvent(const Tridiagonal& t, double shift) : ratios_(t.coupling.size()), gains_(t.diagonal.size()) {
    double ratio = 0;
    for (size_t row = 0; row < gains_.size(); ++row) {
      const double pivot = t.diagonal[row] + shift + t.coupling[row] * ratio;
      ratios_[row + 1] = ratio = -t.coupling[row + 1] / pivot;
      gains_[row] = 2 * shift / pivot;
    }
  }

  // Both have a row of zeros beyond the last.
  void apply(const Matrix& source, Matrix& target) const {
    const int64_t dim = gains_.size();
    for (int64_t row = 0; row < dim; ++row) {
      const float *in = source[row], *above = target[row ? row - 1 : dim];
      const Floats ratio = splat(ratios_[row]);
      float* out = target[row];
      for (int64_t column = 0; column < dim; column += kLanes)
        store(out + column, fused(ratio, load(above + column), load(in + column)));
    }
    for (int64_t row = dim - 1; row >= 0; --row) {
      const Floats ratio = splat(ratios_[row + 1]), gain = splat(gains_[row]);
      float *out = target[row], *below = target[row + 1];
      for (int64_t column = 0; column < dim; column += kLanes)
        store(out + column, fused(ratio, load(below + column), gain * load(out + column)));
    }
  }

 private:
  std::vector<float> ratios_, gains_;
};

double norm_of(const float* values, int64_t count) {
  double sum = 0;
  for (int64_t index = 0; index < count; ++index) sum += double(values[index]) * values[index];
  return std::sqrt(sum);
}

// Declines a root that is not finite, or is singular in float.
bool solve(const float* root, const float* right_side, int64_t dim, float* solution) {
  const double norm = norm_of(root, dim * dim), size = norm_of(right_side, dim * dim);
  if (norm == 0 || (size == 0 && std::isfinite(norm))) return std::fill_n(solution, dim * dim, 0.f), true;
  if (!std::isfinite(norm) || !std::isnormal(float(size / norm))) return false;

  [[maybe_unused]] const FlushToZero guard;
  Reduction reduction(root, dim, 1 / norm, 0);
  double low = 1.0 / 16;
  for (; !reduction.t.exceeds(low); low /= 2) {
    if (low < 1e-5) return false;
  }
  Matrix residual(dim + 1, dim), once(dim + 1, dim), flipped(dim + 1, dim), twice(dim + 1, dim), sum(dim, dim);
  for (int64_t row = 0; row < dim; ++row) {
    for (int64_t column = 0; column < dim; ++column)
      residual[row][column] = right_side[row * dim + column] * (1 / size);
  }
  reduction.rotate(residual);
  // With S the resolvent: X += S G S / (2 shift), and what is left of G is (I - S) G (I - S). That is formed as a
  // product, as its expansion would let the unsymmetric part of the rounding grow with every step.
  for (const double shift : optimal_shifts(low)) {
    const Resolvent resolvent(reduction.t, shift);
    resolvent.apply(residual, once);
    transpose(
        dim, dim, [&](int64_t row, int64_t column) { return load(residual[row] + column) - load(once[row] + column); },
        [&](int64_t row, int64_t column, Floats values) { store(flipped[row] + column, values); });
    resolvent.apply(flipped, twice);
    const Floats weight = splat(float(0.5 / shift));
    for (int64_t row = 0; row < dim; ++row) {
      for (int64_t column = 0; column < dim; column += kLanes) {
        const Floats taken = load(twice[row] + column);
        store(sum[row] + column, fused(weight, load(once[row] + column) - taken, load(sum[row] + column)));
        store(residual[row] + column, load(flipped[row] + column) - taken);
      }
    }
  }
  reduction.rotate_back(sum, size / norm, solution);
  return true;
}

}  // namespace

int64_t solve_sylvester(const float* roots, const float* right_sides, float* solutions, bool* declined, int64_t batch,
                        int64_t dim) {
  for_each_task(batch, [&](int64_t task) {
    const int64_t offset = task * dim * dim;
    declined[task] = !solve(roots + offset, right_sides + offset, dim, solutions + offset);
  });
  return std::count(declined, declined + batch, true);
}

}  // namespace fastproto::ISA
