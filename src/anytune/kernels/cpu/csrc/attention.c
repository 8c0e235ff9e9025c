// Causal attention over segments laid end to end, with shared prefixes, grouped queries, a window and a soft cap.
//
// Queries and keys are walked in tiles, so memory is linear in a row's length, and tiles that the mask hides
// are skipped. Inside a tile, vector lanes run over queries: every softmax statistic is then a plain vector
// and no step needs a sum across lanes.
#include <omp.h>

#include "element.h"
#include "vector.h"

#define QUERIES (2 * LANES)
#define KEYS 96

// c[m, QUERIES] (+)= a[m, k] @ b[k, QUERIES], with all of c in registers.
INLINE void multiply_strip(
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

INLINE void multiply(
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
        for (int64_t d = 0; d < dim; d++) to[token * padded + d] = upcast(from[token * stride + d]) * factor;
        for (int64_t d = dim; d < padded; d++) to[token * padded + d] = 0;
    }
}

// to[column, row] = from[row, column]. Both sizes are multiples of 8.
static void flip(float *to, const float *from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row += 8) {
        const float *runs[8];
        for (int i = 0; i < 8; i++) runs[i] = from + (row + i) * columns;
        for (int64_t at = 0; at < columns; at += 8) transpose(to + at * rows + row, rows, runs, at);
    }
}

// A tile both ways: rows[QUERIES, padded] and columns[padded, QUERIES], zero beyond the last query.
static void load_tile(float *rows, float *columns, const element *from, int64_t stride, int64_t queries, int64_t dim,
                      int64_t padded, float factor) {
    load_rows(rows, from, stride, queries, dim, padded, factor);
    memset(rows + queries * padded, 0, (QUERIES - queries) * padded * sizeof(float));
    flip(columns, rows, QUERIES, padded);
}

// Near zero, where most scores of a wide cap lie, the form with exp would lose digits.
INLINE float soft_capped(float score, float cap) {
    float x = score * (1 / cap), square = x * x;
    float series = 1 + square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835))));
    return square < 0.0625f ? score * series : cap * (2 * sigmoid(2 * x) - 1);
}

// scores[key, QUERIES], with -inf where a query may not see the key. `lag` is first query - first key.
// A cap of 0 means none.
static void masked_scores(float *scores, const float *keys, int64_t key_count, const float *queries,
                          int64_t dim, int64_t padded, int32_t lag, int32_t window, float cap) {
    multiply(key_count, dim, keys, padded, 1, queries, QUERIES, scores, QUERIES, 0);
    if (cap)
#pragma omp simd
        for (int64_t i = 0; i < key_count * QUERIES; i++) scores[i] = soft_capped(scores[i], cap);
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

// Walks the keys that a tile of queries sees. They lie in spans, the last of which is the queries' own segment.
typedef struct {
    const int32_t *span;
    // Positions in the row: of the span's first key, of the next key, of the first query and after the last.
    int64_t span_position, position, first, end;
    // The keys reached: where they lie, how many they are, and first query - first key.
    int64_t at, count, lag;
} walk;

INLINE int next_keys(walk *keys) {
    if (keys->position >= keys->end) return 0;
    while (keys->position >= keys->span_position + keys->span[1] - keys->span[0]) {
        keys->span_position += keys->span[1] - keys->span[0];
        keys->span += 2;
    }
    keys->at = keys->span[0] + keys->position - keys->span_position;
    keys->count = MIN(KEYS, MIN(keys->span[1] - keys->at, keys->end - keys->position));
    keys->lag = keys->first - keys->position;
    keys->position += keys->count;
    return 1;
}

// One tile of one head's queries against the row's keys, with a running softmax.
static void forward_tile(const element *q, int64_t q_stride, const float *keys, const float *values,
                         element *out, int64_t out_stride, float *log_totals, walk seen, int64_t dim,
                         int64_t padded, int64_t window, float scale, float cap) {
    int64_t count = seen.end - seen.first;
    float rows[QUERIES * padded], queries[padded * QUERIES], mixed[padded * QUERIES], scores[KEYS * QUERIES];
    float largest[QUERIES], total[QUERIES], decay[QUERIES];
    load_tile(rows, queries, q, q_stride, count, dim, padded, scale);
    memset(mixed, 0, sizeof mixed);
    // A finite start keeps a tile that hides all its keys from a query from giving inf - inf.
    for (int i = 0; i < QUERIES; i++) largest[i] = -1e30f, total[i] = 0;

    while (next_keys(&seen)) {
        int64_t key_count = seen.count, at = seen.at * padded;
        masked_scores(scores, keys + at, key_count, queries, dim, padded, seen.lag, window, cap);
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
        multiply(dim, key_count, values + at, 1, padded, scores, QUERIES, mixed, QUERIES, 1);
    }
    flip(rows, mixed, padded, QUERIES);
    for (int64_t i = 0; i < count; i++) {
        float inverse_total = 1 / total[i];
        for (int64_t d = 0; d < dim; d++) out[i * out_stride + d] = downcast(rows[i * padded + d] * inverse_total);
        log_totals[i] = largest[i] + logf(total[i]);
    }
}

// Writes one tile's query gradients, and adds its share to the keys' and values'.
static void backward_tile(const element *q, int64_t q_stride, const float *keys, const float *values,
                          const element *out, const element *grad, int64_t out_stride, const float *log_totals,
                          element *q_grad, float *key_grads, float *value_grads, walk seen, int64_t dim,
                          int64_t padded, int64_t window, float scale, float cap) {
    int64_t count = seen.end - seen.first;
    float queries[padded * QUERIES], grads[padded * QUERIES], query_grads[padded * QUERIES];
    float query_rows[QUERIES * padded], grad_rows[QUERIES * padded];
    float weights[KEYS * QUERIES], score_grads[KEYS * QUERIES], log_total[QUERIES] = {0}, mean[QUERIES] = {0};
    float inverse_cap = cap ? 1 / cap : 0;
    load_tile(query_rows, queries, q, q_stride, count, dim, padded, scale);
    load_tile(grad_rows, grads, grad, out_stride, count, dim, padded, 1);
    memset(query_grads, 0, sizeof query_grads);
    for (int64_t i = 0; i < count; i++) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t d = 0; d < dim; d++) sum += grad_rows[i * padded + d] * upcast(out[i * out_stride + d]);
        mean[i] = sum, log_total[i] = log_totals[i];
    }

    while (next_keys(&seen)) {
        int64_t key_count = seen.count, at = seen.at * padded;
        masked_scores(weights, keys + at, key_count, queries, dim, padded, seen.lag, window, cap);
        multiply(key_count, dim, values + at, padded, 1, grads, QUERIES, score_grads, QUERIES, 0);
        for (int64_t key = 0; key < key_count; key++)
#pragma omp simd
            for (int i = 0; i < QUERIES; i++) {
                float score = weights[key * QUERIES + i], weight = exp_negative(score - log_total[i]);
                // A hidden key's score is -inf, and the cap's slope must stay finite there.
                float share = cap ? MAX(score * inverse_cap, -1.0f) : 0, slope = 1 - share * share;
                weights[key * QUERIES + i] = weight;
                score_grads[key * QUERIES + i] = weight * slope * (score_grads[key * QUERIES + i] - mean[i]);
            }
        multiply(dim, key_count, keys + at, 1, padded, score_grads, QUERIES, query_grads, QUERIES, 1);
        for (int64_t d = 0; d < padded; d += QUERIES) {
            multiply(key_count, count, weights, QUERIES, 1, grad_rows + d, padded, value_grads + at + d, padded, 1);
            multiply(key_count, count, score_grads, QUERIES, 1, query_rows + d, padded, key_grads + at + d, padded, 1);
        }
    }
    flip(query_rows, query_grads, padded, QUERIES);
    for (int64_t i = 0; i < count; i++)
        for (int64_t d = 0; d < dim; d++) q_grad[i * out_stride + d] = downcast(query_rows[i * padded + d] * scale);
}

// A row of this table is one tile: its first token, that token's position, its size, and its segment's first span.
typedef struct {
    int32_t token, position, count, span;
} tile;

INLINE walk walk_of(tile queries, const int32_t *spans, int64_t window) {
    int64_t first = queries.position;
    return (walk){spans + 2 * queries.span, 0, MAX(first - window + 1, 0), first, first + queries.count};
}

// Every thread of the parallel region calls this, to upcast one head's keys and values.
static void load_head(float *keys, float *values, const element *k, int64_t k_stride, const element *v,
                      int64_t v_stride, int64_t key_count, int64_t dim, int64_t padded) {
#pragma omp for
    for (int64_t key = 0; key < key_count; key++) {
        load_rows(keys + key * padded, k + key * k_stride, 0, 1, dim, padded, 1);
        load_rows(values + key * padded, v + key * v_stride, 0, 1, dim, padded, 1);
    }
}

int attention_tile_size(void) { return QUERIES; }

// q, k and v are [tokens, heads, dim] with a stride between tokens; every other tensor is contiguous. `work` is
// [2, key_count, padded], where `padded` is `dim` rounded up to whole tiles. Threads share out the tiles of one
// key head at a time, so a single long row keeps them all busy.
void attention_forward(int64_t threads, float *work, const element *q, int64_t q_stride, const element *k,
                       int64_t k_stride, const element *v, int64_t v_stride, const tile *tiles, const int32_t *spans,
                       int64_t tile_count, int64_t tokens, int64_t key_count, int64_t heads, int64_t kv_heads,
                       int64_t dim, int64_t padded, int64_t window, float scale, float cap, element *out,
                       float *log_totals) {
    int64_t group = heads / kv_heads;
    float *keys = work, *values = work + key_count * padded;
#pragma omp parallel num_threads(threads)
    for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++) {
        load_head(keys, values, k + kv_head * dim, k_stride, v + kv_head * dim, v_stride, key_count, dim, padded);
#pragma omp for schedule(dynamic)
        for (int64_t task = tile_count * group - 1; task >= 0; task--) {
            int64_t head = kv_head * group + task % group, token = tiles[task / group].token;
            forward_tile(q + token * q_stride + head * dim, q_stride, keys, values, out + (token * heads + head) * dim,
                         heads * dim, log_totals + head * tokens + token, walk_of(tiles[task / group], spans, window),
                         dim, padded, window, scale, cap);
        }
    }
}

// `work` has two more matrices for each thread, where it sums its own tiles' gradients. Tiles are dealt out in turn,
// so results do not depend on scheduling.
void attention_backward(int64_t threads, float *work, const element *q, int64_t q_stride, const element *k,
                        int64_t k_stride, const element *v, int64_t v_stride, const tile *tiles,
                        const int32_t *spans, int64_t tile_count, int64_t tokens, int64_t key_count, int64_t heads,
                        int64_t kv_heads, int64_t dim, int64_t padded, int64_t window, float scale, float cap,
                        const element *out, const float *log_totals, const element *grad, element *q_grad,
                        element *k_grad, element *v_grad) {
    int64_t group = heads / kv_heads, size = key_count * padded;
    float *keys = work, *values = work + size, *sums = work + 2 * size;
#pragma omp parallel num_threads(threads)
    for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++) {
        float *own = sums + 2 * size * omp_get_thread_num();
        memset(own, 0, 2 * size * sizeof(float));
        load_head(keys, values, k + kv_head * dim, k_stride, v + kv_head * dim, v_stride, key_count, dim, padded);
#pragma omp for schedule(static, 1)
        for (int64_t task = 0; task < tile_count * group; task++) {
            int64_t head = kv_head * group + task % group, token = tiles[task / group].token;
            int64_t at = (token * heads + head) * dim;
            backward_tile(q + token * q_stride + head * dim, q_stride, keys, values, out + at, grad + at, heads * dim,
                          log_totals + head * tokens + token, q_grad + at, own, own + size,
                          walk_of(tiles[task / group], spans, window), dim, padded, window, scale, cap);
        }
#pragma omp for
        for (int64_t row = 0; row < 2 * key_count; row++) {
            float *sum = sums + row * padded;
            for (int thread = 1; thread < omp_get_num_threads(); thread++)
#pragma omp simd
                for (int64_t d = 0; d < dim; d++) sum[d] += sum[2 * size * thread + d];
            element *to = (row < key_count ? k_grad : v_grad) + (row % key_count * kv_heads + kv_head) * dim;
            for (int64_t d = 0; d < dim; d++) to[d] = downcast(sum[d]);
        }
    }
}
