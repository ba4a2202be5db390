// Conjugate gradients in double, on a few classes at once. W + W^T is stored by rows, so a product only gathers and
// rows can be shared among threads. Bound by one gather per entry and step.
#include <numeric>
#include <vector>

#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace fastproto::ISA {
namespace {

constexpr int kWidth = std::min(4, kLanes / 2);
typedef double Columns __attribute__((vector_size(8 * kWidth)));
using Vector = std::vector<Columns>;

class Graph {
 public:
  Graph(const float* weights, const int64_t* neighbours, int64_t nodes, int64_t k, double alpha, double degree_floor)
      : scales(nodes), nodes_(nodes), alpha_(alpha), bounds_(nodes + 2), scaled_(nodes) {
    const auto for_each_edge = [&](auto visit) {
      for (int64_t node = 0; node < nodes; ++node) {
        for (int64_t edge = node * k; edge < (node + 1) * k; ++edge) {
          if (neighbours[edge] >= 0 && neighbours[edge] != node)
            visit(int32_t(node), int32_t(neighbours[edge]), weights[edge]);
        }
      }
    };
    for_each_edge([&](int64_t from, int64_t to, float) { ++bounds_[from + 2], ++bounds_[to + 2]; });
    std::partial_sum(bounds_.begin(), bounds_.end(), bounds_.begin());
    entries_.resize(bounds_.back());
    for_each_edge([&](int32_t from, int32_t to, float weight) {
      entries_[bounds_[from + 1]++] = {to, weight};
      entries_[bounds_[to + 1]++] = {from, weight};
    });
    std::fill(scaled_.begin(), scaled_.end(), Columns{} + 1);
    for_each_sum([&](int64_t node, Columns degree) { scales[node] = 1 / std::sqrt(degree[0] + degree_floor); });
  }

  // image = (I - alpha S) vector
  void multiply(const Vector& vector, Vector& image) {
    for (int64_t node = 0; node < nodes_; ++node) scaled_[node] = vector[node] * scales[node];
    for_each_sum([&](int64_t node, Columns sum) { image[node] = vector[node] - alpha_ * scales[node] * sum; });
  }

  std::vector<double> scales;

 private:
  struct Entry {
    int32_t node;
    float weight;
  };

  // Calls take(node, its row of W + W^T times `scaled_`).
  template <class Take>
  void for_each_sum(Take take) const {
    const int64_t tasks = std::clamp<int64_t>(entries_.size() >> 15, 1, 256);
    for_each_task(tasks, [&](int64_t task) {
      const Columns* scaled = scaled_.data();
      for (int64_t node = nodes_ * task / tasks; node < nodes_ * (task + 1) / tasks; ++node) {
        const Entry *entry = entries_.data() + bounds_[node], *end = entries_.data() + bounds_[node + 1];
        Columns sums[4] = {};
        for (; end - entry >= 4; entry += 4) {
          for (int part = 0; part < 4; ++part) sums[part] += double(entry[part].weight) * scaled[entry[part].node];
        }
        for (; entry != end; ++entry) sums[0] += double(entry->weight) * scaled[entry->node];
        take(node, (sums[0] + sums[1]) + (sums[2] + sums[3]));
      }
    });
  }

  int64_t nodes_;
  double alpha_;
  std::vector<int64_t> bounds_;
  std::vector<Entry> entries_;
  Vector scaled_;
};

Columns dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), Columns{}); }

// Returns the squared relative residual of each column. A column that has converged stands still.
Columns solve(Graph& graph, const Vector& target, double tolerance, int64_t iterations, Vector& solution) {
  const size_t nodes = target.size();
  Vector remainder = target, direction = target, image(nodes);
  const Columns initial = dot(target, target);
  Columns squared = initial;
  solution.assign(nodes, Columns{});
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    const auto active = squared > tolerance * tolerance * initial;
    bool any = false;
    for (int column = 0; column < kWidth; ++column) any |= active[column] != 0;
    if (!any) break;
    graph.multiply(direction, image);
    const Columns step = active ? squared / dot(direction, image) : Columns{};
    for (size_t node = 0; node < nodes; ++node) {
      solution[node] += step * direction[node];
      remainder[node] -= step * image[node];
    }
    const Columns previous = std::exchange(squared, dot(remainder, remainder));
    const Columns carry = active ? squared / previous : Columns{};
    for (size_t node = 0; node < nodes; ++node) direction[node] = remainder[node] + carry * direction[node];
  }
  graph.multiply(solution, image);
  for (size_t node = 0; node < nodes; ++node) image[node] -= target[node];
  return dot(image, image) / (initial == 0 ? Columns{} + 1 : initial);
}

}  // namespace

void propagate_labels(const float* weights, const int64_t* neighbours, const float* seeds, float* scores, float* scales,
                      float* residual, int64_t nodes, int64_t k, int64_t classes, double alpha, double tolerance,
                      int64_t iterations, double degree_floor) {
  Graph graph(weights, neighbours, nodes, k, alpha, degree_floor);
  std::copy(graph.scales.begin(), graph.scales.end(), scales);
  double worst = 0;
  for (int64_t first = 0; first < classes; first += kWidth) {
    const int width = std::min<int64_t>(kWidth, classes - first);
    Vector target(nodes), solution;
    for (int64_t node = 0; node < nodes; ++node) {
      for (int column = 0; column < width; ++column) target[node][column] = seeds[node * classes + first + column];
    }
    const Columns errors = solve(graph, target, tolerance, iterations, solution);
    for (int column = 0; column < width; ++column) {
      const bool failed = std::isnan(errors[column]);
      worst = failed ? errors[column] : std::max(worst, errors[column]);
      for (int64_t node = 0; node < nodes; ++node)
        scores[node * classes + first + column] = failed ? kNaN : solution[node][column];
    }
  }
  *residual = std::sqrt(worst);
}

}  // namespace fastproto::ISA
