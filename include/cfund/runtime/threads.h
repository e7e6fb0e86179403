/* The operating system's threads, under one set of names. Only the pool includes this. */
#ifndef CFUND_THREADS_H
#define CFUND_THREADS_H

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
static int thread_start(os_thread *thread, void *worker) {
    *thread = CreateThread(NULL, 0, thread_entry, worker, 0, NULL);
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
static void monitor_wake_all(os_monitor *m) { WakeAllConditionVariable(&m->changed); }

static double seconds_now(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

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
static int thread_start(os_thread *thread, void *worker) {
    return pthread_create(thread, NULL, thread_entry, worker) == 0;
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
static void monitor_wake_all(os_monitor *m) { pthread_cond_broadcast(&m->changed); }

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
#endif

#endif
