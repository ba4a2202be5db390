// Rounding rows to 16 bits, and the product that scores them. Bound by the integer multiply-add units.
#include "cpu/screen.h"

#include "cpu/tile.h"

namespace fastproto::ISA {
namespace {

struct RoundedProduct {
  using Sum = Ints;
  static FASTPROTO_INLINE Ints add(Ints sum, Ints a, Ints b) { return add_pair_products(sum, a, b); }
  FASTPROTO_INLINE void finish(Ints sum, const float* a, View b, float* out) const {
    const Floats product = __builtin_convertvector(sum, Floats) * load(b.data);
    store(out, fused(product, splat(-2 * a[0]), a[1] + load(b.data + b.stride)));
  }
};

#if defined(__AVX512F__)
// The same sums by one instruction, which the first AVX-512 processors lack, so the compiler may not assume it.
struct VnniProduct : RoundedProduct {
  static FASTPROTO_INLINE Ints add(Ints sum, Ints a, Ints b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

}  // namespace

Screen::Screen(int64_t dim) : pairs_(ceil_div(dim, 2)) {
  // Half a unit in each channel, then the floats of centring, of scaling and of a direct measurement.
  error_ = 0.5 * std::sqrt(dim) / kUnits + (dim + 8) * FLT_EPSILON / 4;
  // A million channels would need a closer look at all these bounds, so they get no screen.
  growth_ = error_ < 0.04 ? 1 + 8 * error_ + 8 * kFloatError : kNaN;
}

void Screen::round(const Centred& source, Matrix& out) const {
  const Centred block = source;
  const int64_t pairs = pairs_, dim = block.dim;
  for (int64_t row = 0; row < block.count; ++row) {
    if (row + kAhead < block.count) prefetch_row(block.data + block.rows[row + kAhead] * dim, dim);
    Floats squares{};
    for (int64_t channel = 0; channel < dim; channel += kLanes) {
      const Floats values = block(row, channel);
      squares = fused(values, values, squares);
    }
    const float length = std::sqrt(sum_of(squares)), unit = length / kUnits;
    const bool usable = length < 1e18f && growth_ < 2;
    float* target = out[row];
    Ints norm{};
    if (usable && length >= kShortest) {
      // Adding the rounder leaves the nearest integer in the low bits.
      const Floats scale = splat(kUnits / length), rounder = splat(0x1.8p23f);
      const auto rounded = [&](Floats values) { return (Ints)fused(values, scale, rounder) & 0xffff; };
      for (int64_t channel = 0; channel < pairs; channel += kLanes) {
        const Floats high = pairs + channel < dim ? block(row, pairs + channel) : Floats{};
        const Ints words = (rounded(block(row, channel)) & first_lanes(pairs - channel)) | rounded(high) << 16;
        store(target + channel, (Floats)words);
        norm = add_pair_products(norm, words, words);
      }
    } else {
      std::fill_n(target, pairs, 0.f);
    }
    target[pairs] = usable ? unit : 0;
    target[pairs + 1] = usable ? sum_of(norm) * unit * unit : kNaN;
  }
}

void Screen::to_columns(const Matrix& rounded, int64_t count, float* out, int64_t stride) const {
  transpose(
      count, width(), [&](int64_t row, int64_t column) { return load(rounded[row] + column); },
      [=](int64_t level, int64_t column, Floats values) { store(out + level * stride + column, values); });
  std::fill(out + norm_at() * stride + count, out + norm_at() * stride + round_up(count, kLanes), kInfinity);
}

void Screen::score(View rows, View columns, float* out, int64_t stride, int64_t height, int64_t count) const {
#if defined(__AVX512F__)
  if (__builtin_cpu_supports("avx512vnni"))
    return cover(rows, columns, out, stride, height, count, pairs_, VnniProduct{});
#endif
  cover(rows, columns, out, stride, height, count, pairs_, RoundedProduct{});
}

}  // namespace fastproto::ISA
