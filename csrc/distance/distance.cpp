// A block of points, one to a lane, is screened against a slab of prototypes, so that the minimum over prototypes
// needs no shuffle. The winner, and any close call, is then measured directly. Bound by the screen's product.
#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "cpu/screen.h"

namespace fastproto::ISA {
namespace {

constexpr int64_t kSlab = 40 * kTileRows;

// Candidates are offered by rising index. The first NaN beats any number.
struct Nearest {
  FASTPROTO_INLINE void offer(float candidate, int64_t candidate_index) {
    if (index < 0 || candidate < distance || (std::isnan(candidate) && !std::isnan(distance)))
      *this = {candidate, candidate_index};
  }
  float distance = kInfinity;
  int64_t index = -1;
};

// The occupied slots of consecutive classes, ready to be screened.
struct Prototypes {
  Prototypes(const float* data, int64_t classes, int64_t slots, int64_t dim)
      : data(data),
        centre(rough_centre(data, classes * slots, dim)),
        occupied(classes * slots, classes,
                 [=](int64_t row) { return data[row * dim] == kInfinity ? -1 : row / slots; }),
        rows(occupied.items.size(), Screen(dim).width()),
        finite(classes, true) {
    const Screen screen(dim);
    screen.round({data, occupied.items.data(), int64_t(occupied.items.size()), dim, centre.data()}, rows);
    for (size_t row = 0; row < occupied.items.size(); ++row) {
      if (std::isnan(rows[row][screen.norm_at()])) finite[occupied.items[row] / slots] = false;
    }
  }

  const float* data;
  std::vector<float> centre;
  Groups occupied;
  Matrix rows;
  std::vector<bool> finite;
};

// One thread's search: a block of points, and its scores against the current slab.
class Search {
 public:
  Search(const float* points, int64_t dim, int64_t slots)
      : points_(points),
        dim_(dim),
        screen_(dim),
        rounded_(kBlock, screen_.width()),
        columns_(screen_.width(), kBlock),
        scores_(std::min(kSlab, slots), kBlock) {}

  void take(const int64_t* rows, int64_t size, const Prototypes& prototypes) {
    rows_ = rows;
    size_ = size;
    prototypes_ = &prototypes;
    screen_.round({points_, rows, size, dim_, prototypes.centre.data()}, rounded_);
    screen_.to_columns(rounded_, size, columns_[0], columns_.stride);
  }

  // Fills nearest[point] with a row of the prototypes, and updates reverse[that row], if given, with a point.
  void run(int64_t label, Nearest* nearest, Nearest* reverse) {
    std::fill_n(nearest, size_, Nearest{});
    const int64_t end = prototypes_->occupied.bounds[label + 1];
    for (int64_t first = prototypes_->occupied.bounds[label]; first < end; first += kSlab) {
      const int64_t height = std::min(kSlab, end - first);
      screen_.score(prototypes_->rows.view(first), columns_.view(), scores_[0], scores_.stride, height, size_);
      for (int64_t point = 0; point < size_; point += kLanes)
        to_prototypes(first, height, point, prototypes_->finite[label], nearest);
      for (int64_t row = 0; reverse && row < height; ++row) to_points(first + row, scores_[row], reverse);
    }
  }

 private:
  FASTPROTO_INLINE float measure(int64_t point, int64_t prototype) const {
    return std::sqrt(squared_distance(points_ + rows_[point] * dim_, prototypes_->data + prototype * dim_, dim_));
  }

  void to_prototypes(int64_t first, int64_t height, int64_t point, bool finite, Nearest* nearest) const {
    Floats best = splat(kInfinity), second = best;
    Ints winner{}, row_number{};
    for (int64_t row = 0; row < height; ++row, row_number += 1) {
      const Floats scores = load(scores_[row] + point);
      winner = scores < best ? row_number : winner;
      second = lesser(greater(scores, best), second);
      best = lesser(scores, best);
    }
    const Floats limit =
        finite ? screen_.doubt_limit(best, load(columns_[screen_.norm_at()] + point)) : splat(kInfinity);
    const uint32_t clear = bits(second > limit);
    const int64_t* prototypes = prototypes_->occupied.items.data() + first;
    for (int lane = 0; lane < std::min<int64_t>(kLanes, size_ - point); ++lane) {
      const auto offer = [&](int64_t row) {
        nearest[point + lane].offer(measure(point + lane, prototypes[row]), prototypes[row]);
      };
      if (clear >> lane & 1) {
        offer(winner[lane]);
        continue;
      }
      for (int64_t row = 0; row < height; ++row) {
        if (!(scores_[row][point + lane] > limit[lane])) offer(row);
      }
    }
  }

  void to_points(int64_t row, const float* scores, Nearest* reverse) const {
    const int64_t prototype = prototypes_->occupied.items[row];
    Nearest& nearest = reverse[prototype];
    Floats least = splat(nearest.distance * nearest.distance);
    for (int64_t point = 0; point < size_; point += kLanes) least = lesser(load(scores + point), least);
    const float limit = screen_.doubt_limit(least_of(least), prototypes_->rows[row][screen_.norm_at()]);
    for (int64_t point = 0; point < size_; point += kLanes) {
      for_each_bit(~bits(load(scores + point) > limit) & bits(first_lanes(size_ - point)),
                   [&](int lane) { nearest.offer(measure(point + lane, prototype), rows_[point + lane]); });
    }
  }

  const float* points_;
  int64_t dim_, size_ = 0;
  Screen screen_;
  Matrix rounded_, columns_, scores_;
  const int64_t* rows_ = nullptr;
  const Prototypes* prototypes_ = nullptr;
};

}  // namespace

void min_distance(const float* points, const float* prototypes, float* distances, int64_t* indices, int64_t count,
                  int64_t classes, int64_t slots, int64_t dim) {
  const Prototypes packed(prototypes, classes, slots, dim);
  on_threads(ceil_div(count, kBlock), [&](Queue& queue) {
    Search search(points, dim, slots);
    int64_t rows[kBlock];
    Nearest nearest[kBlock];
    for (int64_t task; queue.next(task);) {
      const int64_t size = std::min(kBlock, count - task * kBlock);
      std::iota(rows, rows + size, task * kBlock);
      search.take(rows, size, packed);
      for (int64_t label = 0; label < classes; ++label) {
        search.run(label, nearest, nullptr);
        for (int64_t point = 0; point < size; ++point) {
          distances[rows[point] * classes + label] = nearest[point].distance;
          indices[rows[point] * classes + label] = std::max<int64_t>(nearest[point].index - label * slots, -1);
        }
      }
    }
  });
}

void two_way_distance(const float* points, const int64_t* labels, const float* prototypes, float* to_prototype,
                      int64_t* nearest_prototype, float* to_point, int64_t* nearest_point, int64_t count,
                      int64_t classes, int64_t slots, int64_t dim) {
  const Classes groups(labels, count, classes, 0);
  std::vector<Prototypes> packed;
  for (int64_t label = 0; label < classes; ++label)
    packed.emplace_back(prototypes + label * slots * dim, 1, slots, dim);
  std::fill_n(to_prototype, count, kInfinity);
  std::fill_n(nearest_prototype, count, -1);

  std::vector<Nearest> partials(groups.chunks.size() * slots);
  on_threads(groups.chunks.size(), [&](Queue& queue) {
    Search search(points, dim, slots);
    Nearest nearest[kBlock];
    for (int64_t task; queue.next(task);) {
      for_each_block(groups.chunks[task], kBlock, [&](const int64_t* rows, int64_t size) {
        search.take(rows, size, packed[groups.chunks[task].label]);
        search.run(0, nearest, partials.data() + task * slots);
        for (int64_t point = 0; point < size; ++point) {
          to_prototype[rows[point]] = nearest[point].distance;
          nearest_prototype[rows[point]] = nearest[point].index;
        }
      });
    }
  });

  for (int64_t label = 0; label < classes; ++label) {
    for (int64_t slot = 0; slot < slots; ++slot) {
      Nearest nearest;
      for (int64_t task = groups.first_chunk[label]; task < groups.first_chunk[label + 1]; ++task) {
        nearest.offer(partials[task * slots + slot].distance, partials[task * slots + slot].index);
      }
      to_point[label * slots + slot] = nearest.distance;
      nearest_point[label * slots + slot] = nearest.index;
    }
  }
}

}  // namespace fastproto::ISA
