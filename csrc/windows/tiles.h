// The pairs of window attention as tiles of queries by keys, and the sums over one row or column of a tile.
// A head's 16 channels lie along the lanes, so that a pair's position term is three vector loads.
#pragma once

#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fastproto::ISA {

constexpr int64_t kChannels = 16, kTileQueries = 96, kTileKeys = 128;
// Heads that share a task, and so the bins of its pairs.
constexpr int64_t kHeads = 3;

struct Head {
  static constexpr int kParts = kChannels / kLanes;
  template <class Part>
  static FASTPROTO_INLINE Head of(Part part) {
    Head head;
#pragma GCC unroll 4
    for (int index = 0; index < kParts; ++index) head.parts[index] = part(index);
    return head;
  }
  static FASTPROTO_INLINE Head at(const float* source) {
    return of([=](int index) { return load(source + index * kLanes); });
  }
  FASTPROTO_INLINE void write(float* target) const {
#pragma GCC unroll 4
    for (int index = 0; index < kParts; ++index) store(target + index * kLanes, parts[index]);
  }
  FASTPROTO_INLINE void add_to(float* target) const { (at(target) + *this).write(target); }
  FASTPROTO_INLINE Head operator+(const Head& other) const {
    return of([&](int index) { return parts[index] + other.parts[index]; });
  }
  FASTPROTO_INLINE Head operator*(float factor) const {
    return of([&](int index) { return parts[index] * factor; });
  }
  FASTPROTO_INLINE void add(const Head& other, float factor) {
    *this = of([&](int index) { return fused(other.parts[index], splat(factor), parts[index]); });
  }
  // The lanes of the result add up to those of `sum` plus the dot product.
  FASTPROTO_INLINE Floats dot(const Head& other, Floats sum = Floats{}) const {
#pragma GCC unroll 4
    for (int index = 0; index < kParts; ++index) sum = fused(parts[index], other.parts[index], sum);
    return sum;
  }

  Floats parts[kParts];
};

// Where a pair's three rows begin in a table (bins, axes, channels), whose busy middle so spreads over all cache sets.
struct Bins {
  FASTPROTO_INLINE Head sum(const float* table) const {
    return (Head::at(table + x) + Head::at(table + y)) + Head::at(table + z);
  }
  FASTPROTO_INLINE void add(const Head& term, float* table) const {
    term.add_to(table + x);
    term.add_to(table + y);
    term.add_to(table + z);
  }
  uint64_t x, y, z;
};

// Lane l of the result is the sum of the lanes of terms(first + l). Terms from `count` on are unspecified or left out.
template <int Size = kLanes, class Terms, int... Lane>
FASTPROTO_INLINE Floats lane_sums(const Terms& terms, int64_t first, int64_t count,
                                  std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Size == 1) {
    return terms(first);
  } else {
    constexpr int kHalf = Size / 2;
    const Floats a = lane_sums<kHalf>(terms, first, count, lanes);
    const Floats b = kHalf >= 4 && first + kHalf >= count ? a : lane_sums<kHalf>(terms, first + kHalf, count, lanes);
    return shuffle<(Lane & kHalf ? kLanes + Lane : Lane)...>(a, b) +
           shuffle<(Lane & kHalf ? kLanes + Lane - kHalf : Lane + kHalf)...>(a, b);
  }
}

// Every query of a tile attends to every key of it.
class Tile {
 public:
  Tile(const float* xyz, int64_t bins, double window)
      : xyz_(xyz), bins_(bins), reach_(2 * window), step_(4 * window / bins), starts_(3 * kTileQueries * kTileKeys) {}

  void fill(const int64_t* query_rows, int64_t query_count, const int64_t* key_rows, int64_t key_count) {
    queries = query_rows, keys = key_rows, height = query_count, width = key_count, stride = round_up(width, kLanes);
    typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
    const Floats rounder = splat(0x1.8p23f), last = splat(float(bins_ - 1));
    for (int axis = 0; axis < 3; ++axis) {
      float places[kTileKeys];
      for (int64_t key = 0; key < stride; ++key) places[key] = key < width ? xyz_[3 * keys[key] + axis] : 0;
      for (int64_t query = 0; query < height; ++query) {
        const float place = xyz_[3 * queries[query] + axis];
        for (int64_t key = 0; key < stride; key += kLanes) {
          const Floats offset = (((place - load(places + key)) * 1e5f + rounder) - rounder) / 1e5f;
          const Floats bin = lesser(greater(((offset + reach_) - 1e-4f) / step_, Floats{}), last);
          const Ints start = (3 * __builtin_convertvector(bin, Ints) + axis) * int32_t(kChannels);
          store(&starts_[axis * kPlane + query * stride + key], __builtin_convertvector(start, Shorts));
        }
      }
    }
  }

  // Reads the bins of the pair query * stride + key.
  auto bins() const {
    return [starts = starts_.data()](int64_t pair) {
      return Bins{starts[pair], starts[kPlane + pair], starts[2 * kPlane + pair]};
    };
  }

  const int64_t *queries = nullptr, *keys = nullptr;
  int64_t height = 0, width = 0, stride = 0;

 private:
  static constexpr int64_t kPlane = kTileQueries * kTileKeys;
  const float* xyz_;
  int64_t bins_;
  float reach_, step_;
  std::vector<uint16_t> starts_;
};

// Pairs come in two rounds: within cells, then from the sparse keys of regions. In a round, a point belongs to one
// window and a window to one chunk, so chunks can run side by side.
class Windows {
 public:
  enum Round { kCells, kRegions };

  Windows(const int64_t* cells, const int64_t* regions, const int64_t* sparse, int64_t points, int64_t sparse_count)
      : cells_(cells),
        points_(points),
        by_cell_(points, points + 1, [=](int64_t row) { return cells[row] + 1; }),
        by_region_(points, points + 1, [&](int64_t place) { return regions[by_cell_.items[place]] + 1; }),
        is_sparse_(points) {
    for (int64_t& item : by_region_.items) item = by_cell_.items[item];
    for (int64_t index = 0; index < sparse_count; ++index) {
      if (sparse[index] >= 0) is_sparse_[sparse[index]] = true;
    }
  }

  // Fills `tile` and calls visit() for each tile of a chunk.
  template <class Visit>
  void for_each_tile(Round round, int64_t chunk, int64_t chunks, Tile& tile, Visit visit) const {
    const auto cut = [&](const int64_t* queries, int64_t height, const int64_t* keys, int64_t width) {
      for (int64_t top = 0; top < height; top += kTileQueries) {
        for (int64_t left = 0; left < width; left += kTileKeys) {
          tile.fill(queries + top, std::min(kTileQueries, height - top), keys + left,
                    std::min(kTileKeys, width - left));
          visit();
        }
      }
    };
    const Groups& groups = round == kCells ? by_cell_ : by_region_;
    const auto first_of = [&](int64_t part) {
      const auto bounds = groups.bounds.begin();
      return std::lower_bound(bounds + 1, bounds + points_ + 1, part * points_ / chunks) - bounds;
    };
    std::vector<int64_t> candidates, keys;
    for (int64_t group = first_of(chunk), last = first_of(chunk + 1); group < last; ++group) {
      const int64_t *rows = groups.of(group), *end = rows + groups.size(group);
      if (round == kCells) {
        cut(rows, end - rows, rows, end - rows);
        continue;
      }
      candidates.clear();
      std::copy_if(rows, end, std::back_inserter(candidates), [&](int64_t row) { return is_sparse_[row]; });
      for (const int64_t* next; rows != end; rows = next) {
        const auto elsewhere = [&](int64_t row) { return cells_[row] != cells_[*rows]; };
        next = std::find_if(rows, end, elsewhere);
        keys.clear();
        std::copy_if(candidates.begin(), candidates.end(), std::back_inserter(keys), elsewhere);
        cut(rows, next - rows, keys.data(), keys.size());
      }
    }
  }

 private:
  const int64_t* cells_;
  int64_t points_;
  Groups by_cell_, by_region_;
  std::vector<char> is_sparse_;
};

}  // namespace fastproto::ISA
