// The CPU kernels, in the namespace of the instruction set ISA. Included once for each set, so it has no guard.
// fastproto/reference states what each computes. Arrays are contiguous and already checked.
#include <cstdint>

namespace fastproto::ISA {

void farthest_point_sample(const float* points, const int64_t* offsets, const int64_t* counts, int64_t* picks,
                           int64_t clouds, int64_t dim, int64_t slots, int64_t start);
void class_moments(const float* features, const int64_t* labels, float* mean, float* covariance, int64_t* count,
                   int64_t points, int64_t dim, int64_t classes);
void class_affine(const float* features, const int64_t* labels, const float* mean, const float* matrices,
                  const float* shifts, float* result, int64_t points, int64_t dim, int64_t classes);
// These two return how many matrices they declined. Those are flagged, and their results are left unwritten.
int64_t matrix_roots(const float* matrices, float* roots, float* inverse_roots, bool* declined, int64_t batch,
                     int64_t dim, double ridge);
int64_t solve_sylvester(const float* roots, const float* right_sides, float* solutions, bool* declined, int64_t batch,
                        int64_t dim);
void class_attention(const float* queries, const float* features, const int64_t* labels, const float* mean,
                     float* attended, float* log_sums, int64_t points, int64_t classes, int64_t tokens, int64_t dim);
void class_attention_backward(const float* queries, const float* features, const int64_t* labels, const float* mean,
                              const float* log_sums, const float* grad, const float* baselines, float* grad_queries,
                              float* grad_features, int64_t points, int64_t classes, int64_t tokens, int64_t dim);
void min_distance(const float* points, const float* prototypes, float* distances, int64_t* indices, int64_t count,
                  int64_t classes, int64_t slots, int64_t dim);
void two_way_distance(const float* points, const int64_t* labels, const float* prototypes, float* to_prototype,
                      int64_t* nearest_prototype, float* to_point, int64_t* nearest_point, int64_t count,
                      int64_t classes, int64_t slots, int64_t dim);
void pair_differences(const float* queries, const float* points, const int64_t* indices, const float* weights,
                      float* for_queries, float* for_points, int64_t query_count, int64_t k, int64_t point_count,
                      int64_t dim);
void knn(const float* points, const float* queries, const int64_t* offsets, const int64_t* query_offsets,
         float* distances, int64_t* indices, int64_t clouds, int64_t dim, int64_t k);
// With null `mean`, `variance` and `winners`, only the maximum is computed.
void edge_conv(const float* neighbour_term, const float* centre_term, const int64_t* neighbours, const float* weight,
               float* maximum, float* mean, float* variance, int64_t* winners, int64_t points, int64_t k,
               int64_t outputs, int64_t hidden, double slope);
void edge_conv_backward(const float* neighbour_term, const float* centre_term, const int64_t* neighbours,
                        const float* weight, const int64_t* winners, const float* grad, const float* mean,
                        const float* gain, const float* shift, float* grad_neighbour, float* grad_centre,
                        float* grad_weight, int64_t points, int64_t k, int64_t outputs, int64_t hidden, double slope);
void propagate_labels(const float* weights, const int64_t* neighbours, const float* seeds, float* scores, float* scales,
                      float* residual, int64_t nodes, int64_t k, int64_t classes, double alpha, double tolerance,
                      int64_t iterations, double degree_floor);
void ball_query(const float* xyz, const int64_t* offsets, int64_t* indices, int64_t clouds, int64_t k, double radius);
void kernel_point_sums(const float* features, const float* xyz, const int64_t* neighbours, const float* kernel_points,
                       float* sums, int64_t points, int64_t dim, int64_t k, int64_t kernels, double reach);
void kernel_point_sums_backward(const float* grad, const float* xyz, const int64_t* neighbours,
                                const float* kernel_points, float* grad_features, int64_t points, int64_t dim,
                                int64_t k, int64_t kernels, double reach);
void window_attention(const float* qkv, const float* tables, const float* xyz, const int64_t* cells,
                      const int64_t* regions, const int64_t* sparse, float* attended, float* log_sums, int64_t points,
                      int64_t heads, int64_t bins, int64_t sparse_count, double window, double scale);
// Adds to `grad_qkv`.
void window_attention_backward(const float* qkv, const float* tables, const float* xyz, const int64_t* cells,
                               const int64_t* regions, const int64_t* sparse, const float* log_sums, const float* grad,
                               const float* baselines, float* grad_qkv, float* grad_tables, int64_t points,
                               int64_t heads, int64_t bins, int64_t sparse_count, double window, double scale);
void neighbour_max(const float* features, const int64_t* neighbours, float* maximum, int64_t* winners, int64_t queries,
                   int64_t k, int64_t dim);
// Adds to `grad_features`.
void neighbour_max_backward(const float* grad, const int64_t* winners, float* grad_features, int64_t queries,
                            int64_t dim);

}  // namespace fastproto::ISA

// clang-format off
#define FASTPROTO_CPU_ENTRIES(X) \
  X(farthest_point_sample) X(class_moments) X(class_affine) X(matrix_roots) X(solve_sylvester) X(class_attention) \
  X(class_attention_backward) X(min_distance) X(two_way_distance) X(pair_differences) X(knn) X(edge_conv) \
  X(edge_conv_backward) X(propagate_labels) X(ball_query) X(kernel_point_sums) X(kernel_point_sums_backward) \
  X(window_attention) X(window_attention_backward) X(neighbour_max) X(neighbour_max_backward)
// clang-format on
