// Causal attention over segments laid end to end, with shared prefixes, grouped queries, a window and a soft cap.
//
// A tile holds a segment's queries for one key head, token after token, with the heads of a token side by side. It
// meets the keys a block at a time, so memory is linear in a row's length, and a block is read once for the whole tile.
// Vector lanes run over a strip of the tile's queries: every softmax statistic is then a plain vector, and no step
// needs a sum across lanes. Scores are in base 2.
#include "attention_math.h"
#include "threads.h"

// The most queries in a tile, and keys in a block.
#define QUERIES 96
#define KEYS 96
// The keys whose gradients are added to at a time.
#define KEY_GROUP 6

// A row of the table of tiles. The first four are of its segment, and the others count the segment's queries.
// A segment whose position lies after all of its row's `keys` sees them all, as a vision tower's patches do.
typedef struct {
    int32_t token, position, span, keys, first, count;
} tile;

// q, k and v are [tokens, heads, dim] with a stride between tokens, and so are their gradients. `log_totals` is
// [heads, tokens]. A cap of 0 means none. `padded` is the stride of an fp32 row: `dim` in pairs of vectors, or more.
typedef struct {
    const element *q;
    int64_t q_stride;
    const element *k;
    int64_t k_stride;
    const element *v;
    int64_t v_stride;
    const tile *tiles;
    const int32_t *spans;
    int64_t tile_count, tokens, key_count, kv_heads, group, dim, padded, window;
    float scale, cap;
    // [kv_heads, 2, key_count, padded]: the keys and values in fp32. Then [threads, floats], for each share's tile.
    float *packed, *scratch;
    int64_t floats;
    element *out;
    float *log_totals;
    // The rest is for backward. `sums` is like `packed`, with a place for each share of each key head.
    const element *grad;
    element *q_grad;
    int64_t q_grad_stride;
    element *k_grad, *v_grad;
    int64_t kv_grad_stride;
    float *sums;
} attention_job;

typedef struct {
    attention_job job;
    int64_t threads, *taken;
} team;

// Walks the keys that a tile sees. They lie in spans, the last of which is the tile's own segment.
typedef struct {
    const int32_t *span;
    // Positions in the row: of the span's first key, of the block's first key, and after the tile's last query.
    int64_t span_position, position, end;
    // Where the block's keys lie, and how many they are.
    int64_t at, count;
} walk;

INLINE walk walk_of(const attention_job *job, tile t) {
    int64_t first = t.position + t.first / job->group, end = t.position + CEIL_DIV(t.first + t.count, job->group);
    return (walk){job->spans + 2 * t.span, 0, MAX(first - job->window + 1, 0), MIN(end, t.keys), 0, 0};
}

INLINE int next_block(walk *keys) {
    keys->position += keys->count;
    if (keys->position >= keys->end) return 0;
    while (keys->position >= keys->span_position + keys->span[1] - keys->span[0]) {
        keys->span_position += keys->span[1] - keys->span[0];
        keys->span += 2;
    }
    keys->at = keys->span[0] + keys->position - keys->span_position;
    keys->count = MIN(KEYS, MIN(keys->span[1] - keys->at, keys->end - keys->position));
    return 1;
}

// Each query's token, head and position in its row. The last query is repeated to fill the last strip.
typedef struct {
    int64_t count, filled;
    int32_t tokens[QUERIES], heads[QUERIES], positions[QUERIES];
} places;

static void find_places(places *own, const attention_job *job, tile t, int64_t kv_head) {
    int32_t token = t.first / job->group, head = t.first % job->group;
    own->count = t.count, own->filled = CEIL_DIV(t.count, STRIP) * STRIP;
    for (int64_t i = 0; i < own->filled; i++) {
        own->tokens[i] = t.token + token, own->heads[i] = kv_head * job->group + head;
        own->positions[i] = t.position + token;
        if (i + 1 < t.count && ++head == job->group) head = 0, token++;
    }
}

// A tile both ways: rows[query, padded], and strips[strip, padded, STRIP].
static void load_tile(float *rows, float *strips, const attention_job *job, const places *own, const element *from,
                      int64_t stride, float factor) {
    int64_t dim = job->dim, padded = job->padded;
    for (int64_t i = 0; i < own->filled; i++)
        load_row(rows + i * padded, from + own->tokens[i] * stride + own->heads[i] * dim, dim, factor);
    for (int64_t i = 0; i < own->filled; i += STRIP)
        flip(strips + i * padded, STRIP, rows + i * padded, padded, STRIP, CEIL_DIV(dim, 8) * 8);
}

// Writes `strips` to the tile's places, each query times its factor. `rows` is overwritten.
static void store_tile(element *to, int64_t stride, const attention_job *job, const places *own, float *rows,
                       const float *strips, const float *factors) {
    int64_t dim = job->dim, padded = job->padded;
    for (int64_t i = 0; i < own->filled; i += STRIP)
        flip(rows + i * padded, padded, strips + i * padded, STRIP, CEIL_DIV(dim, 8) * 8, STRIP);
    for (int64_t i = 0; i < own->count; i++)
        store_row(to + own->tokens[i] * stride + own->heads[i] * dim, rows + i * padded, dim, factors[i]);
}

// out[key, STRIP] = keys @ strip. The rows of `out` are those of a whole tile. The keys of a long row do not stay in
// the core's own cache, so this product and the next fetch the following block.
static void against_keys(float *out, const attention_job *job, const float *keys, int64_t count, const float *strip) {
    int64_t row = job->padded, step = ROWS * row / job->dim;
    small_product x = {out, QUERIES, {keys, row, 1}, strip, STRIP, job->dim, 0, KEYS * row, step};
    multiply(count, VECTORS, x);
}

// strip += keys' @ weights.
static void mix_keys(float *strip, const attention_job *job, const float *keys, int64_t count, const float *weights) {
    int64_t row = job->padded;
    small_product x = {strip, STRIP, {keys, 1, row}, weights, QUERIES, count, 1, KEYS * row, row};
    multiply(job->dim, VECTORS, x);
}

// A strip's scores for a block, with -inf where a query may not see the key. Returns for how many keys they were made:
// all up to the strip's last query, in whole groups.
static int64_t masked_scores(float *scores, const attention_job *job, const float *keys, const walk *block,
                             const float *strip, const int32_t *positions) {
    int32_t first = positions[0] - block->position, last = positions[STRIP - 1] - block->position;
    if (last < 0) return 0;
    int32_t count = MIN(block->count, (last / KEY_GROUP + 1) * KEY_GROUP), window = job->window;
    float cap = job->cap * LOG2_E;
    against_keys(scores, job, keys, count, strip);
    for (int32_t key = 0; cap && key < count; key++)
#pragma omp simd
        for (int i = 0; i < STRIP; i++) scores[key * QUERIES + i] = soft_capped(scores[key * QUERIES + i], cap);
    for (int32_t key = last < window ? MAX(first + 1, 0) : 0; key < count; key++)
        EACH_VECTOR {
            integers distance = ((const integers *)positions)[v] - (int32_t)(block->position + key);
            vector *score = &AT(scores + key * QUERIES);
            *score = where((distance >= 0) & (distance < window), *score, splat(-INFINITY));
        }
    return count;
}

// Turns a strip's scores into weights, and brings its running softmax and its mixed values to their scale.
static void update_softmax(float *scores, int64_t count, float *largest, float *total, float *mixed, int64_t dim) {
    vector most[2 * VECTORS], sum[VECTORS], decay[VECTORS];
    EACH_VECTOR most[v] = most[v + VECTORS] = AT(largest);
    // Two keys at a time, so that no comparison waits for the one before.
    for (int64_t key = 0; key < count; key += 2)
        EACH_VECTOR {
            vector one = AT(scores + key * QUERIES), other = AT(scores + MIN(key + 1, count - 1) * QUERIES);
            most[v] = where(one > most[v], one, most[v]);
            most[v + VECTORS] = where(other > most[v + VECTORS], other, most[v + VECTORS]);
        }
    EACH_VECTOR {
        most[v] = where(most[v + VECTORS] > most[v], most[v + VECTORS], most[v]);
        decay[v] = power_of_two(AT(largest) - most[v]);
        AT(largest) = most[v], sum[v] = (vector){0};
    }
    for (int64_t key = 0; key < count; key++)
        EACH_VECTOR sum[v] += AT(scores + key * QUERIES) = power_of_two(AT(scores + key * QUERIES) - most[v]);
    EACH_VECTOR AT(total) = AT(total) * decay[v] + sum[v];
    for (int64_t d = 0; d < dim; d++) EACH_VECTOR AT(mixed + d * STRIP) *= decay[v];
}

static void forward_tile(const attention_job *job, tile t, int64_t kv_head, float *scratch) {
    int64_t padded = job->padded, size = job->key_count * padded;
    const float *keys = job->packed + 2 * kv_head * size, *values = keys + size;
    float *rows = scratch, *queries = rows + QUERIES * padded, *mixed = queries + QUERIES * padded;
    float scores[KEYS * QUERIES] __attribute__((aligned(64))), largest[QUERIES], total[QUERIES];
    places own;
    find_places(&own, job, t, kv_head);
    load_tile(rows, queries, job, &own, job->q, job->q_stride, job->scale * LOG2_E);
    memset(mixed, 0, own.filled * padded * sizeof(float));
    // A finite start keeps a block that hides all its keys from a query from giving inf - inf.
    for (int i = 0; i < QUERIES; i++) largest[i] = -1e30f, total[i] = 0;

    for (walk block = walk_of(job, t); next_block(&block);)
        for (int64_t i = 0, at = block.at * padded; i < own.filled; i += STRIP) {
            int64_t count = masked_scores(scores, job, keys + at, &block, queries + i * padded, own.positions + i);
            if (!count) continue;
            update_softmax(scores, count, largest + i, total + i, mixed + i * padded, job->dim);
            mix_keys(mixed + i * padded, job, values + at, count, scores);
        }
    for (int64_t i = 0; i < own.count; i++) {
        job->log_totals[own.heads[i] * job->tokens + own.tokens[i]] = largest[i] + log2f(total[i]);
        total[i] = 1 / total[i];
    }
    store_tile(job->out, job->kv_heads * job->group * job->dim, job, &own, rows, mixed, total);
}

// Turns a strip's scores into weights, and the weights' gradients into the scores'.
static void softmax_backward(float *scores, float *grads, int64_t count, const float *log_total, const float *mean,
                             float cap) {
    vector log_totals[VECTORS], means[VECTORS];
    EACH_VECTOR log_totals[v] = AT(log_total), means[v] = AT(mean);
    for (int64_t at = 0; at < count * QUERIES; at += QUERIES)
        EACH_VECTOR {
            vector score = AT(scores + at), weight = power_of_two(score - log_totals[v]);
            vector grad = weight * (AT(grads + at) - means[v]);
            // A hidden key's score is -inf, and the cap's slope must stay finite there.
            if (cap) grad *= where(score < -cap, splat(0), 1 - score * score * (1 / (cap * cap)));
            AT(scores + at) = weight, AT(grads + at) = grad;
        }
}

// sums[key] += weights[key] @ rows, over the queries that are not before the key.
static void add_to_keys(float *sums, const attention_job *job, tile t, const walk *block, const float *weights,
                        const float *rows) {
    int64_t padded = job->padded;
    for (int64_t key = 0; key < block->count; key += KEY_GROUP) {
        int64_t first = MAX((block->position + key - t.position) * job->group - t.first, 0);
        int64_t count = MIN(KEY_GROUP, block->count - key), d = 0;
        small_product x = {sums + (block->at + key) * padded, padded, {weights + key * QUERIES + first, QUERIES, 1},
                           rows + first * padded, padded, t.count - first, 1};
        for (; REGISTERS == 32 && d + 2 * LANES < job->dim; d += 4 * LANES, x.c += 4 * LANES, x.b += 4 * LANES)
            multiply(count, 4, x);
        for (; d < job->dim; d += 2 * LANES, x.c += 2 * LANES, x.b += 2 * LANES) multiply(count, 2, x);
    }
}

// Writes one tile's query gradients, and adds its share to the `sums` of the keys' and values'.
static void backward_tile(const attention_job *job, tile t, int64_t kv_head, float *scratch, float *sums) {
    int64_t dim = job->dim, padded = job->padded, size = job->key_count * padded, whole = QUERIES * padded;
    int64_t out_stride = job->kv_heads * job->group * dim;
    const float *keys = job->packed + 2 * kv_head * size, *values = keys + size;
    float *query_rows = scratch, *queries = scratch + whole, *grad_rows = scratch + 2 * whole;
    float *grads = scratch + 3 * whole, *query_grads = scratch + 4 * whole;
    float *weights = scratch + 5 * whole, *score_grads = weights + KEYS * QUERIES;
    float log_total[QUERIES], mean[QUERIES], scales[QUERIES];
    places own;
    find_places(&own, job, t, kv_head);
    load_tile(query_rows, queries, job, &own, job->q, job->q_stride, job->scale * LOG2_E);
    load_tile(grad_rows, grads, job, &own, job->grad, out_stride, 1);
    memset(query_grads, 0, own.filled * padded * sizeof(float));
    float *upcast_out = weights;
    for (int64_t i = 0; i < own.filled; i++) {
        const element *out = job->out + own.tokens[i] * out_stride + own.heads[i] * dim;
        load_row(upcast_out, out, dim, 1);
        vector sum = {0};
        for (int v = 0; v * LANES < dim; v++) sum += AT(grad_rows + i * padded) * AT(upcast_out);
        mean[i] = total_of(sum), scales[i] = job->scale;
        log_total[i] = job->log_totals[own.heads[i] * job->tokens + own.tokens[i]];
    }

    for (walk block = walk_of(job, t); next_block(&block);) {
        for (int64_t i = 0, at = block.at * padded; i < own.filled; i += STRIP) {
            int64_t count = masked_scores(weights + i, job, keys + at, &block, queries + i * padded, own.positions + i);
            if (!count) continue;
            against_keys(score_grads + i, job, values + at, count, grads + i * padded);
            softmax_backward(weights + i, score_grads + i, count, log_total + i, mean + i, job->cap * LOG2_E);
            mix_keys(query_grads + i * padded, job, keys + at, count, score_grads + i);
        }
        add_to_keys(sums, job, t, &block, score_grads, query_rows);
        add_to_keys(sums + size, job, t, &block, weights, grad_rows);
    }
    store_tile(job->q_grad, job->q_grad_stride, job, &own, query_rows, query_grads, scales);
}

static void pack_keys(const void *data, int64_t first, int64_t end) {
    const attention_job job = *(const attention_job *)data;
    for (int64_t key = first; key < end; key++)
        for (int64_t head = 0; head < job.kv_heads; head++) {
            float *to = job.packed + (2 * head * job.key_count + key) * job.padded;
            load_row(to, job.k + key * job.k_stride + head * job.dim, job.dim, 1);
            to += job.key_count * job.padded;
            load_row(to, job.v + key * job.v_stride + head * job.dim, job.dim, 1);
        }
}

// A segment's last tiles see the most keys, and go first.
static void forward_share(const void *data, int64_t share, int64_t shares) {
    const attention_job *job = &((const team *)data)->job;
    for (int64_t task; (task = next_task(((const team *)data)->taken)) < job->kv_heads * job->tile_count;) {
        tile t = job->tiles[job->tile_count - 1 - task % job->tile_count];
        forward_tile(job, t, task / job->tile_count, job->scratch + share * job->floats);
    }
}

EXPORTED void attention_forward(int64_t threads, const attention_job *job) {
    int64_t taken = 0;
    parallel_for(threads, job->key_count, 2 * job->kv_heads * job->dim, pack_keys, job);
    parallel(threads, forward_share, &(team){*job, threads, &taken});
}

// Loading and storing a query takes about as long as meeting 16 keys.
INLINE int64_t cost_of(const attention_job *job, tile t) {
    walk keys = walk_of(job, t);
    return CEIL_DIV(t.count, STRIP) * (MAX(keys.end - keys.position - t.count / job->group / 2, 0) + 16);
}

// Backward cuts the tiles of all key heads, end to end, into shares of equal cost. So no sum depends on scheduling, and
// a key head falls to a few neighbouring shares, each with sums of its own.
INLINE int64_t first_share(const attention_job *job, int64_t head, int64_t shares) {
    return head * shares / job->kv_heads;
}

INLINE int64_t last_share(const attention_job *job, int64_t head, int64_t shares) {
    return ((head + 1) * shares - 1) / job->kv_heads;
}

INLINE float *sums_of(const attention_job *job, int64_t head, int64_t share) {
    return job->sums + (head + share) * 2 * job->key_count * job->padded;
}

static void backward_share(const void *data, int64_t share, int64_t shares) {
    const attention_job *job = data;
    int64_t per_head = 0;
    for (int64_t t = 0; t < job->tile_count; t++) per_head += cost_of(job, job->tiles[t]);
    for (int64_t head = 0; head < job->kv_heads; head++) {
        if (share < first_share(job, head, shares) || share > last_share(job, head, shares)) continue;
        float *sums = memset(sums_of(job, head, share), 0, 2 * job->key_count * job->padded * sizeof(float));
        for (int64_t t = 0, before = head * per_head; t < job->tile_count; t++) {
            int64_t cost = cost_of(job, job->tiles[t]);
            if ((before + cost / 2) * shares / (job->kv_heads * per_head) == share)
                backward_tile(job, job->tiles[t], head, job->scratch + share * job->floats, sums);
            before += cost;
        }
    }
}

static void store_key_grads(const void *data, int64_t first, int64_t end) {
    const attention_job *job = &((const team *)data)->job;
    int64_t shares = ((const team *)data)->threads, dim = job->dim;
    for (int64_t head = 0; head < job->kv_heads; head++) {
        int64_t own = first_share(job, head, shares), last = last_share(job, head, shares);
        for (int is_value = 0; is_value < 2; is_value++)
            for (int64_t key = first; key < end; key++) {
                int64_t at = (is_value * job->key_count + key) * job->padded;
                float *sum = sums_of(job, head, own) + at;
                for (int64_t share = own + 1; share <= last; share++) {
                    const float *more = sums_of(job, head, share) + at;
#pragma omp simd
                    for (int64_t d = 0; d < dim; d++) sum[d] += more[d];
                }
                // The queries that the keys' sums were made from carry the change of base.
                element *to = (is_value ? job->v_grad : job->k_grad) + key * job->kv_grad_stride + head * dim;
                store_row(to, sum, dim, is_value ? 1 : 1 / LOG2_E);
            }
    }
}

EXPORTED void attention_backward(int64_t threads, const attention_job *job) {
    int64_t cost = 2 * job->kv_heads * job->dim;
    parallel_for(threads, job->key_count, cost, pack_keys, job);
    parallel(threads, backward_share, job);
    parallel_for(threads, job->key_count, cost, store_key_grads, &(team){*job, threads, NULL});
}
