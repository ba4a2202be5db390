// Window attention with contextual relative positions. A task takes a few heads of one chunk of windows through an
// online softmax, a tile at a time; the backward pass recomputes the weights. Bound by the loads from the position
// tables, and in the backward pass by the additions to their gradients, of which each chunk has its own copy.
#include "cpu/entries.h"
#include "windows/tiles.h"

namespace fastproto::ISA {
namespace {

enum Part { kQuery, kKey, kValue };

struct Problem {
  // Where a head of a point begins in (points, 3, heads, channels), and a table in (heads, 3, bins, axes, channels).
  int64_t place(int64_t row, Part part, int64_t head) const { return ((row * 3 + part) * heads + head) * kChannels; }
  int64_t table(Part part, int64_t head) const { return (head * 3 + part) * 3 * bins * kChannels; }

  const float *qkv, *tables, *xyz;
  int64_t points, heads, bins;
  double window;
  float scale;
};

// One head of a tile.
struct Worker : Problem {
  explicit Worker(const Problem& problem) : Problem(problem), tile(xyz, bins, window) {}

  // Gathers the head's vectors, and leaves the logits in `weights`. The rows lie all over memory, so it
  // meanwhile fetches the next head's vectors, and what the pass will need of each query and key.
  template <class ForQuery, class ForKey>
  void score(int64_t head, ForQuery for_query, ForKey for_key) {
    const int64_t height = tile.height, width = tile.width, stride = tile.stride;
    for (int64_t query = 0; query < height; ++query)
      queries[query] = Head::at(qkv + place(tile.queries[query], kQuery, head)) * scale;
    for (int64_t key = 0; key < width; ++key) {
      keys[key] = Head::at(qkv + place(tile.keys[key], kKey, head));
      values[key] = Head::at(qkv + place(tile.keys[key], kValue, head));
    }
    const float *query_table = tables + table(kQuery, head), *key_table = tables + table(kKey, head);
    const auto bins_of = tile.bins();
    const int64_t next = std::min(head + 1, heads - 1), share = ceil_div(width, height);
    for (int64_t query = 0; query < height; ++query) {
      for_query(tile.queries[query]);
      __builtin_prefetch(qkv + place(tile.queries[query], kQuery, next));
      for (int64_t key = query * share; key < std::min(width, (query + 1) * share); ++key) {
        for_key(tile.keys[key]);
        for (const Part part : {kKey, kValue}) __builtin_prefetch(qkv + place(tile.keys[key], part, next));
      }
      const Head own = queries[query];
      const auto terms = [&](int64_t key) __attribute__((always_inline)) {
        const Bins pair = bins_of(query * stride + key);
        return own.dot(keys[key] + pair.sum(query_table), keys[key].dot(pair.sum(key_table)));
      };
      for (int64_t key = 0; key < width; key += kLanes) {
        const Floats logits = lane_sums(terms, key, width, EachLane{});
        store(weights + query * stride + key, first_lanes(width - key) ? logits : splat(-kInfinity));
      }
    }
  }

  Tile tile;
  Head queries[kTileQueries], keys[kTileKeys] = {}, values[kTileKeys] = {};
  alignas(64) float weights[kTileQueries * kTileKeys];
};

struct Forward : Worker {
  using Worker::Worker;

  // `attended` and `sums` are relative to the `peaks` of the logits so far.
  void run(int64_t head, float* attended, float* peaks, float* sums) {
    const auto for_query = [=](int64_t row) {
      __builtin_prefetch(attended + (row * heads + head) * kChannels);
      __builtin_prefetch(peaks + row * heads + head);
      __builtin_prefetch(sums + row * heads + head);
    };
    score(head, for_query, [](int64_t) {});
    const int64_t height = tile.height, width = tile.width, stride = tile.stride;
    float decays[kTileQueries] = {}, highest[kTileQueries], totals[kTileQueries];
    for (int64_t query = 0; query < height; ++query) {
      float& peak = peaks[tile.queries[query] * heads + head];
      Floats most = splat(peak);
      for (int64_t key = 0; key < width; key += kLanes) most = greater(load(weights + query * stride + key), most);
      highest[query] = greatest_of(most);
      decays[query] = peak - highest[query];
      peak = highest[query];
    }
    for (int64_t query = 0; query < height; query += kLanes) store(decays + query, exponential(load(decays + query)));
    for (int64_t query = 0; query < height; ++query) {
      Floats total{};
      for (float *row = weights + query * stride, *end = row + width; row < end; row += kLanes) {
        const Floats weight = exponential(load(row) - highest[query]);
        store(row, weight);
        total += weight;
      }
      totals[query] = sum_of(total);
    }
    const float* value_table = tables + table(kValue, head);
    const auto bins_of = tile.bins();
    for (int64_t query = 0; query < height; ++query) {
      const int64_t slot = tile.queries[query] * heads + head;
      Head plain{}, placed{};
      for (int64_t key = 0, pair = query * stride; key < width; ++key, ++pair) {
        plain.add(values[key], weights[pair]);
        placed.add(bins_of(pair).sum(value_table), weights[pair]);
      }
      plain.add(Head::at(attended + slot * kChannels), decays[query]);
      (plain + placed).write(attended + slot * kChannels);
      sums[slot] = sums[slot] * decays[query] + totals[query];
    }
  }
};

struct Backward : Worker {
  using Worker::Worker;

  void run(int64_t head, const float* log_sums, const float* grad, const float* baselines, float* grad_qkv,
           float* grad_tables) {
    const auto for_query = [=](int64_t row) {
      __builtin_prefetch(grad + (row * heads + head) * kChannels);
      __builtin_prefetch(log_sums + row * heads + head);
      __builtin_prefetch(baselines + row * heads + head);
      __builtin_prefetch(grad_qkv + place(row, kQuery, head));
    };
    score(head, for_query, [=](int64_t row) {
      for (const Part part : {kKey, kValue}) __builtin_prefetch(grad_qkv + place(row, part, head));
    });
    const int64_t height = tile.height, width = tile.width, stride = tile.stride;
    const auto bins_of = tile.bins();
    const float* value_table = tables + table(kValue, head);
    for (int64_t query = 0; query < height; ++query) {
      const int64_t slot = tile.queries[query] * heads + head;
      const Head own = grads[query] = Head::at(grad + slot * kChannels);
      const float log_sum = log_sums[slot], baseline = baselines[slot];
      const auto terms = [&](int64_t key) __attribute__((always_inline)) {
        return own.dot(values[key] + bins_of(query * stride + key).sum(value_table));
      };
      for (int64_t key = 0, pair = query * stride; key < width; key += kLanes, pair += kLanes) {
        const Floats weight = exponential(load(weights + pair) - log_sum);
        store(weights + pair, weight);
        store(grad_logits + pair, weight * (lane_sums(terms, key, width, EachLane{}) - baseline));
      }
    }

    const float *query_table = tables + table(kQuery, head), *key_table = tables + table(kKey, head);
    float *for_queries = grad_tables + table(kQuery, head), *for_keys = grad_tables + table(kKey, head),
          *for_values = grad_tables + table(kValue, head);
    for (int64_t query = 0; query < height; ++query) {
      const Head own = queries[query], own_grad = grads[query];
      Head sum{};
      for (int64_t key = 0, pair = query * stride; key < width; ++key, ++pair) {
        const Bins where = bins_of(pair);
        const float weight = weights[pair], slope = grad_logits[pair];
        sum.add(keys[key] + where.sum(query_table), slope);
        where.add(own * slope, for_queries);
        where.add(own_grad * weight, for_values);
      }
      (sum * scale).add_to(grad_qkv + place(tile.queries[query], kQuery, head));
    }
    for (int64_t key = 0; key < width; ++key) {
      const Head own = keys[key];
      Head for_key{}, for_value{};
      for (int64_t query = 0, pair = key; query < height; ++query, pair += stride) {
        const Bins where = bins_of(pair);
        const float slope = grad_logits[pair];
        for_key.add(queries[query] + where.sum(key_table), slope);
        for_value.add(grads[query], weights[pair]);
        where.add(own * slope, for_keys);
      }
      for_key.add_to(grad_qkv + place(tile.keys[key], kKey, head));
      for_value.add_to(grad_qkv + place(tile.keys[key], kValue, head));
    }
  }

  Head grads[kTileQueries];
  alignas(64) float grad_logits[kTileQueries * kTileKeys];
};

// Calls run(worker, chunk, head) for each head of each tile.
template <class Pass, class Run>
void for_each_head(const Problem& problem, const Windows& windows, int64_t chunks, Run run) {
  for (const Windows::Round round : {Windows::kCells, Windows::kRegions}) {
    on_threads(chunks * ceil_div(problem.heads, kHeads), [&](Queue& queue) {
      const auto worker = std::make_unique<Pass>(problem);
      for (int64_t task; queue.next(task);) {
        const int64_t chunk = task % chunks, first = task / chunks * kHeads;
        windows.for_each_tile(round, chunk, chunks, worker->tile, [&] {
          for (int64_t head = first; head < std::min(first + kHeads, problem.heads); ++head) run(*worker, chunk, head);
        });
      }
    });
  }
}

}  // namespace

void window_attention(const float* qkv, const float* tables, const float* xyz, const int64_t* cells,
                      const int64_t* regions, const int64_t* sparse, float* attended, float* log_sums, int64_t points,
                      int64_t heads, int64_t bins, int64_t sparse_count, double window, double scale) {
  const int64_t slots = points * heads, step = 1024;
  std::vector<float> sums(slots);
  const auto for_each_slot = [&](auto visit) {
    for_each_task(ceil_div(slots, step), [&](int64_t task) {
      for (int64_t slot = task * step; slot < std::min(slots, (task + 1) * step); ++slot) visit(slot);
    });
  };
  for_each_slot([&](int64_t slot) {
    log_sums[slot] = -kInfinity;
    Head{}.write(attended + slot * kChannels);
  });
  for_each_head<Forward>(
      {qkv, tables, xyz, points, heads, bins, window, float(scale)},
      Windows(cells, regions, sparse, points, sparse_count), ceil_div(points, 128),
      [&](Forward& pass, int64_t, int64_t head) { pass.run(head, attended, log_sums, sums.data()); });
  for_each_slot([&](int64_t slot) {
    if (sums[slot] == 0) return;
    (Head::at(attended + slot * kChannels) * (1 / sums[slot])).write(attended + slot * kChannels);
    log_sums[slot] += std::log(sums[slot]);
  });
}

void window_attention_backward(const float* qkv, const float* tables, const float* xyz, const int64_t* cells,
                               const int64_t* regions, const int64_t* sparse, const float* log_sums, const float* grad,
                               const float* baselines, float* grad_qkv, float* grad_tables, int64_t points,
                               int64_t heads, int64_t bins, int64_t sparse_count, double window, double scale) {
  const int64_t size = 9 * bins * kChannels;
  const int64_t chunks = std::clamp<int64_t>(points / 256, 1, ceil_div(64 * kHeads, std::max<int64_t>(heads, 1)));
  std::vector<Matrix> partials(chunks);
  for_each_task(chunks, [&](int64_t chunk) { partials[chunk] = Matrix(1, heads * size); });
  for_each_head<Backward>({qkv, tables, xyz, points, heads, bins, window, float(scale)},
                          Windows(cells, regions, sparse, points, sparse_count), chunks,
                          [&](Backward& pass, int64_t chunk, int64_t head) {
                            pass.run(head, log_sums, grad, baselines, grad_qkv, partials[chunk][0]);
                          });
  for_each_task(heads, [&](int64_t head) {
    for (int64_t index = head * size; index < (head + 1) * size; index += kLanes) {
      Floats sum{};
      for (const Matrix& partial : partials) sum += load(partial[0] + index);
      store(grad_tables + index, sum);
    }
  });
}

}  // namespace fastproto::ISA
