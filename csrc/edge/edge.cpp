// The edges of a few points at a time are built in cache, multiplied by the weight and reduced at once. The backward
// pass builds them again. Bound by one product forward, and three backward.
#include <vector>

#include "cpu/entries.h"
#include "cpu/matrix.h"
#include "cpu/parallel.h"

namespace fastproto::ISA {
namespace {

constexpr int64_t kBlockEdges = 10 * kTileRows, kTaskBlocks = 16;
// The backward pass holds the edge gradients of this many tasks, until they are added to their neighbours' rows.
constexpr int64_t kWave = 16, kScatterTasks = 4;

struct Layer {
  Layer(const float* neighbour_term, const float* centre_term, const int64_t* neighbours, const float* weight,
        int64_t points, int64_t k, int64_t outputs, int64_t hidden, float slope)
      : neighbour_term(neighbour_term),
        centre_term(centre_term),
        neighbours(neighbours),
        points(points),
        k(k),
        outputs(outputs),
        hidden(hidden),
        block_points(std::max<int64_t>(kBlockEdges / std::max<int64_t>(k, 1), 1)),
        task_points(kTaskBlocks * block_points),
        tasks(ceil_div(points, task_points)),
        slope(slope),
        weight_transposed(padded({weight, 1, hidden}, hidden, outputs)) {}

  // Calls visit(first, last) for each block of points of a task.
  template <class Visit>
  void for_each_block(int64_t task, Visit visit) const {
    for (int64_t first = task * task_points; first < std::min(points, (task + 1) * task_points);
         first += block_points) {
      visit(first, std::min(points, first + block_points));
    }
  }

  FASTPROTO_INLINE Floats sum(int64_t point, int64_t neighbour, int64_t channel) const {
    return load_first(neighbour_term + neighbour * hidden + channel, hidden - channel) +
           load_first(centre_term + point * hidden + channel, hidden - channel);
  }

  // Fills a row of `activations` and of `values` for each edge of the points. A missing edge's rows are zeros.
  void evaluate(int64_t first, int64_t last, Matrix& activations, Matrix& values) const {
    for (int64_t point = first; point < last; ++point) {
      for (int64_t column = 0; column < k; ++column) {
        const int64_t neighbour = neighbours[point * k + column];
        float* row = activations[(point - first) * k + column];
        for (int64_t channel = 0; channel < hidden; channel += kLanes) {
          const Floats sums = neighbour < 0 ? Floats{} : sum(point, neighbour, channel);
          store(row + channel, sums > 0 ? sums : sums * slope);
        }
      }
    }
    multiply(activations.view(), weight_transposed.view(), values[0], values.stride, (last - first) * k, outputs,
             hidden);
  }

  const float *neighbour_term, *centre_term;
  const int64_t* neighbours;
  const int64_t points, k, outputs, hidden, block_points, task_points, tasks;
  const float slope;
  const Matrix weight_transposed;
};

// Count, mean and sum of squared deviations of one channel, merged by Chan's formula.
struct Spread {
  void merge(const Spread& other) {
    if (!other.count) return;
    const double gap = other.mean - mean, share = other.count / (count + other.count);
    *this = {count + other.count, mean + gap * share, squares + other.squares + gap * gap * count * share};
  }
  double count = 0, mean = 0, squares = 0;
};

// Sums over the edges of one task, taken about its first edge so that a large mean cancels nothing.
class TaskSpread {
 public:
  explicit TaskSpread(int64_t outputs) : outputs_(outputs), pivot_(1, outputs), sums_(2, round_up(outputs, kLanes)) {}

  void add(const Matrix& values, const int64_t* neighbours, int64_t edges) {
    for (int64_t edge = 0; edge < edges; ++edge) {
      if (neighbours[edge] >= 0 && !count_++) std::copy_n(values[edge], outputs_, pivot_[0]);
    }
    for (int64_t channel = 0; channel < outputs_; channel += kLanes) {
      const Floats pivot = load(pivot_[0] + channel);
      Floats sum{}, squares{};
      for (int64_t edge = 0; edge < edges; ++edge) {
        if (neighbours[edge] < 0) continue;
        const Floats gap = load(values[edge] + channel) - pivot;
        sum += gap;
        squares += gap * gap;
      }
      for (int lane = 0; lane < kLanes; ++lane) sums_[0][channel + lane] += sum[lane];
      for (int lane = 0; lane < kLanes; ++lane) sums_[1][channel + lane] += squares[lane];
    }
  }

  Spread of(int64_t channel) const {
    const double shift = sums_[0][channel] / std::max(count_, 1.0);
    return {count_, pivot_[0][channel] + shift, std::max(sums_[1][channel] - shift * sums_[0][channel], 0.0)};
  }

 private:
  int64_t outputs_;
  double count_ = 0;
  Matrix pivot_;
  Table<double> sums_;
};

void reduce_point(const Matrix& values, int64_t first_edge, const int64_t* neighbours, int64_t k, int64_t outputs,
                  float* maximum, int64_t* winners) {
  for (int64_t channel = 0; channel < outputs; channel += kLanes) {
    Floats best = splat(-kInfinity), poisoned{};
    Ints winner = splat(-1);
    for (int32_t column = 0; column < k; ++column) {
      if (neighbours[column] < 0) continue;
      const Floats value = load(values[first_edge + column] + channel);
      winner = value > best ? splat(column) : winner;
      poisoned = value != value ? value : poisoned;
      best = greater(value, best);
    }
    store_first(maximum + channel, best + poisoned, outputs - channel);
    for (int lane = 0; winners && lane < std::min<int64_t>(kLanes, outputs - channel); ++lane)
      winners[channel + lane] = winner[lane];
  }
}

}  // namespace

void edge_conv(const float* neighbour_term, const float* centre_term, const int64_t* neighbours, const float* weight,
               float* maximum, float* mean, float* variance, int64_t* winners, int64_t points, int64_t k,
               int64_t outputs, int64_t hidden, double slope) {
  const Layer layer(neighbour_term, centre_term, neighbours, weight, points, k, outputs, hidden, slope);
  std::vector<Spread> spreads(mean ? layer.tasks * outputs : 0);
  on_threads(layer.tasks, [&](Queue& queue) {
    Matrix activations(layer.block_points * k, hidden), values(layer.block_points * k, outputs);
    for (int64_t task; queue.next(task);) {
      TaskSpread spread(outputs);
      layer.for_each_block(task, [&](int64_t first, int64_t last) {
        layer.evaluate(first, last, activations, values);
        for (int64_t point = first; point < last; ++point) {
          reduce_point(values, (point - first) * k, neighbours + point * k, k, outputs, maximum + point * outputs,
                       winners ? winners + point * outputs : nullptr);
        }
        if (mean) spread.add(values, neighbours + first * k, (last - first) * k);
      });
      for (int64_t channel = 0; mean && channel < outputs; ++channel)
        spreads[task * outputs + channel] = spread.of(channel);
    }
  });
  for (int64_t channel = 0; mean && channel < outputs; ++channel) {
    Spread total;
    for (int64_t task = 0; task < layer.tasks; ++task) total.merge(spreads[task * outputs + channel]);
    mean[channel] = total.mean;
    variance[channel] = total.squares / std::max(total.count, 1.0);
  }
}

void edge_conv_backward(const float* neighbour_term, const float* centre_term, const int64_t* neighbours,
                        const float* weight, const int64_t* winners, const float* grad, const float* mean,
                        const float* gain, const float* shift, float* grad_neighbour, float* grad_centre,
                        float* grad_weight, int64_t points, int64_t k, int64_t outputs, int64_t hidden, double slope) {
  const Layer layer(neighbour_term, centre_term, neighbours, weight, points, k, outputs, hidden, slope);
  const Matrix padded_weight = padded({weight, hidden}, outputs, hidden);
  const int64_t wave = std::min(kWave, layer.tasks), block_edges = layer.block_points * k;
  std::vector<Matrix> weight_parts;
  for (int64_t task = 0; task < wave; ++task) weight_parts.emplace_back(outputs, hidden);
  Matrix grad_sums(wave * layer.task_points * k, hidden);
  std::fill_n(grad_neighbour, points * hidden, 0.f);

  // Replaces the values of one point's edges by their gradients.
  const auto differentiate = [=](int64_t point, const Matrix& values, int64_t first_edge) {
    for (int64_t column = 0; column < k; ++column) {
      float* row = values[first_edge + column];
      const bool live = neighbours[point * k + column] >= 0;
      for (int64_t channel = 0, left = outputs; left > 0; channel += kLanes, left -= kLanes) {
        const Floats gap = load(row + channel) - load_first(mean + channel, left);
        store(row + channel,
              live ? fused(load_first(gain + channel, left), gap, load_first(shift + channel, left)) : Floats{});
      }
    }
    for (int64_t channel = 0; channel < outputs; ++channel) {
      const int64_t winner = winners[point * outputs + channel];
      if (winner >= 0 && winner < k) values[first_edge + winner][channel] += grad[point * outputs + channel];
    }
  };
  // Takes one point's edge gradients back through the activation, and sums them for the centre.
  const auto deactivate = [&](int64_t point, int64_t first_edge) {
    for (int64_t channel = 0; channel < hidden; channel += kLanes) {
      Floats total{};
      for (int64_t column = 0; column < k; ++column) {
        const int64_t neighbour = neighbours[point * k + column];
        if (neighbour < 0) continue;
        float* entries = grad_sums[first_edge + column] + channel;
        const Floats passed = layer.sum(point, neighbour, channel) > 0 ? load(entries) : load(entries) * layer.slope;
        store(entries, passed);
        total += passed;
      }
      store_first(grad_centre + point * hidden + channel, total, hidden - channel);
    }
  };

  for (int64_t first_task = 0; first_task < layer.tasks; first_task += wave) {
    const int64_t wave_start = first_task * layer.task_points;
    const int64_t wave_edges = std::min(wave * layer.task_points, points - wave_start) * k;
    on_threads(std::min(wave, layer.tasks - first_task), [&](Queue& queue) {
      Matrix activations(block_edges, hidden), values(block_edges, outputs);
      for (int64_t task; queue.next(task);) {
        layer.for_each_block(first_task + task, [&](int64_t first, int64_t last) {
          const int64_t edges = (last - first) * k;
          layer.evaluate(first, last, activations, values);
          for (int64_t point = first; point < last; ++point) differentiate(point, values, (point - first) * k);
          multiply(values.view().transposed(), activations.view(), weight_parts[task][0], weight_parts[task].stride,
                   outputs, hidden, edges, Write::kAdd);
          multiply(values.view(), padded_weight.view(), grad_sums[(first - wave_start) * k], grad_sums.stride, edges,
                   hidden, outputs);
          for (int64_t point = first; point < last; ++point) deactivate(point, (point - wave_start) * k);
        });
      }
    });
    for_each_task(kScatterTasks, [&, hidden](int64_t task) {
      std::vector<int64_t> own(wave_edges + 1);
      const int64_t* ends = neighbours + wave_start * k;
      int64_t count = 0;
      for (int64_t edge = 0; edge < wave_edges; ++edge) {
        own[count] = edge;
        count += (ends[edge] >= 0) & (ends[edge] / 16 % kScatterTasks == task);
      }
      for (int64_t index = 0; index < count; ++index) {
        float* row = grad_neighbour + ends[own[index]] * hidden;
        const float* part = grad_sums[own[index]];
        for (int64_t channel = 0, left = hidden; left > 0; channel += kLanes, left -= kLanes) {
          store_first(row + channel, load_first(row + channel, left) + load(part + channel), left);
        }
      }
    });
  }
  sum_matrices(weight_parts.data(), weight_parts.data() + wave, outputs, hidden, grad_weight);
}

}  // namespace fastproto::ISA
