#include "cpu/tree.h"

#include <numeric>

namespace fastproto::ISA {
namespace {

constexpr int kBits = 10;

// The position along a Hilbert curve of cells with kBits per axis, by Skilling's transform.
Ints hilbert_keys(Ints (&cell)[3]) {
  for (int bit = 1 << (kBits - 1); bit > 1; bit >>= 1) {
#pragma GCC unroll 3
    for (int axis = 0; axis < 3; ++axis) {
      const Ints set = (cell[axis] & bit) != 0, swapped = (cell[0] ^ cell[axis]) & (bit - 1) & ~set;
      cell[0] ^= swapped | (set & (bit - 1));
      cell[axis] ^= swapped;
    }
  }
  Ints key{};
  for (int axis = 0; axis < 3; ++axis) {
    Ints spread = (cell[axis] | cell[axis] << 16) & 0x30000ff;
    spread = (spread | spread << 8) & 0x300f00f;
    spread = (spread | spread << 4) & 0x30c30c3;
    key = key << 1 | ((spread | spread << 2) & 0x9249249);
  }
  for (int shift = 1; shift < 32; shift *= 2) key ^= key >> shift;
  return key;
}

// A stable sort of key << 32 | row by key.
void sort_by_key(std::vector<uint64_t>& entries) {
  if (entries.size() < 256) return std::sort(entries.begin(), entries.end());
  std::vector<uint64_t> sorted(entries.size());
  for (int shift = 32; shift < 32 + 3 * kBits; shift += kBits) {
    std::array<uint32_t, (1 << kBits) + 1> starts{};
    for (uint64_t entry : entries) ++starts[(entry >> shift) % (1 << kBits) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (uint64_t entry : entries) sorted[starts[(entry >> shift) % (1 << kBits)]++] = entry;
    entries.swap(sorted);
  }
}

// Appends rising `rows` in curve order. A cell with more than a leaf of points gets a curve of its own, so that a far
// outlier does not collapse the rest into a few cells.
void append_sorted(const float* points, int64_t dim, const std::vector<int32_t>& rows, int64_t pile,
                   std::vector<int32_t>& order) {
  const int64_t count = rows.size();
  Point low{kInfinity, kInfinity, kInfinity}, high{-kInfinity, -kInfinity, -kInfinity};
  for (int32_t row : rows) {
    const Point point = point_at(points, row, dim);
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = std::min(low[axis], point[axis]);
      high[axis] = std::max(high[axis], point[axis]);
    }
  }
  const float extent = std::max({high[0] - low[0], high[1] - low[1], high[2] - low[2]});
  const float scale = ((1 << kBits) - 1) / extent;
  if (!(scale > 0 && scale < kInfinity)) {
    order.insert(order.end(), rows.begin(), rows.begin() + (extent == 0 ? std::min(count, pile) : count));
    return;
  }

  std::vector<uint64_t> entries(count);
  for (int64_t first = 0; first < count; first += kLanes) {
    const int lanes = std::min<int64_t>(kLanes, count - first);
    int32_t cells[3][kLanes] = {};
    for (int lane = 0; lane < lanes; ++lane) {
      const Point point = point_at(points, rows[first + lane], dim);
      for (int axis = 0; axis < 3; ++axis) cells[axis][lane] = (point[axis] - low[axis]) * scale;
    }
    Ints cell[3] = {load(cells[0]), load(cells[1]), load(cells[2])};
    const Ints keys = hilbert_keys(cell);
    for (int lane = 0; lane < lanes; ++lane) entries[first + lane] = uint64_t(keys[lane]) << 32 | rows[first + lane];
  }
  sort_by_key(entries);

  for (int64_t first = 0; first < count;) {
    int64_t last = first + Tree::kLeaf;
    if (last >= count || entries[last] >> 32 != entries[first] >> 32) {
      order.push_back(int32_t(entries[first++]));
      continue;
    }
    while (last < count && entries[last] >> 32 == entries[first] >> 32) ++last;
    append_sorted(points, dim, std::vector<int32_t>(entries.begin() + first, entries.begin() + last), pile, order);
    first = last;
  }
}

// Returns the nodes over `count` children; bounds(child, axis) gives vectors whose extremes are the child's.
template <class Bounds>
std::vector<Tree::Node> parents_of(int64_t count, Bounds bounds) {
  const Floats far = splat(kInfinity);
  std::vector<Tree::Node> nodes(std::max<int64_t>(ceil_div(count, kLanes), 1), {{far, far, far}, {-far, -far, -far}});
  for (int64_t child = 0; child < count; ++child) {
    for (int axis = 0; axis < 3; ++axis) {
      const auto [low, high] = bounds(child, axis);
      nodes[child / kLanes].low[axis][child % kLanes] = least_of(low);
      nodes[child / kLanes].high[axis][child % kLanes] = greatest_of(high);
    }
  }
  return nodes;
}

struct Range {
  Floats low, high;
};

}  // namespace

std::vector<int32_t> curve_order(const float* points, int64_t count, int64_t dim, int64_t pile) {
  std::vector<int32_t> rows, order;
  rows.reserve(count);
  order.reserve(count);
  for (int64_t row = 0; row < count; ++row) {
    if (is_finite(point_at(points, row, dim))) rows.push_back(row);
  }
  append_sorted(points, dim, rows, pile, order);
  return order;
}

Tree::Tree(const float* points, int64_t dim, const std::vector<int32_t>& order)
    : size(order.size()),
      packs(ceil_div(size, kLeaf) * kPacks, {{splat(kNaN), splat(kNaN), splat(kNaN)}, splat(kNoIndex)}) {
  for (int64_t position = 0; position < size; ++position) {
    const Point point = point_at(points, order[position], dim);
    Pack& pack = packs[position / kLanes];
    for (int axis = 0; axis < 3; ++axis) pack.axes[axis][position % kLanes] = point[axis];
    pack.rows[position % kLanes] = order[position];
  }
  levels.push_back(parents_of(ceil_div(size, kLeaf), [&](int64_t leaf, int axis) {
    Range range{splat(kInfinity), splat(-kInfinity)};
    for (int64_t pack = leaf * kPacks; pack < (leaf + 1) * kPacks; ++pack) {
      range = {lesser(packs[pack].axes[axis], range.low), greater(packs[pack].axes[axis], range.high)};
    }
    return range;
  }));
  while (levels.back().size() > 1) {
    const std::vector<Node>& below = levels.back();
    levels.push_back(parents_of(
        below.size(), [&](int64_t node, int axis) { return Range{below[node].low[axis], below[node].high[axis]}; }));
  }
}

}  // namespace fastproto::ISA
