// The gated delta rule, token by token. A task is one key head of one row. Columns of a state do not depend on each
// other, so a block of them at a time runs through the whole row, and stays in the L1 cache.
//
// Backward stores no state. The state and its gradient each follow a recurrence of their own, and each is swept twice:
// once for its products with keys, and once transposed for those with values.
#include "element.h"
#include "threads.h"
#include "vector.h"

#define PARTS (LANES == 16 ? 2 : 4)
#define BLOCK (PARTS * LANES)
// Python sizes the work space for the widest block.
#define PADDED(width) (CEIL_DIV(width, 32) * 32)
#define EACH_PART _Pragma("GCC unroll 4") for (int p = 0; p < PARTS; p++)
#define AT(array, token, width) ((vector *)((array) + (token) * (width) + column))

// A decaying state would pass through subnormal numbers, which x86 is slow at.
#ifdef __SSE__
#define FLUSH_SUBNORMALS unsigned mode = __builtin_ia32_stmxcsr(); __builtin_ia32_ldmxcsr(mode | 0x8040)
#define RESTORE_MODE __builtin_ia32_ldmxcsr(mode)
#else
#define FLUSH_SUBNORMALS
#define RESTORE_MODE
#endif

// One head of one row, in fp32. K and V are the padded widths. Each array has a token of zeros before the row, and two
// after it, so that the sweeps need no special case at its ends.
typedef struct {
    int64_t length, key_dim, value_dim, K, V;
    float *state, *q, *k, *errors, *updates, *out;
    float *decay, *beta, *qk, *q_inverse, *k_inverse;
    // Only in backward, where `out` holds the output's gradient.
    float *minus_v_grad, *q_grad, *k_grad, *beta_grad, *log_grad;
} head;

static float *take(float **work, int64_t length, int64_t width) {
    float *start = *work + width;
    memset(*work, 0, width * sizeof(float));
    memset(start + length * width, 0, 2 * width * sizeof(float));
    *work += (length + 3) * width;
    return start;
}

static head lay_out(float *work, int64_t length, int64_t key_dim, int64_t value_dim, int backward) {
    head h = {length, key_dim, value_dim, PADDED(key_dim), PADDED(value_dim), work};
    work += MAX(h.K, h.V) * 32;
    h.q = take(&work, length, h.K), h.k = take(&work, length, h.K);
    h.errors = take(&work, length, h.V), h.updates = take(&work, length, h.V), h.out = take(&work, length, h.V);
    if (backward) {
        h.minus_v_grad = take(&work, length, h.V);
        h.q_grad = take(&work, length, h.K), h.k_grad = take(&work, length, h.K);
    }
    float **scalars[] = {&h.decay, &h.beta, &h.qk, &h.q_inverse, &h.k_inverse, &h.beta_grad, &h.log_grad};
    for (int i = 0; i < 7; i++) *scalars[i] = take(&work, length, 1);
    return h;
}

INLINE float dot(const float *a, const float *b, int64_t width) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < width; i++) total += a[i] * b[i];
    return total;
}

INLINE void load(float *to, const element *from, int64_t width) {
#pragma omp simd
    for (int64_t i = 0; i < width; i++) to[i] = upcast(from[i]);
    for (int64_t i = width; i < PADDED(width); i++) to[i] = 0;
}

INLINE void store(element *to, const float *from, int64_t width, float factor) {
#pragma omp simd
    for (int64_t i = 0; i < width; i++) to[i] = downcast(from[i] * factor);
}

// Loads a query or key, scaled by the inverse of its length, and returns that inverse.
INLINE float load_unit(float *to, const element *from, int64_t width, float scale, float eps) {
    load(to, from, width);
    float inverse = 1 / sqrtf(dot(to, to, width) + eps);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) to[i] *= inverse * scale;
    return inverse;
}

static void load_keys(head *h, const element *q, const element *k, int64_t stride, float eps) {
    for (int64_t t = 0; t < h->length; t++) {
        h->q_inverse[t] = load_unit(h->q + t * h->K, q + t * stride, h->key_dim, 1 / sqrtf(h->key_dim), eps);
        h->k_inverse[t] = load_unit(h->k + t * h->K, k + t * stride, h->key_dim, 1, eps);
        h->qk[t] = dot(h->q + t * h->K, h->k + t * h->K, h->K);
    }
}

static void load_values(head *h, const element *v, int64_t stride, const float *g, const float *beta, int64_t heads) {
    for (int64_t t = 0; t < h->length; t++) {
        load(h->errors + t * h->V, v + t * stride, h->value_dim);
        h->decay[t] = exp_negative(g[t * heads]), h->beta[t] = beta[t * heads];
    }
}

// state = decay * state + x y' + x2 y2', and then its products with the two probes. `x2` and `probe2` may be null.
INLINE void sweep(float *state, int64_t rows, float decay, const float *x, const vector *y, const float *x2,
                  const vector *y2, const float *probe, const float *probe2, vector *read, vector *read2) {
    vector first[PARTS], second[PARTS], sums[PARTS], sums2[PARTS];
    EACH_PART first[p] = y[p], second[p] = y2 ? y2[p] : (vector){0}, sums[p] = sums2[p] = (vector){0};
    for (int64_t i = 0; i < rows; i++) {
        vector *row = (vector *)(state + i * BLOCK);
        float along = x[i], along2 = y2 ? x2[i] : 0, weight = probe[i], weight2 = read2 ? probe2[i] : 0;
        EACH_PART {
            vector value = first[p] * along + row[p] * decay;
            if (y2) value += second[p] * along2;
            row[p] = value;
            sums[p] += value * weight;
            if (read2) sums2[p] += value * weight2;
        }
    }
    EACH_PART {
        read[p] = sums[p];
        if (read2) read2[p] = sums2[p];
    }
}

// `errors` starts as the values, and loses what the state predicts of them.
INLINE void run_state(head *h, int with_output) {
    int64_t K = h->K, V = h->V;
    for (int64_t column = 0; column < V; column += BLOCK) {
        memset(h->state, 0, K * BLOCK * sizeof(float));
        for (int64_t t = 0; t < h->length; t++) {
            vector of_key[PARTS], of_query[PARTS];
            sweep(h->state, h->key_dim, h->decay[t - 1], h->k + (t - 1) * K, AT(h->updates, t - 1, V), 0, 0,
                  h->k + t * K, h->q + t * K, of_key, with_output ? of_query : 0);
            EACH_PART {
                vector update = (AT(h->errors, t, V)[p] -= of_key[p] * h->decay[t]) * h->beta[t];
                AT(h->updates, t, V)[p] = update;
                if (with_output) AT(h->out, t, V)[p] = of_query[p] * h->decay[t] + update * h->qk[t];
            }
        }
    }
}

static void run_value_grads(head *h) {
    int64_t K = h->K, V = h->V;
    for (int64_t column = 0; column < V; column += BLOCK) {
        memset(h->state, 0, K * BLOCK * sizeof(float));
        for (int64_t t = h->length - 1; t >= 0; t--) {
            vector grad[PARTS];
            sweep(h->state, h->key_dim, h->decay[t + 2], h->q + (t + 1) * K, AT(h->out, t + 1, V), h->k + (t + 1) * K,
                  AT(h->minus_v_grad, t + 1, V), h->k + t * K, 0, grad, 0);
            EACH_PART {
                grad[p] = grad[p] * h->decay[t + 1] + AT(h->out, t, V)[p] * h->qk[t];
                AT(h->minus_v_grad, t, V)[p] = grad[p] * -h->beta[t];
            }
            h->beta_grad[t] += dot((float *)grad, (float *)AT(h->errors, t, V), BLOCK);
        }
    }
}

// Counts only what passes through the state from token to token. So `log_grad`, the gradient of the running sum of g,
// has no terms that cancel.
static void run_key_grads(head *h) {
    int64_t K = h->K, V = h->V;
    for (int64_t column = 0; column < K; column += BLOCK) {
        vector of_key[PARTS], of_query[PARTS];
        memset(h->state, 0, V * BLOCK * sizeof(float));
        for (int64_t t = h->length - 1; t >= 0; t--) {
            sweep(h->state, h->value_dim, h->decay[t + 2], h->out + (t + 1) * V, AT(h->q, t + 1, K),
                  h->minus_v_grad + (t + 1) * V, AT(h->k, t + 1, K), h->updates + t * V, 0, of_key, 0);
            EACH_PART AT(h->k_grad, t, K)[p] += of_key[p] * h->decay[t + 1];
            h->log_grad[t] -= dot((float *)of_key, (float *)AT(h->k, t, K), BLOCK) * h->decay[t + 1];
        }
        memset(h->state, 0, V * BLOCK * sizeof(float));
        for (int64_t t = 0; t < h->length; t++) {
            sweep(h->state, h->value_dim, h->decay[t - 1], h->updates + (t - 1) * V, AT(h->k, t - 1, K), 0, 0,
                  h->minus_v_grad + t * V, h->out + t * V, of_key, of_query);
            EACH_PART {
                AT(h->k_grad, t, K)[p] += of_key[p] * h->decay[t];
                AT(h->q_grad, t, K)[p] += of_query[p] * h->decay[t];
            }
            float along_key = dot((float *)of_key, (float *)AT(h->k, t, K), BLOCK);
            h->log_grad[t] += (along_key + dot((float *)of_query, (float *)AT(h->q, t, K), BLOCK)) * h->decay[t];
        }
    }
}

// `unit` is the input times `inverse` and `scale`.
INLINE void store_unit_grad(element *to, float *grad, const float *unit, int64_t width, float inverse, float scale) {
    float along = dot(grad, unit, width) / (scale * scale);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) grad[i] -= unit[i] * along;
    store(to, grad, width, inverse * scale);
}

static void finish_value_head(head *h, element *v_grad, int64_t stride, float *g_grad, float *beta_grad, int64_t heads) {
    double total = 0;
    for (int64_t t = h->length - 1; t >= 0; t--) {
        // What a token reads of its own update.
        float own = dot(h->out + t * h->V, h->updates + t * h->V, h->V);
#pragma omp simd
        for (int64_t i = t * h->K; i < (t + 1) * h->K; i++) h->q_grad[i] += own * h->k[i], h->k_grad[i] += own * h->q[i];
        store(v_grad + t * stride, h->minus_v_grad + t * h->V, h->value_dim, -1);
        total += h->log_grad[t];
        // Where nothing outlasts a decay, the sum holds only rounding.
        if (t == 0 || h->decay[t] == 0) total = 0;
        g_grad[t * heads] = total, beta_grad[t * heads] = h->beta_grad[t];
    }
}

// Without `qkv_grad`, this writes `out`. With it, `out` is the output's gradient. `work` has `floats` for each thread.
typedef struct {
    const element *qkv;
    const float *g, *beta;
    element *out, *qkv_grad;
    float *g_grad, *beta_grad;
    const int32_t *bounds;
    int64_t rows, key_heads, value_heads, key_dim, value_dim;
    float eps, *work;
    int64_t floats;
} delta_job;

static void run_task(const delta_job *job, int64_t task, float *own) {
    int64_t key_heads = job->key_heads, value_heads = job->value_heads, group = value_heads / key_heads;
    int64_t key_dim = job->key_dim, value_dim = job->value_dim;
    int64_t keys = key_heads * key_dim, values = value_heads * value_dim, stride = 2 * keys + values;
    int64_t start = job->bounds[task / key_heads], length = job->bounds[task / key_heads + 1] - start;
    int64_t key_head = task % key_heads, q_at = start * stride + key_head * key_dim;
    head h = lay_out(own, length, key_dim, value_dim, job->qkv_grad != 0);
    load_keys(&h, job->qkv + q_at, job->qkv + q_at + keys, stride, job->eps);
    if (job->qkv_grad)
        memset(h.q_grad, 0, length * h.K * sizeof(float)), memset(h.k_grad, 0, length * h.K * sizeof(float));
    for (int64_t value_head = key_head * group; value_head < (key_head + 1) * group; value_head++) {
        int64_t v_at = start * stride + 2 * keys + value_head * value_dim, g_at = start * value_heads + value_head;
        element *result = job->out + start * values + value_head * value_dim;
        load_values(&h, job->qkv + v_at, stride, job->g + g_at, job->beta + g_at, value_heads);
        if (!job->qkv_grad) {
            run_state(&h, 1);
            for (int64_t t = 0; t < length; t++) store(result + t * values, h.out + t * h.V, value_dim, 1);
            continue;
        }
        for (int64_t t = 0; t < length; t++) {
            load(h.out + t * h.V, result + t * values, value_dim);
            h.beta_grad[t] = h.log_grad[t] = 0;
        }
        run_state(&h, 0);
        run_value_grads(&h);
        run_key_grads(&h);
        finish_value_head(&h, job->qkv_grad + v_at, stride, job->g_grad + g_at, job->beta_grad + g_at, value_heads);
    }
    for (int64_t t = 0; job->qkv_grad && t < length; t++) {
        element *to = job->qkv_grad + q_at + t * stride;
        store_unit_grad(to, h.q_grad + t * h.K, h.q + t * h.K, key_dim, h.q_inverse[t], 1 / sqrtf(key_dim));
        store_unit_grad(to + keys, h.k_grad + t * h.K, h.k + t * h.K, key_dim, h.k_inverse[t], 1);
    }
}

typedef struct {
    const delta_job *job;
    int64_t *taken;
} tasks;

static void run_tasks(const void *data, int64_t share, int64_t shares) {
    const delta_job *job = ((const tasks *)data)->job;
    FLUSH_SUBNORMALS;
    for (int64_t task; (task = next_task(((const tasks *)data)->taken)) < job->rows * job->key_heads;)
        run_task(job, task, job->work + share * job->floats);
    RESTORE_MODE;
}

EXPORTED void delta_rule(int64_t threads, const delta_job *job) {
    int64_t taken = 0;
    parallel(MIN(threads, job->rows * job->key_heads), run_tasks, &(tasks){job, &taken});
}
