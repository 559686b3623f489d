// The thread pool that runs a plan's parallel loops. It is linked into each CPU library in place of TVM's.
//
// TVM's pool gives every thread a fixed share of a loop and waits for them all, so one busy core stalls each of a
// step's hundreds of loops for a whole time slice. Here a thread starts on its own share, front to back, and then
// takes from the back of the others'; a thread that is not running holds nobody up.
//
// The runtime owns the memory and the threads (runtime/executor/cpu/threads.py). Which thread runs a task never changes a result.
// Plans from different releases may share one pool, so `Pool` and its protocol must stay as they are.

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

long syscall(long number, ...);
int sched_yield(void);

#if defined(__x86_64__)
enum { SYS_FUTEX = 202 };
static void relax(void) { __builtin_ia32_pause(); }
#else
enum { SYS_FUTEX = 98 };
static void relax(void) { __asm__ volatile("yield"); }
#endif

enum {
  FUTEX_WAIT_PRIVATE = 128,
  FUTEX_WAKE_PRIVATE = 129,
  SPINS_BEFORE_YIELD = 1 << 11,  // tens of microseconds: longer than the gap between two loops of a step
  SPINS_BEFORE_SLEEP = 1 << 14,  // under a millisecond: longer than the gap between two steps
};

typedef struct {  // TVMParallelGroupEnv
  void *sync_handle;
  int32_t num_task;
} Group;

typedef int (*Body)(int task, Group *group, void *closure);

typedef struct {
  _Alignas(64) _Atomic uint64_t span;  // unclaimed tasks: the first in the low half, one past the last in the high
} Share;

typedef struct {
  int threads;
  _Atomic int closed, sleepers;
  _Alignas(64) _Atomic uint32_t loops;  // how many have started; sleepers wait on this word
  Body body;                            // these three stay as they are while any task is unfinished
  void *closure;
  Group group;
  _Alignas(64) _Atomic int unfinished;
  _Atomic int failed;
  Share shares[];
} Pool;

static _Thread_local Pool *attached;
static _Thread_local int announced;

static int claim(Share *share, int from_front, int *task) {
  uint64_t span = atomic_load(&share->span);
  while ((uint32_t)span < span >> 32) {
    if (atomic_compare_exchange_weak(&share->span, &span, from_front ? span + 1 : span - (1ull << 32))) {
      *task = from_front ? (uint32_t)span : (span >> 32) - 1;
      return 1;
    }
  }
  return 0;
}

static void run_tasks(Pool *pool, int thread) {
  int finished = 0, task;
  for (int i = 0; i < pool->threads; i++) {
    for (; claim(&pool->shares[(thread + i) % pool->threads], i == 0, &task); finished++) {
      if (pool->body(task, &pool->group, pool->closure)) atomic_store(&pool->failed, 1);
    }
  }
  if (finished) atomic_fetch_sub(&pool->unfinished, finished);
}

static void wake(Pool *pool) {
  atomic_fetch_add(&pool->loops, 1);
  if (atomic_load(&pool->sleepers)) syscall(SYS_FUTEX, &pool->loops, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

static void spin(unsigned count) { count % SPINS_BEFORE_YIELD ? relax() : (void)sched_yield(); }

static int launch(Body body, void *closure, int unused) {
  Pool *pool = attached;
  uint64_t tasks = announced;
  if (tasks <= 1 || pool->threads == 1) return body(0, &(Group){NULL, 1}, closure);
  pool->body = body;
  pool->closure = closure;
  pool->group.num_task = tasks;
  atomic_store(&pool->unfinished, tasks);
  for (int i = 0; i < pool->threads; i++) {
    atomic_store(&pool->shares[i].span, tasks * i / pool->threads | tasks * (i + 1) / pool->threads << 32);
  }
  wake(pool);
  run_tasks(pool, 0);
  for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++) spin(spins);
  return -atomic_exchange(&pool->failed, 0);
}

// TVM does not tell its launcher how long a loop is, so each kernel says so just before.
int precast_pool_announce(int tasks) {
  announced = tasks;
  return 0;
}

typedef struct {
  int tasks;
  void (*body)(int task, void *closure);
  void *closure;
} Loop;

static int run_loop(int first, Group *group, void *closure) {
  Loop *loop = closure;
  for (int task = first; task < loop->tasks; task += group->num_task) loop->body(task, loop->closure);
  return 0;
}

// A parallel loop for the library's own C.
int precast_pool_for(int tasks, void (*body)(int task, void *closure), void *closure) {
  announced = tasks;
  return launch(run_loop, &(Loop){tasks, body, closure}, 0);
}

int precast_pool_threads(void) { return attached->threads; }

// The bytes of zeroed, 64-byte aligned memory that a pool needs.
size_t precast_pool_size(int threads) { return sizeof(Pool) + threads * sizeof(Share); }

// Make the calling thread number 0 of the pool: kernels that it calls from now on run there.
void precast_pool_attach(Pool *pool, int threads) {
  extern void *__TVMBackendParallelLaunch __attribute__((weak));
  if (&__TVMBackendParallelLaunch) __TVMBackendParallelLaunch = (void *)launch;
  pool->threads = threads;
  attached = pool;
}

// Be thread number `thread`, from 1, until the pool closes.
void precast_pool_work(Pool *pool, int thread) {
  for (;;) {
    uint32_t seen = atomic_load(&pool->loops);
    if (atomic_load(&pool->closed)) return;
    run_tasks(pool, thread);
    for (unsigned spins = 1; atomic_load(&pool->loops) == seen; spins++) {
      if (spins < SPINS_BEFORE_SLEEP) {
        spin(spins);
      } else {
        atomic_fetch_add(&pool->sleepers, 1);
        syscall(SYS_FUTEX, &pool->loops, FUTEX_WAIT_PRIVATE, seen, NULL);
        atomic_fetch_sub(&pool->sleepers, 1);
      }
    }
  }
}

void precast_pool_close(Pool *pool) {
  atomic_store(&pool->closed, 1);
  wake(pool);
}
