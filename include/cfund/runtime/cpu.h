/* What the CPU can run, and how much of it this process may use. */
#ifndef CFUND_CPU_H
#define CFUND_CPU_H

int cfund_cpu_has_avx2(void);
int cfund_cpu_has_avx512(void);

/* The least of the CPU affinity, the cgroup quota and OMP_NUM_THREADS. */
int cfund_default_threads(void);

/* The whole CPUs that the cgroup `group`, mounted at `mount`, and its ancestors allow, rounded
 * up; CFUND_MAX_THREADS where there is no quota. */
int cfund_cgroup_cpus(const char *mount, const char *group);

#endif
