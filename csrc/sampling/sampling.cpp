// Exact farthest point sampling that skips most of the work.
//
// In space, a pick updates only the boxes of a tree that it can reach; each pick waits for the one before, so latency
// sets the speed. In feature space, distances are kept as stale upper bounds, and a row catches up with the picks only
// while it could still be the farthest; reading those rows sets the speed.
#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "cpu/screen.h"
#include "cpu/tree.h"

namespace fastproto::ISA {
namespace {

// Below any distance, so that a duplicate of a taken point is still picked before it.
constexpr float kTaken = -1;

class SpatialSampler {
 public:
  SpatialSampler(const float* points, int64_t size, int64_t dim, int64_t count)
      : points_(points),
        dim_(dim),
        tree_(points, dim, order_of(points, size, dim, count)),
        nearest_(tree_.packs.size() * kLanes, kTaken),
        positions_(size) {
    std::fill_n(nearest_.begin(), size, kInfinity);
    for (int64_t position = 0; position < size; ++position)
      positions_[tree_.packs[position / kLanes].rows[position % kLanes]] = position;
    int64_t children = ceil_div(size, Tree::kLeaf);
    for (const auto& level : tree_.levels) {
      // Every child starts out stale, which makes the first pick visit it.
      auto& candidates = farthest_.emplace_back(level.size(), Candidates{splat(kTaken), splat(kNoIndex)});
      for (int64_t child = 0; child < children; ++child) candidates[child / kLanes].distances[child % kLanes] = kNaN;
      children = level.size();
    }
  }

  // Takes a row and returns the next.
  int64_t take(int64_t row) {
    pick_ = point_at(points_, row, dim_);
    pick_leaf_ = positions_[row] / Tree::kLeaf;
    nearest_[positions_[row]] = kTaken;
    return update(tree_.levels.size() - 1, 0).row;
  }

 private:
  struct Farthest {
    float distance;
    int32_t row;
  };
  struct Candidates {
    FASTPROTO_INLINE Farthest best() const {
      const float distance = greatest_of(distances);
      return {distance, least_of(distances == distance ? rows : splat(kNoIndex))};
    }
    Floats distances;
    Ints rows;
  };

  // Sorting costs about as much as 40 passes over the points.
  static std::vector<int32_t> order_of(const float* points, int64_t size, int64_t dim, int64_t count) {
    const bool sorted = count > 40;
    std::vector<int32_t> order = sorted ? curve_order(points, size, dim) : std::vector<int32_t>();
    for (int64_t row = 0; int64_t(order.size()) < size; ++row) {
      if (!sorted || !is_finite(point_at(points, row, dim))) order.push_back(row);
    }
    return order;
  }

  FASTPROTO_INLINE Farthest update_leaf(int64_t leaf) {
    Candidates found{splat(kTaken), splat(kNoIndex)};
    for (int64_t pack = leaf * Tree::kPacks; pack < (leaf + 1) * Tree::kPacks; ++pack) {
      const Floats distances = lesser(tree_.packs[pack].distances(pick_), load(&nearest_[pack * kLanes]));
      store(&nearest_[pack * kLanes], distances);
      const Floats highest = greater(distances, found.distances);
      found = {highest, lesser(distances == highest ? tree_.packs[pack].rows : splat(kNoIndex),
                               found.distances == highest ? found.rows : splat(kNoIndex))};
    }
    return found.best();
  }

  Farthest update(int level, int64_t node) {
    Candidates found = farthest_[level][node];
    uint32_t reached =
        bits(tree_.levels[level][node].gaps(pick_) < found.distances) | bits(found.distances != found.distances);
    const int64_t holder = pick_leaf_ >> (level * __builtin_ctz(kLanes));
    if (holder / kLanes == node) reached |= 1u << holder % kLanes;
    for_each_bit(reached, [&](int lane) {
      const Farthest child = level ? update(level - 1, node * kLanes + lane) : update_leaf(node * kLanes + lane);
      const Ints here = lane_numbers() == lane;
      found = {here ? splat(child.distance) : found.distances, here ? splat(child.row) : found.rows};
    });
    farthest_[level][node] = found;
    return found.best();
  }

  const float* points_;
  int64_t dim_, pick_leaf_ = 0;
  Point pick_{};
  Tree tree_;
  std::vector<float> nearest_;
  std::vector<int32_t> positions_;
  std::vector<std::vector<Candidates>> farthest_;
};

class FeatureSampler {
 public:
  FeatureSampler(const float* points, int64_t size, int64_t dim, int64_t)
      : points_(points), size_(size), dim_(dim), bounds_(round_up(size, kLanes), kTaken), seen_(size) {
    std::fill_n(bounds_.begin(), size, kInfinity);
  }

  // Takes a row and returns the next.
  int64_t take(int64_t row) {
    bounds_[row] = kTaken;
    picks_.push_back(points_ + row * dim_);
    std::atomic<uint64_t> best{0};
    const int64_t step = round_up(std::max<int64_t>(size_ / 64, (1 << 18) / dim_), kLanes);
    for_each_task(ceil_div(size_, step),
                  [&](int64_t task) { scan(task * step, std::min(size_, (task + 1) * step), best); });
    return ~uint32_t(best.load());
  }

 private:
  // Orders by distance, then by falling row.
  static uint64_t rank(float distance, int64_t row) {
    return uint64_t(read_as<uint32_t>(&distance)) << 32 | ~uint32_t(row);
  }

  void scan(int64_t first, int64_t last, std::atomic<uint64_t>& shared) {
    uint64_t best = shared.load(std::memory_order_relaxed);
    const int64_t picks = picks_.size();
    for (; first < last; first += kLanes) {
      const uint32_t bar = best >> 32;
      for_each_bit(bits(load(&bounds_[first]) >= read_as<float>(&bar)), [&](int lane) {
        const int64_t row = first + lane;
        float bound = bounds_[row];
        int64_t seen = seen_[row];
        for (; seen < picks && rank(bound, row) > best; ++seen) {
          bound = std::min(bound, squared_distance(points_ + row * dim_, picks_[seen], dim_));
        }
        bounds_[row] = bound;
        seen_[row] = seen;
        while (rank(bound, row) > best) {
          if (shared.compare_exchange_weak(best, rank(bound, row), std::memory_order_relaxed)) best = rank(bound, row);
        }
      });
    }
  }

  const float* points_;
  int64_t size_, dim_;
  std::vector<float> bounds_;
  std::vector<int32_t> seen_;  // How many of the picks each bound accounts for.
  std::vector<const float*> picks_;
};

template <class Sampler>
void sample(const float* points, int64_t first, int64_t size, int64_t dim, int64_t count, int64_t row, int64_t* picks) {
  Sampler sampler(points + first * dim, size, dim, count);
  picks[0] = first + row;
  for (int64_t step = 1; step < count; ++step) picks[step] = first + (row = sampler.take(row));
}

}  // namespace

void farthest_point_sample(const float* points, const int64_t* offsets, const int64_t* counts, int64_t* picks,
                           int64_t clouds, int64_t dim, int64_t slots, int64_t start) {
  std::fill_n(picks, clouds * slots, -1);
  const auto run = dim <= 3 ? sample<SpatialSampler> : sample<FeatureSampler>;
  for_each_task(clouds, [&](int64_t cloud) {
    if (counts[cloud])
      run(points, offsets[cloud], offsets[cloud + 1] - offsets[cloud], dim, counts[cloud], start,
          picks + cloud * slots);
  });
}

}  // namespace fastproto::ISA
