// Two passes: sums in double give the mean, then each chunk adds its centred blocks' X^T X to one triangle.
// Bound by that product.
#include "cpu/entries.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fastproto::ISA {

void class_moments(const float* features, const int64_t* labels, float* mean, float* covariance, int64_t* count,
                   int64_t points, int64_t dim, int64_t classes) {
  const Classes groups(labels, points, classes, dim);
  const int64_t chunks = groups.chunks.size();

  Table<double> sums(chunks, dim);
  for_each_task(chunks, [&, dim](int64_t task) {
    const auto& chunk = groups.chunks[task];
    double* sum = sums[task];
    for (int64_t member = 0; member < chunk.size; ++member) {
      const float* row = features + chunk.rows[member] * dim;
      if (member + kAhead < chunk.size) prefetch_row(features + chunk.rows[member + kAhead] * dim, dim);
      for (int64_t channel = 0; channel < dim; ++channel) sum[channel] += row[channel];
    }
  });
  Matrix rounding(classes, dim);
  for (int64_t label = 0; label < classes; ++label) {
    count[label] = groups.size(label);
    for (int64_t channel = 0; channel < dim; ++channel) {
      double total = 0;
      for (int64_t task = groups.first_chunk[label]; task < groups.first_chunk[label + 1]; ++task)
        total += sums[task][channel];
      total /= std::max<int64_t>(count[label], 1);
      mean[label * dim + channel] = total;
      rounding[label][channel] = total - mean[label * dim + channel];
    }
  }

  std::vector<Matrix> products(chunks);
  on_threads(chunks, [&](Queue& queue) {
    Matrix block(2 * kBlock, dim);
    for (int64_t task; queue.next(task);) {
      const auto& chunk = groups.chunks[task];
      products[task] = Matrix(dim, dim);
      for_each_block(chunk, 2 * kBlock, [&](const int64_t* rows, int64_t size) {
        Centred{features, rows, size, dim, mean + chunk.label * dim}.as_rows(block);
        multiply_lower(block.view().transposed(), block.view(), products[task], dim, size, Write::kAdd);
      });
    }
  });

  for_each_task(classes, [&, dim](int64_t label) {
    const int64_t first = groups.first_chunk[label], last = groups.first_chunk[label + 1];
    float* out = covariance + label * dim * dim;
    if (first == last) return void(std::fill_n(out, dim * dim, 0.f));
    const double size = count[label], share = 1 / std::max(size - 1, 1.0);
    std::vector<double> total(dim);
    for (int64_t row = 0; row < dim; ++row) {
      // The points were centred on the rounded mean; this term moves the centre to the exact one.
      const double shift = -size * rounding[label][row];
      for (int64_t column = 0; column <= row; ++column) total[column] = shift * rounding[label][column];
      for (int64_t task = first; task < last; ++task) {
        const float* part = products[task][row];
        for (int64_t column = 0; column <= row; ++column) total[column] += part[column];
      }
      for (int64_t column = 0; column <= row; ++column) products[first][row][column] = total[column] * share;
    }
    mirror_lower(products[first], dim, 1, out);
  });
}

void class_affine(const float* features, const int64_t* labels, const float* mean, const float* matrices,
                  const float* shifts, float* result, int64_t points, int64_t dim, int64_t classes) {
  const Classes groups(labels, points, classes, dim);
  clear_ignored(labels, points, dim, result);
  on_threads(groups.chunks.size(), [&, dim](Queue& queue) {
    Matrix block(kBlock, dim), mapped(kBlock, dim);
    for (int64_t task; queue.next(task);) {
      const auto& chunk = groups.chunks[task];
      const Matrix matrix = padded({matrices + chunk.label * dim * dim, dim}, dim, dim);
      const float* shift = shifts + chunk.label * dim;
      for_each_block(chunk, kBlock, [&](const int64_t* rows, int64_t size) {
        Centred{features, rows, size, dim, mean + chunk.label * dim}.as_rows(block);
        multiply(block.view(), matrix.view(), mapped[0], mapped.stride, size, dim, dim);
        for (int64_t row = 0; row < size; ++row) {
          std::transform(shift, shift + dim, mapped[row], result + rows[row] * dim, std::plus<>());
        }
      });
    }
  });
}

}  // namespace fastproto::ISA
