// A = Q T Q^T with T tridiagonal, by Householder reflections in double. Q and the products with it are float: they are
// orthogonal, so the condition number does not amplify their error.
#pragma once

#include <vector>

#include "cpu/matrix.h"

namespace fastproto::ISA {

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
  // Whether every eigenvalue is above the bound.
  bool exceeds(double bound) const;

  std::vector<double> diagonal, coupling;  // coupling[i] joins i - 1 and i; it is zero at 0 and at dim.
};

struct Reduction {
  // Of scale * the symmetric part of a contiguous square + shift * I.
  Reduction(const float* source, int64_t dim, double scale, double shift);

  // Replaces a symmetric M by Q^T M Q.
  void rotate(Matrix& matrix);
  // Writes factor * Q M Q^T to a contiguous square. M is symmetric, and is used up.
  void rotate_back(Matrix& matrix, double factor, float* out);

  const int64_t dim;
  Tridiagonal t;
  Matrix q, q_transposed, scratch;
};

}  // namespace fastproto::ISA
