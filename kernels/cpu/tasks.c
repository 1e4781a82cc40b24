// Sharing a kernel's tasks among threads.
//
// As in Triton, a parallel kernel is written for one task, whose index is its first argument. The calling thread is the
// leader. It divides the tasks into contiguous shares, so that each thread reads memory sequentially, and a thread that
// has finished its own share steals tasks from the others. The leader waits only for tasks that have begun, so a worker
// that is asleep or descheduled delays nobody.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#define MAX_ARGUMENTS 16
#define MAX_THREADS 256
#define SPIN_NANOSECONDS 100000  // an idle worker sleeps after this, which frees its core for a descheduled leader
#define TURN_NANOSECONDS 200000  // a busy worker offers its core to other processes this often

// Every kernel takes only pointers and int64s, which all our platforms pass in the same way, and ignores extra ones.
typedef void (*Kernel)(i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64);

typedef struct {
    Kernel kernel;
    i64 arguments[MAX_ARGUMENTS];
} Call;

INLINE void run_task(const Call *call, i64 task) {
    const i64 *a = call->arguments;
    call->kernel(task, a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14],
                 a[15]);
}

typedef struct {
    _Alignas(128) _Atomic uint64_t tasks;  // the next task in the low half, and the end of the share in the high half
    _Alignas(128) atomic_bool is_asleep;   // whether the worker that owns the share is asleep
    pthread_mutex_t mutex;
    pthread_cond_t alarm;
} Share;

static struct {
    Share shares[MAX_THREADS];  // the first is the leader's
    _Alignas(128) Call call;
    atomic_int shares_in_use;
    _Alignas(128) _Atomic i64 unfinished;
    _Alignas(128) atomic_bool has_leader;
    int workers;
} pool;

static _Thread_local int team_size = 1;  // how many threads this thread may use, including itself

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

INLINE int holds_a_task(uint64_t tasks) { return (uint32_t)tasks < tasks >> 32; }

// Returns the share's next task, or -1 if it has none. `pool.call` cannot change until that task is reported finished.
static i64 take_task(Share *share) {
    uint64_t tasks = atomic_load(&share->tasks);
    while (holds_a_task(tasks))
        if (atomic_compare_exchange_weak(&share->tasks, &tasks, tasks + 1)) return (uint32_t)tasks;
    return -1;
}

// Runs tasks, starting with the share `own`, until none are left or `deadline` has passed. A deadline of 0 means none.
static void run_free_tasks(int own, i64 deadline) {
    i64 finished = 0, task;
    int shares = atomic_load(&pool.shares_in_use), is_late = 0;
    for (int step = 0; step < shares && !is_late; step++)
        while (!is_late && (task = take_task(&pool.shares[(own + step) % shares])) >= 0) {
            run_task(&pool.call, task);
            finished++;
            is_late = deadline && nanoseconds() > deadline;
        }
    if (finished) atomic_fetch_sub(&pool.unfinished, finished);
}

static void sleep_until_woken(Share *share) {
    pthread_mutex_lock(&share->mutex);
    atomic_store(&share->is_asleep, 1);
    while (atomic_load(&share->is_asleep)) pthread_cond_wait(&share->alarm, &share->mutex);
    pthread_mutex_unlock(&share->mutex);
}

// Wakes the share's worker. One that is just falling asleep is left alone, and the next kernel wakes it.
static void wake(Share *share) {
    if (!atomic_load(&share->is_asleep) || pthread_mutex_trylock(&share->mutex)) return;
    atomic_store(&share->is_asleep, 0);
    pthread_mutex_unlock(&share->mutex);
    pthread_cond_signal(&share->alarm);
}

// A worker that has to share its core gives it up between tasks. Otherwise the system would take the core away in the
// middle of a task, and the leader would have to wait for a whole time slice.
static void *run_worker(void *own_share) {
    Share *share = own_share;
    i64 idle_since = nanoseconds(), turn_ends = idle_since;
    for (;;) {
        i64 now = nanoseconds();
        if (now > turn_ends) {
            sched_yield();
            turn_ends = nanoseconds() + TURN_NANOSECONDS;
        } else if (holds_a_task(atomic_load(&share->tasks))) {
            run_free_tasks(share - pool.shares, turn_ends);
            idle_since = nanoseconds();
        } else if (now > idle_since + SPIN_NANOSECONDS) {
            sleep_until_woken(share);
            idle_since = nanoseconds();
        }
    }
    return NULL;
}

// A forked process has none of its parent's threads.
static void forget_workers(void) { memset(&pool, 0, sizeof pool); }

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

// Starts any workers that are missing, as far as the system allows, and returns the size of the team.
static int start_workers(int threads) {
    while (pool.workers + 1 < MIN(threads, MAX_THREADS)) {
        Share *share = &pool.shares[pool.workers + 1];
        pthread_mutex_init(&share->mutex, NULL);
        pthread_cond_init(&share->alarm, NULL);
        pthread_t thread;
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, 8 << 20);  // tasks keep their tiles on the stack
        int failed = pthread_create(&thread, &attributes, run_worker, share);
        pthread_attr_destroy(&attributes);
        if (failed) break;
        pool.workers++;
    }
    return MIN(threads, pool.workers + 1);
}

// Runs `call` once for each task from 0 to count - 1, and returns when all have finished.
void for_tasks(i64 count, const Call *call) {
    if (count < 2 || team_size < 2 || atomic_exchange(&pool.has_leader, 1)) {  // another engine may be the leader
        for (i64 task = 0; task < count; task++) run_task(call, task);
        return;
    }
    int shares = start_workers(MIN(team_size, count));
    pool.call = *call;
    atomic_store_explicit(&pool.shares_in_use, shares, memory_order_relaxed);
    atomic_store_explicit(&pool.unfinished, count, memory_order_relaxed);
    for (int index = 0; index < shares; index++) {
        uint64_t begin = count * index / shares, end = count * (index + 1) / shares;
        atomic_store_explicit(&pool.shares[index].tasks, end << 32 | begin, memory_order_release);
        wake(&pool.shares[index]);
    }
    run_free_tasks(0, 0);
    for (i64 spins = 1; atomic_load(&pool.unfinished); spins++)
        if (spins % 65536 == 0) sched_yield();  // the worker may be waiting for this very core
    atomic_store_explicit(&pool.has_leader, 0, memory_order_release);
}

// Calls for_tasks from C. The call that never runs makes the compiler check the arguments, which then become int64s.
#pragma GCC diagnostic ignored "-Wint-conversion"
#define FOR_TASKS(count, kernel, ...) \
    (0 ? kernel(0, __VA_ARGS__) : for_tasks(count, &(Call){(Kernel)kernel, {__VA_ARGS__}}))

// Makes each call once, with up to `threads` threads. Python enters the kernels only here.
void run_calls(const Call *const *calls, int count, int threads) {
    team_size = threads;
    for (int index = 0; index < count; index++) {
        const i64 *a = calls[index]->arguments;
        calls[index]->kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13],
                             a[14], a[15], 0);
    }
}
