/* What the CPU can run, and how much of it this process may use. */
#ifndef CFUND_CPU_H
#define CFUND_CPU_H

int cfund_cpu_has_avx2(void);
int cfund_cpu_has_avx512(void);

/* Whether it can start two vector additions and two multiply-adds in the same cycle. */
int cfund_cpu_has_spare_adders(void);

/* The time of a dot of bfloat16 pairs, in float32 multiply-adds; 0 if there is none. */
int cfund_cpu_dot_time(void);

typedef struct {
    unsigned long mask[128 / sizeof(unsigned long)]; /* Linux: a cpu_set_t; empty if unknown */
    int spans_groups;                                /* Windows: every CPU of several groups */
} cfund_cpu_set;

/* Finds the CPUs that this process may run on, and returns their number. */
int cfund_allowed_cpus(cfund_cpu_set *set);

/* The whole CPUs that a process's cgroups and their ancestors allow, rounded up; CFUND_MAX_THREADS
 * where there is no quota. `process` is its folder in /proc. */
int cfund_cgroup_cpus(const char *process);

/* The least of the allowed CPUs, the cgroup quota and OMP_NUM_THREADS. */
int cfund_default_threads(void);

#endif
