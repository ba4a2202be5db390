// The ball query and the sums of a kernel point convolution.
//
// One descent of the tree collects a ball's rows, and counting the lower ones ranks them. The sums keep the kernel
// points along the lanes; their transpose walks each point's incoming edges, so that no two tasks add to one row.
#include <cfloat>

#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "cpu/tree.h"

namespace fastproto::ISA {
namespace {

constexpr int64_t kPoints = 256;

class Ball {
 public:
  Ball(int64_t k, float radius)
      : k_(k),
        crowd_(2 * k + 128),
        square_(std::min(radius * radius, FLT_MAX)),
        rows_(crowd_ + 2 * Tree::kLeaf),
        ranked_(rows_.size()) {}

  void find(const Tree& tree, const Point& centre, int64_t first_row, int64_t slots, int64_t* out) {
    size_ = 0, limit_ = kNoIndex, centre_ = centre;
    if (is_finite(centre)) collect(tree, tree.levels.size() - 1, 0);
    settle();
    for (int64_t slot = 0; slot < slots; ++slot) out[slot] = slot < size_ ? first_row + rows_[slot] : -1;
  }

 private:
  void collect(const Tree& tree, int level, int64_t node) {
    for_each_bit(bits(tree.levels[level][node].gaps(centre_) <= square_), [&](int lane) {
      const int64_t child = node * kLanes + lane;
      if (level) return collect(tree, level - 1, child);
      for (int64_t pack = child * Tree::kPacks; pack < (child + 1) * Tree::kPacks; ++pack) {
        const Ints rows = tree.packs[pack].rows;
        const uint32_t inside = bits(tree.packs[pack].distances(centre_) <= square_) & bits(rows < limit_);
        store(&rows_[size_], compress(inside, rows));
        size_ += __builtin_popcount(inside);
      }
      if (size_ < crowd_) return;
      settle();
      limit_ = rows_[k_ - 1];
    });
  }

  // Sorts the rows and keeps the k lowest.
  void settle() {
    const int32_t* rows = rows_.data();
    const int64_t size = size_;
    for (int64_t first = 0; first < size; first += kLanes) {
      const Ints own = load(rows + first);
      Ints ranks{};
      for (int64_t other = 0; other < size; ++other) ranks = own > rows[other] ? ranks + 1 : ranks;
      for (int lane = 0; lane < std::min<int64_t>(kLanes, size - first); ++lane) ranked_[ranks[lane]] = own[lane];
    }
    rows_.swap(ranked_);
    size_ = std::min(size, k_);
  }

  int64_t k_, crowd_, size_ = 0;
  float square_;
  int32_t limit_ = 0;
  Point centre_{};
  std::vector<int32_t> rows_, ranked_;
};

// kLanes kernel points.
struct Kernel {
  Kernel(const float* points, int64_t count, const float* xyz, float reach) : xyz(xyz), slope(-1 / reach) {
    for (int lane = 0; lane < std::min<int64_t>(kLanes, count); ++lane) {
      for (int axis = 0; axis < 3; ++axis) axes[axis][lane] = points[3 * lane + axis];
    }
  }
  FASTPROTO_INLINE Floats influence(int64_t centre, int64_t neighbour) const {
    const auto gap = [&](int axis) { return (xyz[3 * neighbour + axis] - xyz[3 * centre + axis]) - axes[axis]; };
    return greater(Floats{}, fused(square_root(squared_length(gap(0), gap(1), gap(2))), splat(slope), splat(1.f)));
  }

  Floats axes[3] = {};
  const float* xyz;
  float slope;
};

// Channels whose sums stay in registers.
constexpr int64_t kSpan = 6;

}  // namespace

void ball_query(const float* xyz, const int64_t* offsets, int64_t* indices, int64_t clouds, int64_t k, double radius) {
  std::vector<Tree> trees(clouds);
  std::vector<std::pair<int64_t, int64_t>> tasks;
  int64_t most = 0;
  for (int64_t cloud = 0; k && cloud < clouds; ++cloud) {
    most = std::max(most, std::min(k, offsets[cloud + 1] - offsets[cloud]));
    for (int64_t row = offsets[cloud]; row < offsets[cloud + 1]; row += kPoints) tasks.emplace_back(cloud, row);
  }
  for_each_task(k ? clouds : 0, [&](int64_t cloud) {
    const float* points = xyz + 3 * offsets[cloud];
    trees[cloud] = Tree(points, 3, curve_order(points, offsets[cloud + 1] - offsets[cloud], 3, k));
  });
  on_threads(tasks.size(), [&](Queue& queue) {
    Ball ball(most, radius);
    for (int64_t task; queue.next(task);) {
      const auto [cloud, first] = tasks[task];
      for (int64_t row = first; row < std::min(first + kPoints, offsets[cloud + 1]); ++row)
        ball.find(trees[cloud], point_at(xyz, row, 3), offsets[cloud], k, indices + row * k);
    }
  });
}

void kernel_point_sums(const float* features, const float* xyz, const int64_t* neighbours, const float* kernel_points,
                       float* sums, int64_t points, int64_t dim, int64_t k, int64_t kernels, double reach) {
  for_each_task(ceil_div(points, kPoints), [&](int64_t task) {
    std::vector<Floats> influences(k);
    std::vector<const float*> sources(k);
    for (int64_t first = 0; first < kernels; first += kLanes) {
      const Kernel kernel(kernel_points + 3 * first, kernels - first, xyz, reach);
      for (int64_t row = task * kPoints; row < std::min(points, (task + 1) * kPoints); ++row) {
        int64_t count = 0;
        for (const int64_t* other = neighbours + row * k; other < neighbours + (row + 1) * k; ++other) {
          if (*other < 0) continue;
          influences[count] = kernel.influence(row, *other);
          sources[count++] = features + *other * dim;
        }
        for (int64_t channel = 0; channel < dim; channel += kSpan) {
          const auto column = [&](int64_t index) { return std::min(channel + index, dim - 1); };
          Floats totals[kSpan] = {};
          for (int64_t edge = 0; edge < count; ++edge) {
            for (int index = 0; index < kSpan; ++index)
              totals[index] = fused(influences[edge], splat(sources[edge][column(index)]), totals[index]);
          }
          for (int index = 0; index < kSpan; ++index)
            store_first(sums + (row * dim + column(index)) * kernels + first, totals[index], kernels - first);
        }
      }
    }
  });
}

void kernel_point_sums_backward(const float* grad, const float* xyz, const int64_t* neighbours,
                                const float* kernel_points, float* grad_features, int64_t points, int64_t dim,
                                int64_t k, int64_t kernels, double reach) {
  const Groups incoming(points * k, points, [=](int64_t edge) { return neighbours[edge]; });
  for_each_task(ceil_div(points, kPoints), [&](int64_t task) {
    const int64_t begin = task * kPoints, end = std::min(points, begin + kPoints);
    std::fill(grad_features + begin * dim, grad_features + end * dim, 0.f);
    std::vector<Floats> totals(dim);
    for (int64_t first = 0; first < kernels; first += kLanes) {
      const Kernel kernel(kernel_points + 3 * first, kernels - first, xyz, reach);
      const Ints live = first_lanes(kernels - first);
      for (int64_t row = begin; row < end; ++row) {
        std::fill(totals.begin(), totals.end(), Floats{});
        for (int64_t index = 0; index < incoming.size(row); ++index) {
          const int64_t centre = incoming.of(row)[index] / k;
          const Floats influence = live ? kernel.influence(centre, row) : Floats{};
          const float* source = grad + centre * dim * kernels + first;
          for (int64_t channel = 0; channel < dim; ++channel)
            totals[channel] =
                fused(influence, load_first(source + channel * kernels, kernels - first), totals[channel]);
        }
        for (int64_t channel = 0; channel < dim; ++channel)
          grad_features[row * dim + channel] += sum_of(totals[channel]);
      }
    }
  });
}

}  // namespace fastproto::ISA
