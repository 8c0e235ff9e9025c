// The one place that starts threads. A kernel hands over a function, and a job that holds its arguments.
//
// Shares never wait for each other, so they may run side by side or in turn. A kernel with several phases starts
// threads once for each.
#pragma once
#include <stdint.h>

// Marks a function that Python calls.
#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

// Points `name` at a thread's own `type`, at the start of a cache line. Not every system's loader would align it so.
#define THREAD_LOCAL(type, name)                              \
    static _Thread_local char name##_bytes[sizeof(type) + 63]; \
    type *name = (type *)(((uintptr_t)name##_bytes + 63) & ~(uintptr_t)63)

// Whether the CPU has `vpdpwssd` at this build's vector width.
extern int has_vnni;

typedef void (*share_function)(const void *job, int64_t share, int64_t shares);
typedef void (*range_function)(const void *job, int64_t first, int64_t end);

// Calls `function` once for each share, on a thread of its own, and returns when all are done.
void parallel(int64_t shares, share_function function, const void *job);

// Cuts `count` items into a range for each thread. `cost` is about how many values an item reads: a small job is not
// worth waking threads for.
void parallel_for(int64_t threads, int64_t count, int64_t cost, range_function function, const void *job);

// The next task that no share has taken, from a counter that starts at 0.
static inline int64_t next_task(int64_t *taken) { return __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED); }
