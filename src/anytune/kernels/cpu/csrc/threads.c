// Threads are torch's own. A second pool beside those would spin against them.
#include "threads.h"

#define WORTH_THREADS 16384

typedef void (*torch_callback)(int64_t first, int64_t end, void *context);
static int32_t (*torch_parallel_for)(int64_t first, int64_t end, int64_t grain, torch_callback, void *context);
int has_vnni;

EXPORTED void set_up(void *parallel_for, int vnni) { torch_parallel_for = parallel_for, has_vnni = vnni; }

typedef struct {
    share_function function;
    const void *job;
    int64_t shares;
} team;

static void run_shares(int64_t first, int64_t end, void *context) {
    const team *all = context;
    for (int64_t share = first; share < end; share++) all->function(all->job, share, all->shares);
}

void parallel(int64_t shares, share_function function, const void *job) {
    torch_parallel_for(0, shares, 1, run_shares, &(team){function, job, shares});
}

typedef struct {
    range_function function;
    const void *job;
    int64_t count;
} loop;

static void run_range(const void *job, int64_t share, int64_t shares) {
    const loop *whole = job;
    whole->function(whole->job, whole->count * share / shares, whole->count * (share + 1) / shares);
}

void parallel_for(int64_t threads, int64_t count, int64_t cost, range_function function, const void *job) {
    parallel(count * cost > WORTH_THREADS ? threads : 1, run_range, &(loop){function, job, count});
}
