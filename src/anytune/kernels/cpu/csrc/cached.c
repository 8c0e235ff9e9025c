// Token mixers that go on from a cache, as ops/cached.py describes: attention for one new token of each row, and the
// gated delta rule.
#include "attention_math.h"
#include "threads.h"

// The keys whose scores are taken at a time, and how many keys ahead the cache is fetched.
#define KEYS 32
#define AHEAD 8
#define EACH(count) _Pragma("omp simd") for (int64_t i = 0; i < (count); i++)

INLINE float dot(const float *a, const element *b, int64_t count) {
    vector sums[2] = {0};
    int64_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES) {
        float run[2 * LANES];
        EACH(2 * LANES) run[i] = upcast(b[at + i]);
        for (int v = 0; v < 2; v++) sums[v] += AT(a + at) * AT(run);
    }
    float sum = total_of(sums[0] + sums[1]);
    for (; at < count; at++) sum += a[at] * upcast(b[at]);
    return sum;
}

INLINE void fetch(const element *values, int64_t count) {
    for (int64_t at = 0; at < count; at += 64 / sizeof(element)) __builtin_prefetch(values + at);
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

// sums[:dim] += the weighted sum of a block's values.
INLINE void add_values(float *sums, const float *weights, const element *const *values, int64_t count, int64_t dim) {
    int64_t at = 0;
    for (; at + 4 * LANES <= dim; at += 4 * LANES) {
        vector own[4] = {0};
        for (int64_t j = 0; j < count; j++) {
            float run[4 * LANES];
            EACH(4 * LANES) run[i] = upcast(values[j][at + i]);
            for (int v = 0; v < 4; v++) own[v] += weights[j] * AT(run);
        }
        for (int v = 0; v < 4; v++) AT(sums + at) += own[v];
    }
    for (int64_t j = 0; at < dim && j < count; j++) EACH(dim - at) sums[at + i] += weights[j] * upcast(values[j][at + i]);
}

// The queries of one row that share a head of keys and values.
static void attend(const attention_job *job, int64_t row, int64_t head) {
    int64_t dim = job->dim, group = job->group, length = job->lengths[row], to_value = job->kv_heads * dim;
    const int32_t *slots = job->table + row * job->width;
    element *keys = job->cache + head * dim, *own = keys + slots[length - 1] * 2 * to_value;
    memcpy(own, job->k + row * job->k_stride + head * dim, dim * sizeof(element));
    memcpy(own + to_value, job->v + row * job->v_stride + head * dim, dim * sizeof(element));

    float q[group][dim], sums[group][dim], scores[group][KEYS], most[group], total[group];
    for (int64_t g = 0; g < group; g++) {
        const element *query = job->q + row * job->q_stride + (head * group + g) * dim;
        EACH(dim) q[g][i] = upcast(query[i]) * job->scale, sums[g][i] = 0;
        most[g] = job->sinks ? job->sinks[head * group + g] : -INFINITY, total[g] = job->sinks != NULL;
    }
    for (int64_t first = job->window ? MAX(length - job->window, 0) : 0; first < length; first += KEYS) {
        int64_t count = MIN(KEYS, length - first);
        const element *values[KEYS];
        for (int64_t j = 0; j < count; j++) {
            const element *key = keys + slots[first + j] * 2 * to_value;
            fetch(keys + slots[MIN(first + j + AHEAD, length - 1)] * 2 * to_value, dim);
            fetch(values[j] = key + to_value, dim);
            for (int64_t g = 0; g < group; g++) scores[g][j] = dot(q[g], key, dim);
        }
        for (int64_t g = 0; g < group; g++) {
            float *weights = scores[g], highest = most[g], sum = 0;
            if (job->cap) EACH(count) weights[i] = soft_capped(weights[i], job->cap);
            for (int64_t j = 0; j < count; j++) highest = MAX(highest, weights[j]);
            float decay = exp_negative(most[g] - highest);
#pragma omp simd reduction(+ : sum)
            for (int64_t j = 0; j < count; j++) sum += weights[j] = exp_negative(weights[j] - highest);
            most[g] = highest, total[g] = total[g] * decay + sum;
            EACH(dim) sums[g][i] *= decay;
            add_values(sums[g], weights, values, count, dim);
        }
    }
    for (int64_t g = 0; g < group; g++)
        store_row(job->out + ((row * job->kv_heads + head) * group + g) * dim, sums[g], dim, 1 / total[g]);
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
        for (int64_t task = first; task < first + heads; task++) attend(job, task / job->kv_heads, task % job->kv_heads);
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
    EACH(count) to[i] = upcast(from[i]);
    factor /= sqrtf(dot(to, from, count) + eps);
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
