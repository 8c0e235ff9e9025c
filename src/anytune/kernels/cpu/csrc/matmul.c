// Matmuls with fp32 results, whose products are of floats or of 16-bit integers. b may be stored as fp32, bf16, fp16,
// NF4 or int8.
//
// A block of b is decoded straight into the order in which the inner loop reads it, and stays in the core's own
// cache while every row of a passes by. So a weight is read in its stored form, and no other copy of it exists.
// The order of each sum depends neither on the number of threads nor on the other rows.
#ifdef ELEMENT_FP32
#include <stdlib.h>

#include "int16.h"
#include "strip.h"
#include "tile.h"

// The rows of activations that are quantised at a time, counted once for each slice.
#define QUANTIZED_ROWS 2048
// Packing a block takes about as long as multiplying this many rows by it.
#define WORTH_PACKING 24
// See int16_table.
#define DOUBT 32

// A thread's packed blocks.
typedef struct {
    float base[BLOCK_DEPTH * BLOCK_COLUMNS], update[MAX_RANK * 2 * BLOCK_COLUMNS], steps[2 * BLOCK_COLUMNS];
} blocks;

// What the threads do at a time: some rows of a group's products, summed from k0 up to k1. A task is a block's columns.
typedef struct {
    const product *group;
    int64_t m0, rows, k0, k1, width, tasks;
    // The tasks that have been taken, and then for each task the rows.
    int64_t *taken;
    // In int16, the activations as [slice][rows][ROW_CELLS], and the sum of the blocks' hashes.
    float *quantized;
    uint32_t *hash;
} phase;

static void quantize_rows(const void *job, int64_t first, int64_t end) {
    const phase *now = job;
    const product *p = now->group;
    int64_t slice = slice_depth(p->k);
    for (int64_t i = first; i < end; i++) {
        int64_t k0 = now->k0 + i / now->rows * slice, depth = MIN(slice, p->k - k0);
        const float *a = p->a + (now->m0 + i % now->rows) * p->a_row + k0;
        for (int64_t at = 0; at < depth; at += LINE) __builtin_prefetch(a + 2 * p->a_row + at, 0, 2);
        quantize_row(now->quantized + i * ROW_CELLS, a, channel_scales(p) + k0, depth);
    }
}

// The member of the group that a task belongs to, and the task's window at k0.
static const product *find_task(const phase *now, int64_t task, int64_t k0, window *part) {
    const product *p = now->group;
    for (; task >= CEIL_DIV(p->n, now->width); p++) task -= CEIL_DIV(p->n, now->width);
    int64_t n0 = task * now->width;
    *part = (window){k0, MIN(slice_depth(p->k), p->k - k0), n0, MIN(now->width, p->n - n0)};
    return p;
}

// The runs of a task, which may be one of the next phase's. A tile of `cells` goes through one of them.
static upcoming runs_of(const phase *now, int64_t task, int64_t cells) {
    int64_t k0 = now->k0 + task / now->tasks * (now->k1 - now->k0);
    if (k0 >= now->group->k || now->rows <= WORTH_PACKING) return (upcoming){0};
    window w;
    const stored_matrix *b = &find_task(now, task % now->tasks, k0, &w)->b;
    int64_t bits = bits_per_value(b->kind), first = b->transposed ? w.n0 * b->stride + k0 : k0 * b->stride + w.n0;
    int64_t bytes = (b->transposed ? w.depth : w.columns) * bits / 8 + 32;
    return (upcoming){b->data.packed + first * bits / 8, b->transposed ? w.columns : w.depth, b->stride * bits / 8,
                      CEIL_DIV(bytes, cells / 2)};
}

// The next rows of a task. Taking waits for all earlier stores, so it is done seldom while many rows are left.
static range take_rows(int64_t *taken, int64_t rows) {
    int64_t left = rows - __atomic_load_n(taken, __ATOMIC_RELAXED);
    int64_t count = (1 + MAX(left, 0) / (16 * TILE_ROWS)) * TILE_ROWS;
    int64_t first = __atomic_fetch_add(taken, count, __ATOMIC_RELAXED);
    return (range){first, MIN(first + count, rows)};
}

// The first thread on a task knows that `threads` tasks later is about its next. For any other, `threads` is 0.
static void run_task(const phase *now, int64_t task, int64_t threads) {
    THREAD_LOCAL(blocks, packed);
    int64_t *taken = now->taken + 1 + task, slice = slice_depth(now->group->k), m0 = now->m0;
    for (int64_t k0 = now->k0; k0 < now->k1; k0 += slice) {
        window part;
        const product *p = find_task(now, task, k0, &part);
        int64_t n0 = part.n0, columns = part.columns;
        int form = now->quantized ? INT16 : p->a_column == 1 ? DENSE : STRIDED;
        upcoming runs = {0};
        strip s = {.out = p->out + m0 * p->out_stride + n0, .a = p->a + m0 * p->a_row + k0 * p->a_column,
                   .base = packed->base, .update = packed->update, .steps = packed->steps, .out_stride = p->out_stride,
                   .a_row = p->a_row, .a_column = p->a_column, .depth = part.depth, .columns = columns,
                   .alpha = p->alpha, .runs = &runs};
        if (k0)
            s.onto = s.out, s.onto_stride = s.out_stride;
        else if (p->onto)
            s.onto = p->onto + m0 * p->onto_stride + n0, s.onto_stride = p->onto_stride;
        if (!k0 && p->rank) {
            s.low = p->low + m0 * p->low_stride, s.low_stride = p->low_stride, s.rank = p->rank;
            pack_update(packed->update, p, n0, columns);
        }
        if (form == INT16) {
            uint32_t hash = pack_int16(packed->base, packed->steps, now->group, p, part);
            if (threads && !m0) __atomic_fetch_add(now->hash, hash, __ATOMIC_RELAXED);
            s.a = now->quantized + (k0 - now->k0) / slice * now->rows * ROW_CELLS;
            s.a_row = ROW_CELLS, s.depth = cells_of(part.depth), s.centres = column_centres(now->group, p) + n0;
            if (threads) runs = runs_of(now, task + threads, s.depth);
        } else {
            pack_fp32(packed->base, &p->b, part);
        }
        if (k0 > now->k0) *taken = 0;
        // Strips are taken one turn early, so that their rows can be fetched meanwhile.
        for (range own = take_rows(taken, now->rows), next; own.first < own.end; own = next) {
            next = take_rows(taken, now->rows);
            for (int64_t row = own.first; row < own.end; row += TILE_ROWS) {
                int64_t following = row + TILE_ROWS < own.end ? row + TILE_ROWS : next.first;
                s.ahead = following < now->rows ? (following - row) * s.a_row : 0;
                multiply_rows(form, s, row, MIN(row + TILE_ROWS, own.end));
            }
        }
    }
}

static void run_tasks(const void *job, int64_t share, int64_t shares) {
    const phase *now = job;
    for (int64_t task; (task = next_task(now->taken)) < now->tasks;) run_task(now, task, shares);
    // A thread that has run out of tasks packs another's block too, and takes strips from it. So threads finish
    // together, even on cores of different speeds.
    for (int64_t i = 0; shares > 1 && now->rows > WORTH_PACKING && i < now->tasks; i++) {
        int64_t task = (share + i) % now->tasks;
        if (now->rows - __atomic_load_n(now->taken + 1 + task, __ATOMIC_RELAXED) > 2 * WORTH_PACKING)
            run_task(now, task, 0);
    }
}

// Returns 0 if memory ran out. In int16, `hash` becomes that of the weights.
static int multiply_group(int64_t threads, const product *group, uint32_t *hash) {
    int64_t m = group->m, k = group->k, n = 0, slice = slice_depth(k), is_int16 = group->table != NULL;
    int64_t quantizes = is_int16 && !group->is_quantized;
    for (int64_t i = 0; i < group->group_size; i++) n += group[i].n;
    if (m * n * k < WORTH_THREADS) threads = 1;
    // Each thread has a task of its own, and what is left over is narrow, so that little is packed twice.
    int64_t fair = MAX(n / threads / TILE_COLUMNS, 1) * TILE_COLUMNS;
    phase now = {.group = group, .width = MIN(BLOCK_COLUMNS << is_int16, fair), .hash = hash};
    int64_t rows = quantizes ? CEIL_DIV(m, CEIL_DIV(m, QUANTIZED_ROWS)) : m, span = 1;
    if (m <= WORTH_PACKING) {
        // No strips change hands, so a task may go through many slices, and there must be enough tasks to go round.
        span = MIN(CEIL_DIV(k, slice), QUANTIZED_ROWS / m);
        int64_t tasks = ROUND_UP(CEIL_DIV(n, BLOCK_COLUMNS << is_int16), threads);
        now.width = ROUND_UP(CEIL_DIV(n, tasks), TILE_COLUMNS);
    }
    for (int64_t i = 0; i < group->group_size; i++) now.tasks += CEIL_DIV(group[i].n, now.width);
    int64_t counters = (1 + now.tasks) * sizeof(int64_t), cells = quantizes * span * rows * ROW_CELLS;
    if (!(now.taken = malloc(counters + 64 + cells * sizeof(float)))) return 0;
    if (quantizes) now.quantized = (float *)ROUND_UP((uintptr_t)now.taken + counters, 64);
    for (now.m0 = 0; now.m0 < m; now.m0 += rows)
        for (now.k0 = 0; now.k0 < k; now.k0 = now.k1) {
            now.rows = MIN(rows, m - now.m0), now.k1 = MIN(now.k0 + span * slice, k);
            int64_t slices = CEIL_DIV(now.k1 - now.k0, slice);
            if (group->is_quantized) now.quantized = (float *)group->a + now.k0 / slice * m * ROW_CELLS;
            if (quantizes) parallel_for(threads, slices * now.rows, slice, quantize_rows, &now);
            memset(now.taken, 0, counters);
            parallel(threads, run_tasks, &now);
        }
    free(now.taken);
    return 1;
}

INLINE int needs_making(const int16_table *table) { return table && (!table->is_made || table->doubt); }

#define EACH_GROUP for (const product *group = products; group < products + count; group += group->group_size)

int64_t matmul_after(int64_t threads, const product *products, int64_t count, void (*prepare)(const void *job),
                     const void *job) {
    EACH_GROUP if (needs_making(group->table) && !make_table(threads, group)) return 0;
    if (prepare) prepare(job);
    int is_stale = 0;
    EACH_GROUP {
        int16_table *table = group->table;
        uint32_t hash = 0;
        if (!multiply_group(threads, group, &hash)) return 0;
        if (!table) continue;
        int has_changed = table->is_made && hash != table->hash;
        is_stale |= has_changed && !needs_making(table);
        table->doubt = has_changed ? DOUBT : MAX(table->doubt, 1) - 1;
        table->hash = hash, table->is_made = 1;
    }
    return is_stale ? matmul_after(threads, products, count, prepare, job) : 1;
}

EXPORTED int64_t matmul(int64_t threads, const product *products, int64_t count) {
    return matmul_after(threads, products, count, NULL, NULL);
}
#endif
