// A tree of boxes over points of up to three dimensions. Points are sorted along a Hilbert curve and cut into leaves;
// a node has one child per lane, so one vector operation tests them all.
#pragma once

#include <vector>

#include "cpu/simd.h"

namespace fastproto::ISA {

using Point = std::array<float, 3>;

inline Point point_at(const float* points, int64_t row, int64_t dim) {
  const float* values = points + row * dim;
  return {values[0], dim > 1 ? values[1] : 0, dim > 2 ? values[2] : 0};
}

inline bool is_finite(const Point& point) {
  return std::isfinite(point[0]) && std::isfinite(point[1]) && std::isfinite(point[2]);
}

// The finite rows in the order of the curve. Of a pile of identical points, all but the first `pile` may be left out.
std::vector<int32_t> curve_order(const float* points, int64_t count, int64_t dim, int64_t pile = kNoIndex);

// (x^2 + y^2) + z^2, each step rounded. Rounding is monotonic, so a box is never farther than a point inside it.
FASTPROTO_INLINE Floats squared_length(Floats x, Floats y, Floats z) { return (x * x + y * y) + z * z; }

struct Tree {
  static constexpr int64_t kLeaf = 32;

  // The boxes of the kLanes children of one node. A missing child's box is infinitely far from everything.
  struct Node {
    FASTPROTO_INLINE Floats gaps(const Point& point) const {
      const auto gap = [&](int axis) {
        return greater(greater(low[axis] - point[axis], point[axis] - high[axis]), Floats{});
      };
      return squared_length(gap(0), gap(1), gap(2));
    }
    Floats low[3], high[3];
  };

  // kLanes consecutive points. Padding is NaN, with the row kNoIndex.
  struct Pack {
    FASTPROTO_INLINE Floats distances(const Point& point) const {
      return squared_length(axes[0] - point[0], axes[1] - point[1], axes[2] - point[2]);
    }
    Floats axes[3];
    Ints rows;
  };
  static constexpr int64_t kPacks = kLeaf / kLanes;

  Tree() = default;
  Tree(const float* points, int64_t dim, const std::vector<int32_t>& order);

  int64_t size = 0;
  std::vector<Pack> packs;
  // Child c of node n is node n * kLanes + c of the level below or, from level 0, that leaf. The last level is the
  // root.
  std::vector<std::vector<Node>> levels;
};

}  // namespace fastproto::ISA
