// int16 matmuls with weights that are packed once, for batched generation.
//
// A decoding step has so few rows that rounding the weights anew would add a third to its matmuls. Here the panels lie
// in the order in which they are read, each as [slice][its steps, then its cells][TILE_COLUMNS].
#ifdef ELEMENT_FP32
#include "int16.h"
#include "strip.h"
#include "tile.h"

// So many rows stay in the core's cache while the panels pass by.
#define BLOCK_ROWS 96

typedef struct {
    const product *group;
    float *updates;
    int64_t panels, rows, *taken;
} pass;

typedef struct {
    const product *member;
    int64_t n0, columns;
    float *base, *update;
} panel;

static pass pass_over(const product *group, float *updates) {
    pass now = {group, updates};
    for (int64_t i = 0; i < group->group_size; i++) now.panels += CEIL_DIV(group[i].n, TILE_COLUMNS);
    return now;
}

INLINE panel find_panel(const pass *now, int64_t index) {
    const product *p = now->group;
    float *first = (float *)ROUND_UP((uintptr_t)column_centres(p, p + p->group_size), 64), *update = now->updates;
    float *base = first + index * TILE_COLUMNS * (CEIL_DIV(p->k, BLOCK_DEPTH) + cells_of(p->k));
    int64_t n0 = index * TILE_COLUMNS;
    for (; n0 >= p->n; p++) n0 -= ROUND_UP(p->n, TILE_COLUMNS), update += p->rank * ROUND_UP(p->n, TILE_COLUMNS);
    return (panel){p, n0, MIN(TILE_COLUMNS, p->n - n0), base, update + n0 * p->rank};
}

static void pack_panels(const void *job, int64_t first, int64_t end) {
    const pass *now = job;
    int64_t k = now->group->k, slice = slice_depth(k);
    for (int64_t index = first; index < end; index++) {
        panel own = find_panel(now, index);
        if (own.member->rank) pack_update(own.update, own.member, own.n0, own.columns);
        for (int64_t k0 = 0; k0 < k; k0 += slice, own.base += (1 + cells_of(slice)) * TILE_COLUMNS) {
            window part = {k0, MIN(slice, k - k0), own.n0, own.columns};
            pack_int16(own.base + TILE_COLUMNS, own.base, now->group, own.member, part);
        }
    }
}

int64_t prepack(int64_t threads, const product *group, float *updates) {
    if (!make_table(threads, group)) return 0;
    pass now = pass_over(group, updates);
    parallel_for(threads, now.panels, group->k * TILE_COLUMNS, pack_panels, &now);
    return 1;
}

static void multiply_panel(const pass *now, int64_t index, int64_t first, int64_t end) {
    panel own = find_panel(now, index);
    const product *p = own.member;
    int64_t slice = slice_depth(p->k), tiles = CEIL_DIV(end - first, TILE_ROWS);
    int64_t step = CEIL_DIV(2 * TILE_COLUMNS * sizeof(float), tiles);
    strip s = {.out = p->out + own.n0, .onto = p->onto ? p->onto + own.n0 : NULL, .a = p->a, .low = p->low,
               .centres = column_centres(now->group, p) + own.n0, .update = own.update, .steps = own.base,
               .out_stride = p->out_stride, .onto_stride = p->onto_stride, .a_row = ROW_CELLS,
               .low_stride = p->low_stride, .rank = p->rank, .columns = own.columns, .alpha = 1};
    __builtin_prefetch(s.centres + TILE_COLUMNS);
    const float *update = own.update + p->rank * TILE_COLUMNS, *last = update + p->rank * TILE_COLUMNS;
    for (int64_t k0 = 0; k0 < p->k; k0 += slice) {
        s.depth = cells_of(MIN(slice, p->k - k0)), s.base = s.steps + TILE_COLUMNS;
        // Between them, the tiles fetch the next slice or panel.
        const float *next = s.base + s.depth * TILE_COLUMNS;
        s.runs = &(upcoming){(const uint8_t *)next, tiles, step * s.depth / 2, step};
        // Strips of a single row are slow, so 8 rows go as two strips of 4.
        for (int64_t row = first, rows; row < end; row += rows) {
            rows = (end - row) / 2 == 4 ? 4 : MIN(TILE_ROWS, end - row);
            // The next panel's update comes a few lines at a time, since a burst would stall the tiles.
            FOR(i, TILE_VECTORS * 2) if (update < last) __builtin_prefetch(update), update += LINE;
            multiply_rows(INT16, s, row, row + rows);
        }
        s.steps = next, s.a += p->m * ROW_CELLS, s.onto = s.out, s.onto_stride = s.out_stride, s.rank = 0;
    }
}

static void multiply_share(const void *job, int64_t share, int64_t shares) {
    const pass *now = job;
    int64_t m = now->group->m, total = CEIL_DIV(m, now->rows) * now->panels;
    for (range own; own = take_shrinking(now->taken, total, shares, 1), own.first < own.end;)
        for (int64_t task = own.first; task < own.end; task++) {
            int64_t row = task / now->panels * now->rows;
            multiply_panel(now, task % now->panels, row, MIN(row + now->rows, m));
        }
}

void multiply_prepacked(int64_t threads, const product *group, float *updates) {
    pass now = pass_over(group, updates);
    now.rows = ROUND_UP(CEIL_DIV(group->m, CEIL_DIV(group->m, BLOCK_ROWS)), TILE_ROWS), now.taken = &(int64_t){0};
    parallel(now.panels * TILE_COLUMNS * group->k < WORTH_THREADS / 8 ? 1 : threads, multiply_share, &now);
}
#endif
