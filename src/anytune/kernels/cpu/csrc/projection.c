// Projections that share an input, with frozen weights and plain LoRA adapters: a whole forward or backward pass.
//
// One sweep over an activation does all that reads it. A strip of its rows is made, and while that is in the core's own
// cache it is quantised for the frozen weights, multiplied by the adapters' matrices, and added to their gradients.
// Threads divide the tokens, so those gradients are sums whose order depends on the number of threads.
#ifdef ELEMENT_FP32
#include "int16.h"
#include "outer.h"
#include "projection.h"

#define STRIP 24
// The floats from row to row of a strip: an odd number of cache lines.
#define STRIP_ROW (BLOCK_DEPTH + LINE)
// A tile of a thin product is LANES ranks wide. That is two vectors, since each rank has a lane for the even depths
// and one for the odd: a value that is loaded then meets two vectors and not one.
#define THIN_ROWS (TILE_ROWS * TILE_VECTORS / 2)

// Some columns of an activation, and what a sweep does with them. Any of the three may be left out.
typedef struct {
    const activation *source;
    int64_t first, width;
    // They become this product's `a`.
    const product *reader;
    // thin_out [tokens, ranks] = the columns @ packed, which is [ranks / LANES][width / 2][LANES][2].
    float *thin_out, *packed;
    // A share's sums, from `sums_at` on, are [ranks, sums_row] = thin_in' @ the columns.
    const float *thin_in;
    int64_t ranks, sums_at;
} span;

// In backward each member has a span of the gradient. The last span is x.
typedef struct {
    const projection_job *job;
    int64_t count, span_count, threads, sums_size;
    const span *spans;
    float *sums;
} sweep;

typedef float strip_values[STRIP][STRIP_ROW];

// A row of sums has room for a whole panel that starts at any column.
INLINE int64_t sums_row(const span *s) { return ROUND_UP(s->width, TILE_COLUMNS) + TILE_COLUMNS + LINE; }

INLINE int64_t packed_size(const span *s, int64_t ranks) { return ROUND_UP(ranks, LANES) * ROUND_UP(s->width, 2); }

// out[rows, ranks] += values @ packed. Rows and lanes beyond those are computed too, and dropped.
static void add_thin(float *out, int64_t stride, int64_t rows, int64_t ranks, const float *values, const vector *packed,
                     int64_t depth) {
    typedef int64_t pair __attribute__((may_alias));
    typedef int64_t pairs __attribute__((vector_size(4 * LANES)));
    vector sums[THIN_ROWS][2];
#pragma GCC unroll 12
    for (int i = 0; i < THIN_ROWS; i++) sums[i][0] = sums[i][1] = (vector){0};
#pragma GCC unroll 1
    for (int64_t p = 0; p < depth; p += 2)
#pragma GCC unroll 12
        for (int i = 0; i < THIN_ROWS; i++) {
            vector left = (vector)((pairs){0} + *(const pair *)(values + i * STRIP_ROW + p));
            sums[i][0] += left * packed[p], sums[i][1] += left * packed[p + 1];
        }
    float results[THIN_ROWS][2 * LANES];
#pragma GCC unroll 12
    for (int i = 0; i < THIN_ROWS; i++) ((vector *)results[i])[0] = sums[i][0], ((vector *)results[i])[1] = sums[i][1];
    for (int64_t row = 0; row < rows; row++)
        EACH_VALUE(ranks) out[row * stride + i] += results[row][2 * i] + results[row][2 * i + 1];
}

static void add_outer(float *sums, int64_t stride, const float *thin, int64_t thin_stride, int64_t ranks,
                      const float *values, int64_t rows, int64_t columns) {
    for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
        add_outer_panel(TILE_VECTORS, sums + j, stride, (operands){thin, values + j, 1, thin_stride, STRIP_ROW, rows},
                        ranks, 0);
}

static void sweep_strip(const projection_job *job, const span *s, int64_t row, int64_t rows, strip_values values,
                        float *sums) {
    int64_t slice = slice_depth(s->width), stride = job->ranks;
    const product *reader = s->reader;
    float factors[STRIP];
    for (int64_t i = 0; s->thin_out && i < rows; i++) memset(s->thin_out + (row + i) * stride, 0, 4 * s->ranks);
    for (int64_t k0 = 0; k0 < s->width; k0 += slice) {
        int64_t depth = MIN(slice, s->width - k0);
        for (int64_t i = 0; i < rows; i++) {
            if (!k0) factors[i] = row_factor(s->source, row + i);
            make_run(values[i], s->source, row + i, s->first + k0, depth, factors[i]);
            // The products read whole pairs and panels.
            for (int64_t at = depth; at % TILE_COLUMNS; at++) values[i][at] = 0;
            if (reader && reader->table) {
                float *cells = (float *)reader->a + (k0 / slice * job->tokens + row + i) * ROW_CELLS;
                quantize_row(cells, values[i], channel_scales(reader) + k0, depth);
            } else if (reader) {
                memcpy((float *)reader->a + (row + i) * reader->a_row + k0, values[i], depth * sizeof(float));
            }
        }
        for (int64_t r = 0; s->thin_out && r < s->ranks; r += LANES)
            for (int64_t i = 0; i < rows; i += THIN_ROWS)
                add_thin(s->thin_out + (row + i) * stride + r, stride, MIN(THIN_ROWS, rows - i),
                         MIN(LANES, s->ranks - r), values[i], (vector *)(s->packed + packed_size(s, r)) + k0, depth);
        if (s->thin_in)
            add_outer(sums + s->sums_at + k0, sums_row(s), s->thin_in + row * stride, stride, s->ranks, values[0], rows,
                      depth);
    }
}

static void sweep_share(const void *data, int64_t share, int64_t shares) {
    THREAD_LOCAL(strip_values, values);
    const sweep *now = data;
    if (share >= now->job->shares) return;
    int64_t tokens = now->job->tokens, end = tokens * (share + 1) / now->job->shares;
    float *sums = memset(now->sums + share * now->sums_size, 0, now->sums_size * sizeof(float));
    for (int64_t row = tokens * share / now->job->shares; row < end; row += STRIP)
        for (const span *s = now->spans; s < now->spans + now->span_count; s++)
            if (s->reader || s->ranks) sweep_strip(now->job, s, row, MIN(STRIP, end - row), *values, sums);
}

// to[depth / 2][rank][depth % 2] = scale * from[rank * rank_step + depth * depth_step], from an even depth on.
INLINE void pack_pairs(float *to, const float *from, int64_t rank_step, int64_t depth_step, int64_t ranks, int64_t p,
                       int64_t end, float scale) {
    for (; p + 1 < end; p += 2)
        for (int64_t r = 0; r < ranks; r++)
            for (int odd = 0; odd < 2; odd++)
                to[p * LANES + 2 * r + odd] = scale * from[r * rank_step + (p + odd) * depth_step];
    for (int64_t r = 0; p < end && r < ranks; r++) to[p * LANES + 2 * r] = scale * from[r * rank_step + p * depth_step];
}

// Packs the As side by side in forward, and each B times its scale in backward.
static void pack_share(const void *data, int64_t share, int64_t shares) {
    const sweep *now = data;
    int is_backward = now->job->grad.values != NULL;
    for (int64_t i = 0, column = 0; i < now->count; i++) {
        const member *m = now->job->members + i;
        const span *s = now->spans + is_backward * i;
        int64_t pairs = CEIL_DIV(s->width, 2);
        int64_t first = pairs * share / shares * 2, end = pairs * (share + 1) / shares * 2;
        for (int64_t r = 0, count; r < m->rank; r += count) {
            int64_t lane = (column + r) % LANES;
            float *to = s->packed + packed_size(s, column + r - lane) + 2 * lane;
            count = MIN(LANES - lane, m->rank - r);
            if (!lane) memset(to + first * LANES, 0, (end - first) * LANES * sizeof(float));
            if (is_backward)
                pack_pairs(to, m->b + r, 1, m->rank, count, first, MIN(end, s->width), m->scale);
            else
                pack_pairs(to, m->a + r * s->width, s->width, 1, count, first, MIN(end, s->width), 1);
        }
        column += is_backward ? 0 : m->rank;
    }
}

// out[rank * rank_step + column * column_step] = scale * all shares' sums, in one share's part of the columns.
INLINE void store_sums(float *out, int64_t rank_step, int64_t column_step, float scale, const sweep *now, const span *s,
                       int64_t first_rank, int64_t ranks, int64_t share, int64_t shares) {
    int64_t end = s->width * (share + 1) / shares;
    for (int64_t first = s->width * share / shares; first < end; first += TILE_COLUMNS)
        for (int64_t r = 0; r < ranks; r++) {
            float total[TILE_COLUMNS] = {0};
            const float *sums = now->sums + s->sums_at + (first_rank + r) * sums_row(s) + first;
            for (int64_t n = 0; n < now->job->shares; n++)
                EACH_VALUE(TILE_COLUMNS) total[i] += sums[n * now->sums_size + i];
            for (int64_t j = 0; j < MIN(TILE_COLUMNS, end - first); j++)
                out[r * rank_step + (first + j) * column_step] = scale * total[j];
        }
}

static void store_share(const void *data, int64_t share, int64_t shares) {
    const sweep *now = data;
    const span *x = now->spans + now->count;
    for (int64_t i = 0, rank = 0; i < now->count; rank += now->job->members[i++].rank) {
        const member *m = now->job->members + i;
        store_sums(m->a_grad, x->width, 1, 1, now, x, rank, m->rank, share, shares);
        store_sums(m->b_grad, 1, m->rank, m->scale, now, now->spans + i, 0, m->rank, share, shares);
    }
}

static void run_sweep(const void *data) {
    const sweep *now = data;
    if (now->job->ranks) parallel(now->threads, pack_share, now);
    if (now->job->ranks || now->job->operand) parallel(now->threads, sweep_share, now);
    if (now->sums_size) parallel(now->threads, store_share, now);
}

// The frozen weights' products are one group, whose outputs lie side by side.
static void plan_forward(const projection_job *job, int64_t count, product *products, span *x) {
    const activation *a = &job->x;
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) total += job->members[i].width;
    for (int64_t i = 0, column = 0, rank = 0; job->out && i < count; i++) {
        const member *m = job->members + i;
        products[i] = (product){
            .out = job->out + column, .out_stride = total, .onto = job->onto ? job->onto + column : NULL,
            .onto_stride = job->onto_stride, .a = job->operand ? job->operand : a->values,
            .a_row = job->operand ? a->width : a->stride, .a_column = 1, .m = job->tokens, .n = m->width, .k = a->width,
            .b = m->weight, .low = job->low + rank, .low_stride = job->ranks, .rank = m->rank, .up = m->b,
            .up_stride = m->rank, .up_transposed = 1, .scale = m->scale, .alpha = 1, .group_size = count,
            .table = m->table, .is_quantized = job->operand && m->table};
        column += m->width, rank += m->rank;
    }
    *x = (span){a, 0, a->width, job->operand ? products : NULL, .thin_out = job->low, .ranks = job->ranks};
}

// Each frozen weight's product meets its own columns of the gradient, and adds to the one before.
static void plan_backward(const projection_job *job, int64_t count, product *products, span *spans) {
    const activation *a = &job->grad;
    float *operand = job->operand;
    int64_t n = job->x.width;
    for (int64_t i = 0, column = 0, rank = 0; i < count; i++) {
        const member *m = job->members + i;
        products[i] = (product){
            .out = job->out, .out_stride = n, .onto = i ? job->out : NULL, .onto_stride = n,
            .a = operand ? operand : a->values + column, .a_row = operand ? m->width : a->stride, .a_column = 1,
            .m = job->tokens, .n = n, .k = m->width, .b = m->weight, .low = job->low_grad + rank,
            .low_stride = job->ranks, .rank = m->rank, .up = m->a, .up_stride = n, .scale = 1, .alpha = 1,
            .group_size = 1, .table = m->table, .is_quantized = operand && m->table};
        spans[i] = (span){a, column, m->width, operand ? products + i : NULL, .ranks = m->rank};
        if (m->rank) spans[i].thin_out = job->low_grad + rank, spans[i].thin_in = job->low + rank;
        if (operand) operand += job->tokens * (m->table ? CEIL_DIV(m->width, BLOCK_DEPTH) * ROW_CELLS : m->width);
        column += m->width, rank += m->rank;
    }
    spans[count] = (span){&job->x, 0, n, .thin_in = job->low_grad, .ranks = job->ranks};
}

// Returns 0 if memory ran out.
EXPORTED int64_t project(int64_t threads, const projection_job *job, int64_t count) {
    product products[count];
    span spans[count + 1];
    int is_backward = job->grad.values != NULL;
    (is_backward ? plan_backward : plan_forward)(job, count, products, spans);
    sweep now = {job, count, is_backward ? count + 1 : 1, job->shares > 1 ? threads : 1, 0, spans, job->work};
    for (span *s = spans; s < spans + now.span_count; s++) {
        if (s->thin_out) s->packed = now.sums, now.sums += packed_size(s, s->ranks);
        if (s->thin_in) s->sums_at = now.sums_size, now.sums_size += s->ranks * sums_row(s);
    }
    return matmul_after(threads, products, job->out ? count : 0, run_sweep, &now);
}

// Forward from the packed weights behind the table and the packed adapters in `work`. With `packs`, it first makes all
// of those. Returns 0 if memory ran out.
static int64_t forward_prepacked(int64_t threads, const projection_job *job, int64_t count, int packs) {
    product products[count];
    span x;
    plan_forward(job, count, products, &x);
    x.packed = job->work;
    float *updates = job->work + ROUND_UP(packed_size(&x, x.ranks), LINE);
    sweep now = {job, count, 1, threads, 0, &x, updates};
    if (packs) {
        parallel(threads, pack_share, &now);
        if (!prepack(threads, products, updates)) return 0;
    }
    parallel(job->shares, sweep_share, &now);
    multiply_prepacked(threads, products, updates);
    return 1;
}

EXPORTED int64_t prepack_and_project(int64_t threads, const projection_job *job, int64_t count) {
    return forward_prepacked(threads, job, count, 1);
}

EXPORTED int64_t project_prepacked(int64_t threads, const projection_job *job, int64_t count) {
    return forward_prepacked(threads, job, count, 0);
}
#endif
