// A task streams one chunk of a class through an online softmax, a block of centred points at a time; the chunks are
// merged by log-sum-exp. The backward pass recomputes the weights. Bound by two products per block, or three to five.
#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fastproto::ISA {
namespace {

// A block of points in both layouts: as keys (dim, points) and as values (points, dim).
struct Block {
  explicit Block(int64_t dim) : keys(dim, kBlock), values(kBlock, dim) {}
  void fill(const Centred& points) {
    points.as_rows(values);
    points.as_columns(keys[0], keys.stride);
  }
  Matrix keys, values;
};

// The unnormalised attention of one chunk, relative to each token's highest score.
struct Partial {
  Partial() = default;
  Partial(int64_t tokens, int64_t dim) : attended(tokens, dim), sums(tokens, kLanes), peaks(tokens, -kInfinity) {}

  // Turns one token's scores into weights, first rescaling what it has gathered if they hold a new peak.
  FASTPROTO_INLINE void weigh(int64_t token, float* scores, int64_t size, int64_t dim) {
    std::fill(scores + size, scores + round_up(size, kLanes), -kInfinity);
    Floats highest = splat(peaks[token]), sum = load(sums[token]);
    for (int64_t point = 0; point < size; point += kLanes) highest = greater(load(scores + point), highest);
    if (bits(highest > peaks[token])) {
      const float peak = greatest_of(highest);
      const Floats decay = exponential(splat(peaks[token] - peak));
      float* row = attended[token];
      for (int64_t channel = 0; channel < dim; channel += kLanes) store(row + channel, load(row + channel) * decay);
      sum *= decay;
      peaks[token] = peak;
    }
    const float peak = peaks[token];
    for (int64_t point = 0; point < size; point += kLanes) {
      const Floats weights = exponential(load(scores + point) - peak);
      store(scores + point, weights);
      sum += weights;
    }
    store(sums[token], sum);
  }

  Matrix attended, sums;
  std::vector<float> peaks;
};

}  // namespace

void class_attention(const float* queries, const float* features, const int64_t* labels, const float* mean,
                     float* attended, float* log_sums, int64_t points, int64_t classes, int64_t tokens, int64_t dim) {
  const Classes groups(labels, points, classes, tokens);
  std::vector<Partial> partials(groups.chunks.size());
  on_threads(partials.size(), [&](Queue& queue) {
    Block block(dim);
    Matrix scores(tokens, kBlock);
    for (int64_t task; queue.next(task);) {
      const auto& chunk = groups.chunks[task];
      Partial& partial = partials[task] = Partial(tokens, dim);
      for_each_block(chunk, kBlock, [&](const int64_t* rows, int64_t size) {
        block.fill({features, rows, size, dim, mean + chunk.label * dim});
        multiply({queries + chunk.label * tokens * dim, dim}, block.keys.view(), scores[0], scores.stride, tokens, size,
                 dim);
        for (int64_t token = 0; token < tokens; ++token) partial.weigh(token, scores[token], size, dim);
        multiply(scores.view(), block.values.view(), partial.attended[0], partial.attended.stride, tokens, dim, size,
                 Write::kAdd);
      });
    }
  });

  for_each_task(classes, [&, dim](int64_t label) {
    const Partial *first = partials.data() + groups.first_chunk[label],
                  *last = partials.data() + groups.first_chunk[label + 1];
    std::vector<double> total(dim);
    for (int64_t token = 0; token < tokens; ++token) {
      double peak = -kInfinity, sum = 0;
      for (auto part = first; part != last; ++part) peak = std::max<double>(peak, part->peaks[token]);
      std::fill(total.begin(), total.end(), 0.0);
      for (auto part = first; part != last; ++part) {
        const double decay = std::exp(part->peaks[token] - peak);
        const float* row = part->attended[token];
        sum += decay * sum_of(load(part->sums[token]));
        for (int64_t channel = 0; channel < dim; ++channel) total[channel] += decay * row[channel];
      }
      const double share = first == last ? 0 : 1 / sum;
      float* out = attended + (label * tokens + token) * dim;
      for (int64_t channel = 0; channel < dim; ++channel) out[channel] = total[channel] * share;
      log_sums[label * tokens + token] = peak + std::log(sum);
    }
  });
}

void class_attention_backward(const float* queries, const float* features, const int64_t* labels, const float* mean,
                              const float* log_sums, const float* grad, const float* baselines, float* grad_queries,
                              float* grad_features, int64_t points, int64_t classes, int64_t tokens, int64_t dim) {
  const Classes groups(labels, points, classes, tokens);
  std::vector<Matrix> partials(groups.chunks.size());
  if (grad_features) clear_ignored(labels, points, dim, grad_features);
  on_threads(partials.size(), [&](Queue& queue) {
    Block block(dim);
    Matrix weights(tokens, kBlock), grad_scores(tokens, kBlock), grad_rows(grad_features ? kBlock : 0, dim);
    for (int64_t task; queue.next(task);) {
      const auto& chunk = groups.chunks[task];
      const int64_t first = chunk.label * tokens;
      const View own_queries{queries + first * dim, dim}, own_grad{grad + first * dim, dim};
      const Matrix padded_queries = padded(own_queries, grad_features ? tokens : 0, dim);
      const Matrix padded_grad = padded(own_grad, grad_features ? tokens : 0, dim);
      Matrix& partial = partials[task] = Matrix(tokens, dim);
      for_each_block(chunk, kBlock, [&](const int64_t* rows, int64_t size) {
        block.fill({features, rows, size, dim, mean + chunk.label * dim});
        multiply(own_queries, block.keys.view(), weights[0], weights.stride, tokens, size, dim);
        multiply(own_grad, block.keys.view(), grad_scores[0], grad_scores.stride, tokens, size, dim);
        for (int64_t token = 0; token < tokens; ++token) {
          const float log_sum = log_sums[first + token], baseline = baselines[first + token];
          for (int64_t point = 0; point < size; point += kLanes) {
            const Floats weight = exponential(load(weights[token] + point) - log_sum);
            store(weights[token] + point, weight);
            store(grad_scores[token] + point, weight * (load(grad_scores[token] + point) - baseline));
          }
        }
        multiply(grad_scores.view(), block.values.view(), partial[0], partial.stride, tokens, dim, size, Write::kAdd);
        if (!grad_features) return;
        multiply(weights.view().transposed(), padded_grad.view(), grad_rows[0], grad_rows.stride, size, dim, tokens);
        multiply(grad_scores.view().transposed(), padded_queries.view(), grad_rows[0], grad_rows.stride, size, dim,
                 tokens, Write::kAdd);
        for (int64_t row = 0; row < size; ++row) std::copy_n(grad_rows[row], dim, grad_features + rows[row] * dim);
      });
    }
  });

  for_each_task(classes, [&](int64_t label) {
    sum_matrices(partials.data() + groups.first_chunk[label], partials.data() + groups.first_chunk[label + 1], tokens,
                 dim, grad_queries + label * tokens * dim);
  });
}

}  // namespace fastproto::ISA
