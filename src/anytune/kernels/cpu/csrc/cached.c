// Token mixers that go on from a cache, as ops/cached.py describes: attention for one new token of each row, and the
// gated delta rule.
#include "attention_math.h"
#include "threads.h"

// The keys whose scores are taken at a time, and the most queries that meet a key or a value while it is in registers.
#define KEYS 16
#define QUERIES 3
#define EACH(count) _Pragma("omp simd") for (int64_t i = 0; i < (count); i++)
// Runs `code` on each tile of a group's queries, from `h` on, with `queries` as a constant.
#define EACH_TILE(first, count, code)                                                 \
    for (int64_t h = (first), left = (count); left > 0; h += QUERIES, left -= QUERIES) \
        if (left == 1) { enum { queries = 1 }; code; }                                \
        else if (left == 2) { enum { queries = 2 }; code; }                           \
        else { enum { queries = QUERIES }; code; }

INLINE vector load(const element *values) {
    float run[LANES];
    EACH(LANES) run[i] = upcast(values[i]);
    return *(vector *)run;
}

// Loads from one of a block's slots, and fetches the same place in the next block's. Spread out so, fetching overlaps
// with the arithmetic.
INLINE vector load_fetching(const element *const *slot, int64_t at) {
    __builtin_prefetch(slot[KEYS] + at, 0, 2);
    return load(*slot + at);
}

// q, k and v each have a stride from row to row. `sinks` may be null, and a window or a cap of 0 is none.
typedef struct {
    const element *q;
    int64_t q_stride;
    const element *k;
    int64_t k_stride;
    const element *v;
    int64_t v_stride;
    element *cache, *out;
    const int32_t *table, *lengths;
    const float *sinks;
    int64_t rows, width, kv_heads, group, dim, window;
    float scale, cap;
} attention_job;

// scores[queries][:4] = the products with four keys, which start at `first` in their slots.
INLINE void score(int queries, float *scores, const float *q, const element *const *slots, int64_t first, int64_t dim) {
    vector sums[QUERIES][4];
    FOR(h, queries) FOR(j, 4) sums[h][j] = (vector){0};
    int64_t at = 0;
#pragma GCC unroll 1
    for (; at + LANES <= dim; at += LANES)
        FOR(j, 4) {
            vector key = load_fetching(slots + j, first + at);
            FOR(h, queries) sums[h][j] += *(vector *)(q + h * dim + at) * key;
        }
    FOR(h, queries) *(quad *)(scores + h * KEYS) = totals_of(sums[h]);
    for (; at < dim; at++)
        FOR(h, queries) FOR(j, 4) scores[h * KEYS + j] += q[h * dim + at] * upcast(slots[j][first + at]);
}

// sums[queries][:dim] += the weighted sums of `count` values, which start at `first` in their slots.
INLINE void mix(int queries, float *sums, const float *weights, const element *const *slots, int64_t first,
                int64_t count, int64_t dim) {
    int64_t at = 0;
    for (; at + 4 * LANES <= dim; at += 4 * LANES) {
        vector own[QUERIES][4];
        FOR(h, queries) FOR(v, 4) own[h][v] = AT(sums + h * dim + at);
#pragma GCC unroll 1
        for (int64_t j = 0; j < count; j++)
            FOR(v, 4) {
                vector value = load_fetching(slots + j, first + at + v * LANES);
                FOR(h, queries) own[h][v] += weights[h * KEYS + j] * value;
            }
        FOR(h, queries) FOR(v, 4) AT(sums + h * dim + at) = own[h][v];
    }
    for (int64_t j = 0; at < dim && j < count; j++) FOR(h, queries) {
        EACH(dim - at) sums[h * dim + at + i] += weights[h * KEYS + j] * upcast(slots[j][first + at + i]);
    }
}

// The queries of one row that belong to some heads of keys and values. Those heads lie side by side in each slot.
static void attend(const attention_job *job, int64_t row, int64_t first_head, int64_t heads) {
    int64_t dim = job->dim, group = job->group, length = job->lengths[row], to_value = job->kv_heads * dim;
    int64_t all = heads * group, first_query = first_head * group;
    const int32_t *slots = job->table + row * job->width;
    element *keys = job->cache + first_head * dim, *own = keys + slots[length - 1] * 2 * to_value;
    memcpy(own, job->k + row * job->k_stride + first_head * dim, heads * dim * sizeof(element));
    memcpy(own + to_value, job->v + row * job->v_stride + first_head * dim, heads * dim * sizeof(element));

    float q[all][dim], sums[all][dim], scores[all][KEYS], most[all], total[all];
    for (int64_t h = 0; h < all; h++) {
        const element *query = job->q + row * job->q_stride + (first_query + h) * dim;
        EACH(dim) q[h][i] = upcast(query[i]) * job->scale, sums[h][i] = 0;
        most[h] = job->sinks ? job->sinks[first_query + h] : -INFINITY, total[h] = job->sinks != NULL;
    }
    for (int64_t first = job->window ? MAX(length - job->window, 0) : 0; first < length; first += KEYS) {
        int64_t count = MIN(KEYS, length - first);
        // This block's slots and the next's. Past the row's end, its last slot is read again and gets no weight.
        const element *block[2 * KEYS];
        for (int64_t j = 0; j < 2 * KEYS; j++) block[j] = keys + slots[MIN(first + j, length - 1)] * 2 * to_value;
        for (int64_t j = 0; j < count; j += 4)
            for (int64_t head = 0; head < heads; head++) {
                EACH_TILE(head * group, group, score(queries, scores[h] + j, q[h], block + j, head * dim, dim))
            }
        for (int64_t h = 0; h < all; h++) {
            float *weights = scores[h], sum = 0;
            if (job->cap) EACH(count) weights[i] = soft_capped(weights[i], job->cap);
            for (int64_t j = count; j < KEYS; j++) weights[j] = -INFINITY;
            vector highs = splat(most[h]);
            for (int v = 0; v < KEYS / LANES; v++) highs = where(AT(weights) > highs, AT(weights), highs);
            float highest = highs[0];
            for (int lane = 1; lane < LANES; lane++) highest = MAX(highest, highs[lane]);
            float decay = exp_negative(most[h] - highest);
#pragma omp simd reduction(+ : sum)
            for (int64_t j = 0; j < KEYS; j++) sum += weights[j] = exp_negative(weights[j] - highest);
            most[h] = highest, total[h] = total[h] * decay + sum;
            EACH(dim) sums[h][i] *= decay;
        }
        for (int64_t head = 0; head < heads; head++)
            EACH_TILE(head * group, group, mix(queries, sums[h], scores[h], block, to_value + head * dim, count, dim))
    }
    for (int64_t h = 0; h < all; h++)
        store_row(job->out + (row * job->kv_heads * group + first_query + h) * dim, sums[h], dim, 1 / total[h]);
}

typedef struct {
    const void *job;
    int64_t *taken;
} tasks;

static void attend_share(const void *data, int64_t share, int64_t shares) {
    const tasks *all = data;
    const attention_job *job = all->job;
    // A row's heads lie side by side in the cache, so one thread takes them all if there are rows enough.
    int64_t heads = job->rows >= 4 * shares ? job->kv_heads : 1;
    for (int64_t first; (first = next_task(all->taken) * heads) < job->rows * job->kv_heads;)
        attend(job, first / job->kv_heads, first % job->kv_heads, heads);
}

EXPORTED void cached_attention(int64_t threads, const attention_job *job) {
    parallel(threads, attend_share, &(tasks){job, &(int64_t){0}});
}

// q, k and v each have a stride from token to token. `g`, `beta` and `out` are dense.
typedef struct {
    const element *q;
    int64_t q_stride;
    const element *k;
    int64_t k_stride;
    const element *v;
    int64_t v_stride;
    const float *g, *beta;
    float *states;
    const int64_t *places;
    const int32_t *bounds;
    element *out;
    int64_t rows, key_heads, value_heads, key_dim, value_dim;
    float eps;
} delta_job;

INLINE void load_unit(float *to, const element *from, int64_t count, float eps, float factor) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < count; i++) to[i] = upcast(from[i]), squares += to[i] * to[i];
    factor /= sqrtf(squares + eps);
    EACH(count) to[i] *= factor;
}

static void continue_state(const delta_job *job, int64_t row, int64_t head) {
    int64_t keys = job->key_dim, values = job->value_dim, key_head = head / (job->value_heads / job->key_heads);
    float *state = job->states + (job->places[row] * job->value_heads + head) * keys * values;
    float q[keys], k[keys], update[values], out[values];
    for (int64_t token = job->bounds[row]; token < job->bounds[row + 1]; token++) {
        int64_t place = token * job->value_heads + head;
        float decay = exp_negative(job->g[place]), beta = job->beta[place];
        const element *v = job->v + token * job->v_stride + head * values;
        load_unit(q, job->q + token * job->q_stride + key_head * keys, keys, job->eps, 1 / sqrtf(keys));
        load_unit(k, job->k + token * job->k_stride + key_head * keys, keys, job->eps, 1);
        EACH(values) update[i] = out[i] = 0;
        for (int64_t d = 0; d < keys; d++) EACH(values) update[i] += k[d] * state[d * values + i];
        EACH(values) update[i] = beta * (upcast(v[i]) - decay * update[i]);
        for (int64_t d = 0; d < keys; d++) EACH(values) {
            float value = state[d * values + i] = state[d * values + i] * decay + k[d] * update[i];
            out[i] += q[d] * value;
        }
        store_row(job->out + place * values, out, values, 1);
    }
}

static void delta_share(const void *data, int64_t share, int64_t shares) {
    const tasks *all = data;
    const delta_job *job = all->job;
    for (int64_t task; (task = next_task(all->taken)) < job->rows * job->value_heads;)
        continue_state(job, task / job->value_heads, task % job->value_heads);
}

EXPORTED void cached_delta_rule(int64_t threads, const delta_job *job) {
    parallel(threads, delta_share, &(tasks){job, &(int64_t){0}});
}
