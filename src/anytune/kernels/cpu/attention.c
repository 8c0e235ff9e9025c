// Causal attention over rows laid end to end, with grouped queries and a sliding window.
//
// Queries and keys are walked in tiles, so memory is linear in a row's length, and tiles that the mask hides
// are skipped. Inside a tile, vector lanes run over queries: every softmax statistic is then a plain vector
// and no step needs a sum across lanes.
#include <stdlib.h>

#include "element.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define QUERIES (2 * LANES)
#define KEYS 96
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// c[m, QUERIES] (+)= a[m, k] @ b[k, QUERIES], with all of c in registers.
static inline __attribute__((always_inline)) void multiply_strip(
    int m, int64_t k, const float *a, int64_t a_row, int64_t a_column, const float *b, int64_t b_row, float *c,
    int64_t c_row, int accumulate) {
    vector left[6], right[6];
    for (int i = 0; i < m; i++) {
        left[i] = accumulate ? *(vector *)(c + i * c_row) : (vector){0};
        right[i] = accumulate ? *(vector *)(c + i * c_row + LANES) : (vector){0};
    }
    for (int64_t p = 0; p < k; p++) {
        vector b_left = *(const vector *)(b + p * b_row), b_right = *(const vector *)(b + p * b_row + LANES);
        for (int i = 0; i < m; i++) {
            float factor = a[i * a_row + p * a_column];
            left[i] += factor * b_left;
            right[i] += factor * b_right;
        }
    }
    for (int i = 0; i < m; i++) {
        *(vector *)(c + i * c_row) = left[i];
        *(vector *)(c + i * c_row + LANES) = right[i];
    }
}

static inline __attribute__((always_inline)) void multiply(
    int64_t m, int64_t k, const float *a, int64_t a_row, int64_t a_column, const float *b, int64_t b_row,
    float *c, int64_t c_row, int accumulate) {
    int64_t i = 0;
    for (; i + 6 <= m; i += 6)
        multiply_strip(6, k, a + i * a_row, a_row, a_column, b, b_row, c + i * c_row, c_row, accumulate);
    for (; i + 4 <= m; i += 4)
        multiply_strip(4, k, a + i * a_row, a_row, a_column, b, b_row, c + i * c_row, c_row, accumulate);
    for (; i < m; i++)
        multiply_strip(1, k, a + i * a_row, a_row, a_column, b, b_row, c + i * c_row, c_row, accumulate);
}

// to[token, padded] = from[token, :dim] * factor, zero beyond dim.
static void load_rows(float *to, const element *from, int64_t stride, int64_t tokens, int64_t dim,
                      int64_t padded, float factor) {
    for (int64_t token = 0; token < tokens; token++) {
#pragma omp simd
        for (int64_t d = 0; d < dim; d++) to[token * padded + d] = widen(from[token * stride + d]) * factor;
        for (int64_t d = dim; d < padded; d++) to[token * padded + d] = 0;
    }
}

// to[d, QUERIES] = from[query, d] * factor, zero beyond the last query.
static void load_transposed(float *to, const element *from, int64_t stride, int64_t queries, int64_t dim,
                            float factor) {
    if (queries < QUERIES) memset(to, 0, dim * QUERIES * sizeof(float));
    for (int64_t query = 0; query < queries; query++)
        for (int64_t d = 0; d < dim; d++) to[d * QUERIES + query] = widen(from[query * stride + d]) * factor;
}

// scores[key, QUERIES], with -inf where a query may not see the key. `lag` is first query - first key.
static void masked_scores(float *scores, const float *keys, int64_t key_count, const float *queries,
                          int64_t dim, int64_t padded, int32_t lag, int32_t window) {
    multiply(key_count, dim, keys, padded, 1, queries, QUERIES, scores, QUERIES, 0);
    for (int32_t key = 0; key < key_count; key++) {
        if (lag - key >= 0 && lag - key + QUERIES <= window) continue;
#pragma omp simd
        for (int32_t query = 0; query < QUERIES; query++) {
            int32_t distance = lag - key + query;
            float score = scores[key * QUERIES + query];
            scores[key * QUERIES + query] = distance >= 0 && distance < window ? score : -INFINITY;
        }
    }
}

// One tile of one head's queries against the row's keys, with a running softmax.
static void forward_tile(const element *q, int64_t q_stride, const float *keys, const float *values,
                         element *out, int64_t out_stride, float *log_totals, int64_t first, int64_t count,
                         int64_t dim, int64_t padded, int64_t window, float scale) {
    float queries[dim * QUERIES], mixed[dim * QUERIES], scores[KEYS * QUERIES];
    float largest[QUERIES], total[QUERIES], decay[QUERIES];
    load_transposed(queries, q, q_stride, count, dim, scale);
    memset(mixed, 0, sizeof mixed);
    // A finite start keeps a tile that hides all its keys from a query from giving inf - inf.
    for (int i = 0; i < QUERIES; i++) largest[i] = -1e30f, total[i] = 0;

    for (int64_t start = MAX(first - window + 1, 0); start < first + count; start += KEYS) {
        int64_t key_count = MIN(KEYS, first + count - start);
        masked_scores(scores, keys + start * padded, key_count, queries, dim, padded, first - start, window);
        memcpy(decay, largest, sizeof decay);
        for (int64_t key = 0; key < key_count; key++)
#pragma omp simd
            for (int i = 0; i < QUERIES; i++) largest[i] = MAX(scores[key * QUERIES + i], largest[i]);
#pragma omp simd
        for (int i = 0; i < QUERIES; i++) total[i] *= decay[i] = exp_negative(decay[i] - largest[i]);
        for (int64_t key = 0; key < key_count; key++)
#pragma omp simd
            for (int i = 0; i < QUERIES; i++)
                total[i] += scores[key * QUERIES + i] = exp_negative(scores[key * QUERIES + i] - largest[i]);
        for (int64_t d = 0; d < dim; d++)
#pragma omp simd
            for (int i = 0; i < QUERIES; i++) mixed[d * QUERIES + i] *= decay[i];
        multiply(dim, key_count, values + start * padded, 1, padded, scores, QUERIES, mixed, QUERIES, 1);
    }
    for (int64_t i = 0; i < count; i++) {
        float inverse_total = 1 / total[i];
        for (int64_t d = 0; d < dim; d++) out[i * out_stride + d] = narrow(mixed[d * QUERIES + i] * inverse_total);
        log_totals[i] = largest[i] + logf(total[i]);
    }
}

// Writes one tile's query gradients, and adds its share to the row's key and value gradients.
static void backward_tile(const element *q, int64_t q_stride, const float *keys, const float *values,
                          const element *out, const element *grad, int64_t out_stride, const float *log_totals,
                          element *q_grad, float *key_grads, float *value_grads, int64_t first, int64_t count,
                          int64_t dim, int64_t padded, int64_t window, float scale) {
    float queries[dim * QUERIES], grads[dim * QUERIES], query_grads[dim * QUERIES];
    float query_rows[QUERIES * padded], grad_rows[QUERIES * padded];
    float weights[KEYS * QUERIES], score_grads[KEYS * QUERIES], log_total[QUERIES] = {0}, mean[QUERIES] = {0};
    load_transposed(queries, q, q_stride, count, dim, scale);
    load_transposed(grads, grad, out_stride, count, dim, 1);
    load_rows(query_rows, q, q_stride, count, dim, padded, scale);
    load_rows(grad_rows, grad, out_stride, count, dim, padded, 1);
    memset(query_grads, 0, sizeof query_grads);
    for (int64_t i = 0; i < count; i++) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t d = 0; d < dim; d++) sum += grad_rows[i * padded + d] * widen(out[i * out_stride + d]);
        mean[i] = sum, log_total[i] = log_totals[i];
    }

    for (int64_t start = MAX(first - window + 1, 0); start < first + count; start += KEYS) {
        int64_t key_count = MIN(KEYS, first + count - start), at = start * padded;
        masked_scores(weights, keys + at, key_count, queries, dim, padded, first - start, window);
        multiply(key_count, dim, values + at, padded, 1, grads, QUERIES, score_grads, QUERIES, 0);
        for (int64_t key = 0; key < key_count; key++)
#pragma omp simd
            for (int i = 0; i < QUERIES; i++) {
                float weight = exp_negative(weights[key * QUERIES + i] - log_total[i]);
                weights[key * QUERIES + i] = weight;
                score_grads[key * QUERIES + i] = weight * (score_grads[key * QUERIES + i] - mean[i]);
            }
        multiply(dim, key_count, keys + at, 1, padded, score_grads, QUERIES, query_grads, QUERIES, 1);
        for (int64_t d = 0; d < padded; d += QUERIES) {
            multiply(key_count, count, weights, QUERIES, 1, grad_rows + d, padded, value_grads + at + d, padded, 1);
            multiply(key_count, count, score_grads, QUERIES, 1, query_rows + d, padded, key_grads + at + d, padded, 1);
        }
    }
    for (int64_t i = 0; i < count; i++)
        for (int64_t d = 0; d < dim; d++) q_grad[i * out_stride + d] = narrow(query_grads[d * QUERIES + i] * scale);
}

// q, k and v are [tokens, heads, dim] with a stride between tokens; every other tensor is contiguous. Row r
// is tokens bounds[r] to bounds[r + 1]. One task is one head of one row. Both return 1 if out of memory.
int attention_forward(int64_t threads, const element *q, int64_t q_stride, const element *k, int64_t k_stride,
                      const element *v, int64_t v_stride, const int32_t *bounds, int64_t rows, int64_t heads,
                      int64_t kv_heads, int64_t dim, int64_t window, float scale, element *out,
                      float *log_totals) {
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : failed)
    for (int64_t task = 0; task < rows * heads; task++) {
        int64_t head = task % heads, kv_head = head / (heads / kv_heads);
        int64_t origin = bounds[task / heads], length = bounds[task / heads + 1] - origin;
        float *keys = malloc(2 * length * dim * sizeof(float));
        if (!keys) {
            failed = 1;
            continue;
        }
        float *values = keys + length * dim;
        load_rows(keys, k + origin * k_stride + kv_head * dim, k_stride, length, dim, dim, 1);
        load_rows(values, v + origin * v_stride + kv_head * dim, v_stride, length, dim, dim, 1);
        for (int64_t first = 0; first < length; first += QUERIES) {
            int64_t token = origin + first;
            forward_tile(q + token * q_stride + head * dim, q_stride, keys, values,
                         out + (token * heads + head) * dim, heads * dim, log_totals + head * bounds[rows] + token,
                         first, MIN(QUERIES, length - first), dim, dim, window, scale);
        }
        free(keys);
    }
    return failed;
}

// Heads that share keys are summed by one task, in a fixed order, so results do not depend on scheduling.
int attention_backward(int64_t threads, const element *q, int64_t q_stride, const element *k, int64_t k_stride,
                       const element *v, int64_t v_stride, const int32_t *bounds, int64_t rows, int64_t heads,
                       int64_t kv_heads, int64_t dim, int64_t window, float scale, const element *out,
                       const float *log_totals, const element *grad, element *q_grad, element *k_grad,
                       element *v_grad) {
    int failed = 0;
    int64_t padded = (dim + QUERIES - 1) / QUERIES * QUERIES, group = heads / kv_heads;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : failed)
    for (int64_t task = 0; task < rows * kv_heads; task++) {
        int64_t kv_head = task % kv_heads;
        int64_t origin = bounds[task / kv_heads], length = bounds[task / kv_heads + 1] - origin;
        float *keys = calloc(4 * length * padded, sizeof(float));
        if (!keys) {
            failed = 1;
            continue;
        }
        float *values = keys + length * padded, *key_grads = values + length * padded;
        float *value_grads = key_grads + length * padded;
        load_rows(keys, k + origin * k_stride + kv_head * dim, k_stride, length, dim, padded, 1);
        load_rows(values, v + origin * v_stride + kv_head * dim, v_stride, length, dim, padded, 1);
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++)
            for (int64_t first = 0; first < length; first += QUERIES) {
                int64_t token = origin + first, at = (token * heads + head) * dim;
                backward_tile(q + token * q_stride + head * dim, q_stride, keys, values, out + at, grad + at,
                              heads * dim, log_totals + head * bounds[rows] + token, q_grad + at, key_grads,
                              value_grads, first, MIN(QUERIES, length - first), dim, padded, window, scale);
            }
        for (int64_t token = 0; token < length; token++)
            for (int64_t d = 0; d < dim; d++) {
                int64_t at = ((origin + token) * kv_heads + kv_head) * dim + d;
                k_grad[at] = narrow(key_grads[token * padded + d]);
                v_grad[at] = narrow(value_grads[token * padded + d]);
            }
        free(keys);
    }
    return failed;
}
