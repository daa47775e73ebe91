/* A parallel loop that never waits for a thread to arrive.
 *
 * The executor shares its cores with the other stages, and often with other programs. An OpenMP loop ends
 * only once every thread has had a core, and a step has hundreds of loops, so one busy core stalls them all.
 * Here the caller works through the items, and helpers take what they can.
 */

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define PATIENCE 200e-6  /* Seconds without work before a helper sleeps. A step's next loop comes sooner. */

typedef void loop_body(const void *arguments, int64_t item);

static struct {
    loop_body *body;
    const void *arguments;
    int64_t items, grain, pieces;
    _Atomic int64_t unclaimed, unfinished;  /* Pieces. Claiming one keeps the fields above from changing. */
} loop;

static atomic_flag in_use = ATOMIC_FLAG_INIT;
static int64_t helpers;
static _Atomic int64_t sleepers;
static sem_t alarms;

static double seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void run_pieces(void) {
    for (int64_t left; (left = loop.unclaimed--) > 0; loop.unfinished--) {
        int64_t first = (loop.pieces - left) * loop.grain;
        for (int64_t item = first; item < first + loop.grain && item < loop.items; item++)
            loop.body(loop.arguments, item);
    }
}

static void *help(void *unused) {
    for (;; run_pieces())
        for (double deadline = seconds() + PATIENCE; loop.unclaimed <= 0; sched_yield())
            if (seconds() > deadline) {
                sleepers++;
                sem_wait(&alarms);
                break;
            }
    return unused;
}

/* Calls `body` for each item, `grain` of them at a time. A loop beside another thread's gets no help. */
static void parallel_for(loop_body *body, const void *arguments, int64_t items, int64_t grain,
                         int64_t threads) {
    if (threads == 1 || items <= grain || atomic_flag_test_and_set(&in_use)) {
        for (int64_t item = 0; item < items; item++) body(arguments, item);
        return;
    }
    if (!helpers) sem_init(&alarms, 0, 0);
    for (pthread_t thread; helpers < threads - 1 && !pthread_create(&thread, NULL, help, NULL);) helpers++;

    loop.body = body, loop.arguments = arguments, loop.items = items, loop.grain = grain;
    loop.unfinished = loop.pieces = (items + grain - 1) / grain;
    loop.unclaimed = loop.pieces;
    for (int64_t asleep = atomic_exchange(&sleepers, 0); asleep; asleep--) sem_post(&alarms);
    run_pieces();
    while (loop.unfinished) sched_yield();
    atomic_flag_clear(&in_use);
}
