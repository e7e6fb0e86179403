/* The operating system's threads, under one set of names. Only the pool includes this. */
#ifndef CFUND_THREADS_H
#define CFUND_THREADS_H

#include "cfund/runtime/cpu.h"

/* Kernels keep tiles on the stack, and some systems give a thread only 128 KB unless asked. */
#define WORKER_STACK_BYTES (2 << 20)

static void worker_main(void *worker);

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef HANDLE os_thread;
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE changed;
} os_monitor;

static DWORD WINAPI thread_entry(void *worker) {
    worker_main(worker);
    return 0;
}
/* Before Windows 11, a process's threads all start in one group of at most 64 CPUs. This fills
 * the groups in turn, from that of the calling thread. */
static void assign_group(HANDLE thread, int index) {
    const WORD groups = GetActiveProcessorGroupCount();
    GROUP_AFFINITY caller;
    if (!GetThreadGroupAffinity(GetCurrentThread(), &caller)) return;
    WORD group = caller.Group;
    DWORD cpus;
    for (; (cpus = GetActiveProcessorCount(group)) > 0 && (DWORD)index >= cpus; index -= (int)cpus)
        group = (WORD)((group + 1) % groups);
    const GROUP_AFFINITY all = {cpus < 64 ? ((KAFFINITY)1 << cpus) - 1 : ~(KAFFINITY)0, group, {0}};
    SetThreadGroupAffinity(thread, &all, NULL);
}
static int thread_start(os_thread *thread, void *worker, const cfund_cpu_set *cpus, int index) {
    *thread = CreateThread(NULL, WORKER_STACK_BYTES, thread_entry, worker,
                           STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (*thread && cpus->spans_groups) assign_group(*thread, index);
    return *thread != NULL;
}
static void thread_join(os_thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}
static void thread_yield(void) { SwitchToThread(); }
static void on_fork(void (*in_child)(void)) { (void)in_child; }

static void monitor_init(os_monitor *m) {
    InitializeSRWLock(&m->lock);
    InitializeConditionVariable(&m->changed);
}
static void monitor_destroy(os_monitor *m) { (void)m; }
static void monitor_enter(os_monitor *m) { AcquireSRWLockExclusive(&m->lock); }
static void monitor_leave(os_monitor *m) { ReleaseSRWLockExclusive(&m->lock); }
static void monitor_wait(os_monitor *m) {
    SleepConditionVariableSRW(&m->changed, &m->lock, INFINITE, 0);
}
static void monitor_wake(os_monitor *m) { WakeConditionVariable(&m->changed); }

static double seconds_now(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}
static double rough_seconds_now(void) { return 1e-3 * (double)GetTickCount64(); }

#else
#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef pthread_t os_thread;
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
} os_monitor;

static void *thread_entry(void *worker) {
    worker_main(worker);
    return NULL;
}
static int thread_start(os_thread *thread, void *worker, const cfund_cpu_set *cpus, int index) {
    pthread_attr_t options;
    (void)cpus, (void)index;
    if (pthread_attr_init(&options) != 0) return 0;
    pthread_attr_setstacksize(&options, WORKER_STACK_BYTES);
    const int started = pthread_create(thread, &options, thread_entry, worker) == 0;
    pthread_attr_destroy(&options);
#if defined(__linux__) && !defined(__ANDROID__)
    /* If none of them is allowed any more, this fails, and the thread keeps what it inherited. */
    if (started) pthread_setaffinity_np(*thread, sizeof cpus->mask, (const cpu_set_t *)cpus->mask);
#endif
    return started;
}
static void thread_join(os_thread thread) { pthread_join(thread, NULL); }
static void thread_yield(void) { sched_yield(); }
static void on_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

static void monitor_init(os_monitor *m) {
    pthread_mutex_init(&m->lock, NULL);
    pthread_cond_init(&m->changed, NULL);
}
static void monitor_destroy(os_monitor *m) {
    pthread_cond_destroy(&m->changed);
    pthread_mutex_destroy(&m->lock);
}
static void monitor_enter(os_monitor *m) { pthread_mutex_lock(&m->lock); }
static void monitor_leave(os_monitor *m) { pthread_mutex_unlock(&m->lock); }
static void monitor_wait(os_monitor *m) { pthread_cond_wait(&m->changed, &m->lock); }
static void monitor_wake(os_monitor *m) { pthread_cond_signal(&m->changed); }

static double seconds_on(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
static double seconds_now(void) { return seconds_on(CLOCK_MONOTONIC); }

/* To within milliseconds, but several times quicker to read. */
static double rough_seconds_now(void) {
#if defined(CLOCK_MONOTONIC_COARSE)
    return seconds_on(CLOCK_MONOTONIC_COARSE);
#else
    return seconds_now();
#endif
}
#endif

#endif
