// Scratch matrices, and their products.
#pragma once

#include <memory>
#include <new>

#include "cpu/simd.h"

namespace fastproto::ISA {

// A tile of kTileRows x kTileColumns sums takes all but a few of the vector registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr int kTileRows = 6, kTileColumns = kTileVectors * kLanes;

// Element (row, column) lies at data[row * stride + column * step].
struct View {
  const float* data;
  int64_t stride, step = 1;
  View transposed() const { return {data, step, stride}; }
};

// Starts as zeros. A row is an odd number of cache lines long, so that a column spreads over all cache sets.
template <class T>
class Table {
 public:
  Table() = default;
  Table(int64_t rows, int64_t columns)
      : stride(round_up(columns, kLine) | kLine), data_(new (std::align_val_t{64}) T[rows * stride]()) {}
  T* operator[](int64_t row) const { return data_.get() + row * stride; }
  View view(int64_t row = 0, int64_t column = 0) const { return {(*this)[row] + column, stride}; }

  int64_t stride = 0;

 private:
  static constexpr int64_t kLine = 64 / sizeof(T);
  struct Release {
    void operator()(T* data) const { ::operator delete[](data, std::align_val_t{64}); }
  };
  std::unique_ptr<T[], Release> data_;
};
using Matrix = Table<float>;

enum class Write { kAssign, kAdd };

// out (rows, columns) = a (rows, depth) b (depth, columns). The rows of b and out are used in whole vectors, so
// both must be padded, and b's step is 1.
void multiply(View a, View b, float* out, int64_t out_stride, int64_t rows, int64_t columns, int64_t depth,
              Write write = Write::kAssign);

// The same for a symmetric square result, of which only the diagonal and what lies below it is sure to be written.
void multiply_lower(View a, View b, Matrix& out, int64_t size, int64_t depth, Write write = Write::kAssign);

// Writes scale * the lower triangle to both triangles of a contiguous square.
void mirror_lower(const Matrix& lower, int64_t size, float scale, float* out);

// Writes the sum of the matrices first..last - 1, added in order, to a contiguous array.
void sum_matrices(const Matrix* first, const Matrix* last, int64_t rows, int64_t columns, float* out);

// Copies a contiguous array or a view into a padded matrix.
Matrix padded(View source, int64_t rows, int64_t columns);

// Calls write(column, row, vector) with source rows row..row + kLanes - 1 of each column. read(row, column) gives
// a vector of one source row, and rows beyond the last count as zeros.
template <class Read, class Put>
FASTPROTO_INLINE void transpose(int64_t rows, int64_t columns, Read read, Put write) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = row + lane < rows ? read(row + lane, column) : Floats{};
      transpose_square(square, EachLane{});
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        if (column + lane < columns) write(column + lane, row, square[lane]);
      }
    }
  }
}

}  // namespace fastproto::ISA
