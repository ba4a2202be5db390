// Sorting rows by label, and copying blocks of them, centred, into the layouts that the product reads.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/matrix.h"

namespace fastproto::ISA {

// Points in one block: with 100 tokens of 192 channels, a kernel's scratch space fits a second-level cache of 512 KB.
constexpr int64_t kBlock = 64;

// A stable counting sort. key(item) is in -1..keys - 1, and items with -1 are left out.
struct Groups {
  template <class Key>
  Groups(int64_t count, int64_t keys, Key key) : bounds(keys + 2) {
    for (int64_t item = 0; item < count; ++item) {
      if (const int64_t group = key(item); group >= 0) ++bounds[group + 2];
    }
    std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
    items.resize(bounds.back());
    for (int64_t item = 0; item < count; ++item) {
      if (const int64_t group = key(item); group >= 0) items[bounds[group + 1]++] = item;
    }
  }
  const int64_t* of(int64_t group) const { return items.data() + bounds[group]; }
  int64_t size(int64_t group) const { return bounds[group + 1] - bounds[group]; }

  std::vector<int64_t> bounds, items;
};

// The rows of each class, in chunks that each make one task and one partial result.
struct Classes : Groups {
  struct Chunk {
    int64_t label;
    const int64_t* rows;
    int64_t size;
  };

  // A chunk has at least `least` rows if its class does, which bounds the room that partial results take.
  Classes(const int64_t* labels, int64_t points, int64_t classes, int64_t least)
      : Groups(points, classes, [labels](int64_t row) { return labels[row]; }), first_chunk{0} {
    const int64_t total = items.size();
    const int64_t target = std::max({least, 2 * kBlock, std::min<int64_t>(total / 8, 1024), total / 64});
    for (int64_t label = 0; label < classes; ++label) {
      const int64_t step = round_up(ceil_div(size(label), std::max<int64_t>(size(label) / target, 1)), kBlock);
      for (int64_t done = 0; done < size(label); done += step) {
        chunks.push_back({label, of(label) + done, std::min(step, size(label) - done)});
      }
      first_chunk.push_back(chunks.size());
    }
  }

  std::vector<Chunk> chunks;
  std::vector<int64_t> first_chunk;
};

// Calls visit(rows, count) for each block of a chunk.
template <class Visit>
void for_each_block(const Classes::Chunk& chunk, int64_t block, Visit visit) {
  for (int64_t done = 0; done < chunk.size; done += block) visit(chunk.rows + done, std::min(block, chunk.size - done));
}

// The hardware cannot foresee gathered rows, so loops ask for the one this far ahead.
constexpr int64_t kAhead = 4;

FASTPROTO_INLINE void prefetch_row(const float* row, int64_t dim) {
  for (int64_t channel = 0; channel < dim; channel += 16) __builtin_prefetch(row + channel);
}

// Chosen rows of a contiguous (points, dim) array, less a centre.
struct Centred {
  const float* data;
  const int64_t* rows;
  int64_t count, dim;
  const float* centre;

  FASTPROTO_INLINE Floats operator()(int64_t row, int64_t channel) const {
    return load_first(data + rows[row] * dim + channel, dim - channel) - load_first(centre + channel, dim - channel);
  }

  // Into out (count, dim).
  void as_rows(Matrix& out) const {
    const Centred block = *this;
    for (int64_t row = 0; row < block.count; ++row) {
      float* target = out[row];
      if (row + kAhead < block.count) prefetch_row(block.data + block.rows[row + kAhead] * block.dim, block.dim);
      for (int64_t channel = 0; channel < block.dim; channel += kLanes) store(target + channel, block(row, channel));
    }
  }

  // Into out (dim, count); the last vector is filled with zeros.
  void as_columns(float* out, int64_t stride) const {
    transpose(count, dim, *this,
              [=](int64_t channel, int64_t row, Floats values) { store(out + channel * stride + row, values); });
  }
};

// Zeroes the rows of a contiguous array that are labelled -1.
inline void clear_ignored(const int64_t* labels, int64_t points, int64_t dim, float* rows) {
  for (int64_t row = 0; row < points; ++row) {
    if (labels[row] < 0) std::fill_n(rows + row * dim, dim, 0.f);
  }
}

}  // namespace fastproto::ISA
