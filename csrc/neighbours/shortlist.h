// Selection of the k nearest: a cheap upper bound on the k-th distance admits a few more than k candidates, which are
// then ranked by counting. Neither step branches on single values.
#pragma once

#include <vector>

#include "cpu/simd.h"

namespace fastproto::ISA {

// Returns a number that at least k, and as a rule few more, of the values do not exceed; +inf if fewer are finite.
// `count` is a whole number of vectors.
inline float bound_of_nearest(const float* values, int64_t count, int64_t k) {
  const auto within = [&](float bound) {
    Ints total{};
    for (int64_t index = 0; index < count; index += kLanes) total = load(values + index) <= bound ? total + 1 : total;
    return sum_of(total);
  };
  Floats lows = splat(kInfinity), highs = splat(-kInfinity);
  for (int64_t index = 0; index < count; index += kLanes) {
    const Floats part = load(values + index);
    lows = lesser(part, lows);
    highs = part < kInfinity ? greater(part, highs) : highs;
  }
  float low = least_of(lows), high = greatest_of(highs);
  int64_t admitted = within(high);
  if (admitted < k) return kInfinity;
  for (int round = 0; round < 16 && admitted > k + k / 16 + 2; ++round) {
    const float middle = low + (high - low) / 2;
    const int64_t found = within(middle);
    low = found < k ? middle : low;
    high = found < k ? high : middle;
    admitted = found < k ? admitted : found;
  }
  return high;
}

// Candidates of one query: squared distances, or scores that stand in for them, and rows.
class Shortlist {
 public:
  // `batch` is the most that is appended between two looks at `crowded`.
  Shortlist(int64_t k, int64_t batch)
      : values(2 * k + 64 + batch + 2 * kLanes),
        rows(values.size()),
        k_(k),
        sorted_values_(values),
        sorted_rows_(rows) {}

  bool crowded() const { return size > 2 * k_ + 64; }

  FASTPROTO_INLINE void append(uint32_t chosen, Floats more_values, Ints more_rows) {
    store(&values[size], (Floats)compress(chosen, (Ints)more_values));
    store(&rows[size], compress(chosen, more_rows));
    size += __builtin_popcount(chosen);
  }

  // Appends those of `count` scores, of the rows from `first_row` on, that are not above a limit. NaN is not.
  void append_within(float limit, const float* scores, int64_t count, int32_t first_row) {
    const int64_t before = size;
    int32_t* end = &rows[size];
    for (int32_t index = 0; index < count; index += kLanes) {
      const uint32_t chosen = bits(load(scores + index) > limit) ^ ((1u << kLanes) - 1);
      store(end, compress(chosen, lane_numbers() + (first_row + index)));
      end += __builtin_popcount(chosen);
    }
    size = end - rows.data();
    while (size > before && rows[size - 1] - first_row >= count) --size;
    for (int64_t index = before; index < size; ++index) values[index] = scores[rows[index] - first_row];
  }

  // Drops the values above a limit. NaN stays.
  void drop_above(float limit) {
    const int64_t count = std::exchange(size, 0);
    for (int64_t index = 0; index < count; index += kLanes) {
      const Floats part = load(&values[index]);
      append(~bits(part > limit) & bits(first_lanes(count - index)), part, load(&rows[index]));
    }
  }

  // Keeps the k nearest at a finite distance, ordered by their rounded distance and then by row.
  void settle() {
    const int64_t count = size, whole = round_up(count, kLanes);
    size = 0;
    for (int64_t index = 0; index < count; index += kLanes) {
      const Floats part = load(&values[index]);
      append(bits((part < kInfinity) & first_lanes(count - index)), part, load(&rows[index]));
    }
    keys_.resize(std::max<size_t>(keys_.size(), 2 * whole));
    for (int64_t index = 0; index < size; index += kLanes)
      store(&keys_[index], (Ints)square_root(load(&values[index])));
    int32_t* ranks = keys_.data() + whole;
    size <= 40 * kLanes ? rank_by_counting(ranks) : rank_by_sorting(ranks);
    // Candidates of one rank fill the places from that rank on, by row.
    int32_t* taken = keys_.data();
    std::fill_n(taken, size, 0);
    for (int64_t index = 0; index < size; ++index) {
      const int32_t rank = ranks[index];
      int32_t place = rank + taken[rank]++;
      for (; place > rank && sorted_rows_[place - 1] > rows[index]; --place) {
        sorted_values_[place] = sorted_values_[place - 1];
        sorted_rows_[place] = sorted_rows_[place - 1];
      }
      sorted_values_[place] = values[index];
      sorted_rows_[place] = rows[index];
    }
    values.swap(sorted_values_);
    rows.swap(sorted_rows_);
    size = std::min(size, k_);
  }

  // Settles, and writes `slots` distances and rows, the latter counted from `first_row`.
  void write(int64_t first_row, int64_t slots, float* distances, int64_t* indices) {
    settle();
    for (int64_t index = 0; index < size; index += kLanes)
      store_first(distances + index, square_root(load(&values[index])), size - index);
    for (int64_t index = 0, count = size; index < count; ++index) indices[index] = first_row + rows[index];
    std::fill(distances + size, distances + slots, kInfinity);
    std::fill(indices + size, indices + slots, -1);
  }

  std::vector<float> values;
  std::vector<int32_t> rows;
  int64_t size = 0;

 private:
  // The bits of floats that are not negative order like the floats. Equal keys get one rank.
  template <int Vectors>
  void count_nearer(int64_t first, int32_t* ranks) const {
    const int32_t* keys = keys_.data();
    Ints own[Vectors], ahead[Vectors] = {};
    for (int part = 0; part < Vectors; ++part) own[part] = load(keys + first + part * kLanes);
    for (int64_t other = 0; other < size; ++other) {
#pragma GCC unroll 4
      for (int part = 0; part < Vectors; ++part) ahead[part] = keys[other] < own[part] ? ahead[part] + 1 : ahead[part];
    }
    for (int part = 0; part < Vectors; ++part) store(ranks + first + part * kLanes, ahead[part]);
  }

  void rank_by_counting(int32_t* ranks) const {
    int64_t index = 0;
    for (; index + 3 * kLanes < size; index += 4 * kLanes) count_nearer<4>(index, ranks);
    for (; index + kLanes < size; index += 2 * kLanes) count_nearer<2>(index, ranks);
    if (index < size) count_nearer<1>(index, ranks);
  }

  void rank_by_sorting(int32_t* ranks) const {
    std::vector<std::pair<uint64_t, int32_t>> order(size);
    for (int64_t index = 0; index < size; ++index) order[index] = {uint64_t(keys_[index]) << 32 | rows[index], index};
    std::sort(order.begin(), order.end());
    for (int64_t rank = 0; rank < size; ++rank) ranks[order[rank].second] = rank;
  }

  int64_t k_;
  std::vector<float> sorted_values_;
  std::vector<int32_t> sorted_rows_, keys_;
};

}  // namespace fastproto::ISA
