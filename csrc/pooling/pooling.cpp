// The maximum over neighbours. A task takes a block of queries, or in the backward pass one cache line of channels of
// all of them, so that no two tasks add to one place. Bound by memory.
#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace fastproto::ISA {

void neighbour_max(const float* features, const int64_t* neighbours, float* maximum, int64_t* winners, int64_t queries,
                   int64_t k, int64_t dim) {
  constexpr int64_t kQueries = 128;
  for_each_task(ceil_div(queries, kQueries), [&](int64_t task) {
    for (int64_t query = task * kQueries; query < std::min(queries, (task + 1) * kQueries); ++query) {
      for (int64_t channel = 0; channel < dim; channel += kLanes) {
        Floats best = splat(-kInfinity);
        Ints rows = splat(-1);
        for (int64_t edge = (query + 1) * k; edge-- > query * k;) {
          const int64_t row = neighbours[edge];
          if (row < 0) continue;
          const Floats values = load_first(features + row * dim + channel, dim - channel);
          const Floats next = values != values ? values : greater(values, best);
          rows = next != next ? (values != values ? splat(int32_t(row)) : rows)
                              : (values == next ? splat(int32_t(row)) : rows);
          best = next;
        }
        store_first(maximum + query * dim + channel, best, dim - channel);
        int32_t lanes[kLanes];
        store(lanes, rows);
        std::copy_n(lanes, std::min<int64_t>(kLanes, dim - channel), winners + query * dim + channel);
      }
    }
  });
}

void neighbour_max_backward(const float* grad, const int64_t* winners, float* grad_features, int64_t queries,
                            int64_t dim) {
  constexpr int64_t kLine = 16;
  for_each_task(ceil_div(dim, kLine), [&](int64_t task) {
    for (int64_t query = 0; query < queries; ++query) {
      for (int64_t channel = task * kLine; channel < std::min(dim, (task + 1) * kLine); ++channel) {
        if (const int64_t row = winners[query * dim + channel]; row >= 0)
          grad_features[row * dim + channel] += grad[query * dim + channel];
      }
    }
  });
}

}  // namespace fastproto::ISA
