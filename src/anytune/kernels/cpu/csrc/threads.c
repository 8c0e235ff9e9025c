// Threads come from OpenMP. Built without it, the shares run in turn and give the same results.
#include "threads.h"

#define WORTH_THREADS 16384

void parallel(int64_t shares, share_function function, const void *job) {
    if (shares == 1) {
        function(job, 0, 1);
        return;
    }
#pragma omp parallel for num_threads(shares) schedule(static, 1)
    for (int64_t share = 0; share < shares; share++) function(job, share, shares);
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
