// Exact nearest neighbours.
//
// In space, the points beside a query on the tree's curve bound its k-th distance, and one descent collects what lies
// within that bound. In feature space, a block of queries is screened against the cloud a span at a time, and the
// minima of interleaved groups of scores give the bound; the product sets the speed.
#include <optional>

#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "cpu/screen.h"
#include "cpu/tree.h"
#include "neighbours/shortlist.h"

namespace fastproto::ISA {
namespace {

// One cloud, its queries, and their rows of the result.
struct Cloud {
  void write(int64_t query, Shortlist& found) const {
    found.write(first_row, k, distances + query * k, indices + query * k);
  }
  void write_not_finite(int64_t query) const {
    std::fill_n(distances + query * k, k, kNaN);
    std::fill_n(indices + query * k, k, -1);
  }

  const float *points, *queries;
  int64_t size, query_count, first_row, dim, k;
  float* distances;
  int64_t* indices;
};

class SpatialSearch {
 public:
  static constexpr int64_t kQueries = 256;

  explicit SpatialSearch(const Cloud& cloud)
      : cloud_(cloud),
        order_(curve_order(cloud.points, cloud.size, cloud.dim, cloud.k)),
        tree_(cloud.points, cloud.dim, order_) {
    in_tree_ = cloud.queries == cloud.points && cloud.query_count == cloud.size && tree_.size == cloud.size;
    if (in_tree_) return;
    order_ = curve_order(cloud.queries, cloud.query_count, cloud.dim);
    for (int64_t query = 0; query < cloud.query_count; ++query) {
      if (!is_finite(point_at(cloud.queries, query, cloud.dim))) cloud.write_not_finite(query);
    }
  }

  struct Scratch {
    Scratch(int64_t k, int64_t) : found(k, Tree::kLeaf), window(round_up(3 * k + 8, kLanes)) {}
    Shortlist found;
    std::vector<float> window;
    Point query{};
    float bound = 0;
  };

  void run(int64_t first, Scratch& scratch) const {
    const int root = tree_.levels.size() - 1;
    const int64_t packs = tree_.packs.size(), width = std::min<int64_t>(scratch.window.size() / kLanes, packs);
    for (int64_t index = first; index < std::min<int64_t>(first + kQueries, order_.size()); ++index) {
      int64_t position = in_tree_ ? index : 0;
      scratch.query = point_at(cloud_.queries, order_[index], cloud_.dim);
      scratch.bound = kInfinity;
      if (!in_tree_) find_nearest(root, 0, scratch, position);
      const int64_t start = std::clamp<int64_t>((position - (width - 1) * kLanes / 2) / kLanes, 0, packs - width);
      for (int64_t pack = 0; pack < width; ++pack)
        store(&scratch.window[pack * kLanes], tree_.packs[start + pack].distances(scratch.query));
      scratch.bound = widened(bound_of_nearest(scratch.window.data(), width * kLanes, cloud_.k));
      scratch.found.size = 0;
      collect(root, 0, scratch);
      cloud_.write(order_[index], scratch.found);
    }
  }

 private:
  // Squares that differ in their last bits can have one root, and the lower row then wins.
  static float widened(float bound) { return std::min(bound * (1 + 4 * FLT_EPSILON), FLT_MAX); }

  void find_nearest(int level, int64_t node, Scratch& scratch, int64_t& position) const {
    Floats gaps = tree_.levels[level][node].gaps(scratch.query);
    for (float gap; (gap = least_of(gaps)) < scratch.bound;) {
      const int lane = __builtin_ctz(bits(gaps == gap));
      const int64_t child = node * kLanes + lane;
      gaps = lane_numbers() == lane ? splat(kInfinity) : gaps;
      if (level) {
        find_nearest(level - 1, child, scratch, position);
        continue;
      }
      for (int64_t pack = child * Tree::kPacks; pack < (child + 1) * Tree::kPacks; ++pack) {
        const Floats distances = tree_.packs[pack].distances(scratch.query);
        if (!bits(distances < scratch.bound)) continue;
        scratch.bound = least_of(lesser(distances, splat(kInfinity)));
        position = pack * kLanes + __builtin_ctz(bits(distances == scratch.bound));
      }
    }
  }

  void collect(int level, int64_t node, Scratch& scratch) const {
    for_each_bit(bits(tree_.levels[level][node].gaps(scratch.query) <= scratch.bound), [&](int lane) {
      const int64_t child = node * kLanes + lane;
      if (level) return collect(level - 1, child, scratch);
      for (int64_t pack = child * Tree::kPacks; pack < (child + 1) * Tree::kPacks; ++pack) {
        const Floats distances = tree_.packs[pack].distances(scratch.query);
        scratch.found.append(bits(distances <= scratch.bound), distances, tree_.packs[pack].rows);
      }
      if (scratch.found.crowded()) {
        scratch.found.settle();
        scratch.bound = widened(scratch.found.values[scratch.found.size - 1]);
      }
    });
  }

  Cloud cloud_;
  std::vector<int32_t> order_;
  Tree tree_;
  bool in_tree_;
};

class FeatureSearch {
 public:
  static constexpr int64_t kQueries = 8 * kTileRows, kSpan = 1024, kStretchFloats = 1 << 15;

  // The cloud is kept as panels of kTileColumns rounded columns, each contiguous.
  explicit FeatureSearch(const Cloud& cloud)
      : cloud_(cloud),
        screen_(cloud.dim),
        centre_(rough_centre(cloud.points, cloud.size, cloud.dim)),
        panels_(ceil_div(cloud.size, kTileColumns), screen_.width() * kTileColumns) {
    Matrix rounded(kTileColumns, screen_.width());
    for (int64_t first = 0; first < cloud.size; first += kTileColumns) {
      int64_t rows[kTileColumns];
      std::iota(rows, rows + kTileColumns, first);
      const int64_t size = std::min<int64_t>(kTileColumns, cloud.size - first);
      screen_.round({cloud.points, rows, size, cloud.dim, centre_.data()}, rounded);
      screen_.to_columns(rounded, size, panels_[first / kTileColumns], kTileColumns);
    }
  }

  struct Scratch {
    Scratch(int64_t k, int64_t dim)
        : groups(round_up(5 * k / 2 + 1, 2 * kLanes)),
          queries(kQueries, Screen(dim).width()),
          scores(kQueries, kSpan),
          minima(kQueries, groups),
          found(kQueries, Shortlist(k, kSpan)) {}
    int64_t groups;
    Matrix queries, scores, minima;
    std::vector<Shortlist> found;
  };

  void run(int64_t first, Scratch& scratch) const {
    const int64_t count = std::min(kQueries, cloud_.query_count - first), dim = cloud_.dim;
    int64_t rows[kQueries];
    std::iota(rows, rows + count, first);
    screen_.round({cloud_.queries, rows, count, dim, centre_.data()}, scratch.queries);
    for (int64_t query = 0; query < count; ++query) {
      std::fill_n(scratch.minima[query], scratch.groups, kInfinity);
      scratch.found[query].size = 0;
    }
    for (int64_t start = 0; start < cloud_.size; start += kSpan) {
      const int64_t span = std::min(kSpan, cloud_.size - start);
      for (int64_t column = 0; column < span; column += kTileColumns) {
        screen_.score(scratch.queries.view(), {panels_[(start + column) / kTileColumns], kTileColumns},
                      scratch.scores[0] + column, scratch.scores.stride, count,
                      std::min<int64_t>(kTileColumns, span - column));
      }
      for (int64_t query = 0; query < count; ++query) {
        admit(start, span, query, scratch);
        if (!scratch.found[query].crowded()) continue;
        measure(first + query, scratch.found[query], 0, cloud_.size);
        scratch.found[query].settle();
      }
    }
    for (int64_t query = 0; query < count; ++query) tighten(query, scratch);
    // Candidates come in the order of their rows, so the queries can share each stretch of the cloud while it is
    // cached.
    int64_t measured[kQueries] = {};
    const int64_t stretch = std::max(kStretchFloats / dim, cloud_.size / cloud_.k * 16);
    for (int64_t end = stretch; end < cloud_.size + stretch; end += stretch) {
      for (int64_t query = 0; query < count; ++query)
        measured[query] = measure(first + query, scratch.found[query], measured[query], end);
    }
    for (int64_t query = 0; query < count; ++query) {
      cloud_.write(first + query, scratch.found[query]);
      if (!is_finite(cloud_.queries + (first + query) * dim, dim)) cloud_.write_not_finite(first + query);
    }
  }

 private:
  // k groups with a minimum under the bound are k distinct points under it.
  void admit(int64_t start, int64_t span, int64_t query, Scratch& scratch) const {
    const float* scores = scratch.scores[query];
    float* minima = scratch.minima[query];
    const int64_t groups = scratch.groups;
    for (int64_t column = 0; column < std::min(groups, span); column += kLanes) {
      float* group = minima + (start + column) % groups;
      Floats least = load(group);
      for (int64_t member = column; member < span; member += groups) least = lesser(load(scores + member), least);
      store(group, least);
    }
    const float limit =
        screen_.doubt_limit(bound_of_nearest(minima, groups, cloud_.k), scratch.queries[query][screen_.norm_at()]);
    Shortlist& found = scratch.found[query];
    found.drop_above(limit);
    found.append_within(limit, scores, span, start);
  }

  // The groups' bound admits about 1.4 k candidates, and their own scores give a closer one.
  void tighten(int64_t query, Scratch& scratch) const {
    Shortlist& found = scratch.found[query];
    if (found.size < cloud_.k + kLanes) return;
    store(&found.values[found.size], splat(kInfinity));
    const float bound = bound_of_nearest(found.values.data(), round_up(found.size, kLanes), cloud_.k);
    found.drop_above(screen_.doubt_limit(bound, scratch.queries[query][screen_.norm_at()]));
  }

  // Measures the candidates from `index` on, four at a time, and stops at a row that is not before `end`.
  int64_t measure(int64_t query, Shortlist& found, int64_t index, int64_t end) const {
    const int64_t dim = cloud_.dim, last = found.size - 1;
    for (; index <= last && found.rows[index] < end; index += 4) {
      const float* others[4];
      for (int other = 0; other < 4; ++other)
        others[other] = cloud_.points + found.rows[std::min(index + other, last)] * dim;
      squared_distances<4>(cloud_.queries + query * dim, others, dim, &found.values[index]);
    }
    return index;
  }

  Cloud cloud_;
  Screen screen_;
  std::vector<float> centre_;
  Matrix panels_;
};

template <class Search>
void search(const std::vector<Cloud>& clouds, int64_t dim) {
  std::vector<std::optional<Search>> searches(clouds.size());
  for_each_task(clouds.size(), [&](int64_t cloud) { searches[cloud].emplace(clouds[cloud]); });
  std::vector<std::pair<const Search*, int64_t>> tasks;
  int64_t most = 0;
  for (size_t cloud = 0; cloud < clouds.size(); ++cloud) {
    most = std::max(most, std::min(clouds[cloud].k, clouds[cloud].size));
    for (int64_t first = 0; first < clouds[cloud].query_count; first += Search::kQueries)
      tasks.emplace_back(&*searches[cloud], first);
  }
  on_threads(tasks.size(), [&](Queue& queue) {
    typename Search::Scratch scratch(most, dim);
    for (int64_t task; queue.next(task);) tasks[task].first->run(tasks[task].second, scratch);
  });
}

}  // namespace

void knn(const float* points, const float* queries, const int64_t* offsets, const int64_t* query_offsets,
         float* distances, int64_t* indices, int64_t clouds, int64_t dim, int64_t k) {
  std::vector<Cloud> parts;
  for (int64_t cloud = 0; k && cloud < clouds; ++cloud) {
    const int64_t row = offsets[cloud], query = query_offsets[cloud];
    parts.push_back({points + row * dim, queries + query * dim, offsets[cloud + 1] - row,
                     query_offsets[cloud + 1] - query, row, dim, k, distances + query * k, indices + query * k});
  }
  dim <= 3 ? search<SpatialSearch>(parts, dim) : search<FeatureSearch>(parts, dim);
}

}  // namespace fastproto::ISA
