// Each output row gathers its own pairs in a fixed order, so no two threads write one row. Bound by reading the
// other row of each pair.
#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fastproto::ISA {
namespace {

constexpr int kStrip = 4, kBatch = 32;

struct Pair {
  const float* other;
  float weight;
};

// out += the sum of weight * (own - other)
void add_differences(const float* own, const Pair* pairs, int64_t count, int64_t dim, float* out) {
  const auto add = [&](auto vectors, int64_t channel, int64_t width) {
    Floats sums[vectors] = {}, centre[vectors];
    for (int part = 0; part < vectors; ++part) centre[part] = load_first(own + channel + part * kLanes, width);
    for (int64_t pair = 0; pair < count; ++pair) {
      for (int part = 0; part < vectors; ++part) {
        const Floats other = load_first(pairs[pair].other + channel + part * kLanes, width);
        sums[part] = fused(splat(pairs[pair].weight), centre[part] - other, sums[part]);
      }
    }
    for (int part = 0; part < vectors; ++part) {
      float* target = out + channel + part * kLanes;
      store_first(target, load_first(target, width) + sums[part], width);
    }
  };
  int64_t channel = 0;
  for (; channel + kStrip * kLanes <= dim; channel += kStrip * kLanes)
    add(std::integral_constant<int, kStrip>{}, channel, kLanes);
  for (; channel < dim; channel += kLanes) add(std::integral_constant<int, 1>{}, channel, dim - channel);
}

// each_pair(row, visit) calls visit(pair) for the pairs of that row.
template <class EachPair>
void sum_rows(const float* rows, int64_t count, int64_t dim, float* out, EachPair each_pair) {
  const int64_t step = std::clamp<int64_t>(count / 64, 4, 256);
  for_each_task(ceil_div(count, step), [&](int64_t task) {
    for (int64_t row = task * step; row < std::min(count, (task + 1) * step); ++row) {
      Pair batch[kBatch];
      int64_t size = 0;
      const auto flush = [&] {
        add_differences(rows + row * dim, batch, std::exchange(size, 0), dim, out + row * dim);
      };
      std::fill_n(out + row * dim, dim, 0.f);
      each_pair(row, [&](Pair pair) {
        batch[size++] = pair;
        if (size == kBatch) flush();
      });
      if (size) flush();
    }
  });
}

}  // namespace

void pair_differences(const float* queries, const float* points, const int64_t* indices, const float* weights,
                      float* for_queries, float* for_points, int64_t query_count, int64_t k, int64_t point_count,
                      int64_t dim) {
  const auto end_of = [=](int64_t pair) { return weights[pair] == 0 ? -1 : indices[pair]; };
  if (for_queries) {
    sum_rows(queries, query_count, dim, for_queries, [&](int64_t row, auto visit) {
      for (int64_t pair = row * k; pair < (row + 1) * k; ++pair) {
        if (end_of(pair) >= 0) visit({points + indices[pair] * dim, weights[pair]});
      }
    });
  }
  if (for_points) {
    const Groups incoming(query_count * k, point_count, end_of);
    sum_rows(points, point_count, dim, for_points, [&](int64_t row, auto visit) {
      for (const int64_t* pair = incoming.of(row); pair != incoming.of(row + 1); ++pair)
        visit({queries + *pair / k * dim, weights[*pair]});
    });
  }
}

}  // namespace fastproto::ISA
