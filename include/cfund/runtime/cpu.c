#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* sched_getaffinity */
#endif

#include "cfund/runtime/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cfund/runtime/sizes.h"

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <sched.h>
#include <unistd.h>
#endif

#if defined(CFUND_X86)
enum { EAX, EBX, ECX, EDX };

#if defined(_MSC_VER)
static unsigned cpuid(int leaf, int which) {
    int registers[4];
    __cpuidex(registers, leaf, 0);
    return (unsigned)registers[which];
}
static unsigned saved_state(void) { return (unsigned)_xgetbv(0); }
#else
static unsigned cpuid(int leaf, int which) {
    unsigned r[4];
    __asm__("cpuid" : "=a"(r[EAX]), "=b"(r[EBX]), "=c"(r[ECX]), "=d"(r[EDX]) : "a"(leaf), "c"(0));
    return r[which];
}
static unsigned saved_state(void) {
    unsigned low, high;
    __asm__ __volatile__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* The CPU must have the instructions, and the system must save their registers. */
int cfund_cpu_has_avx2(void) {
    const unsigned fma = 1u << 12, osxsave = 1u << 27, avx = 1u << 28, avx2 = 1u << 5;
    return cpuid(0, EAX) >= 7 && has_all(cpuid(1, ECX), fma | osxsave | avx) &&
           has_all(saved_state(), 0x06) && has_all(cpuid(7, EBX), avx2);
}

/* macOS reports the AVX-512 state only after its first use, so it stops at AVX2. */
int cfund_cpu_has_avx512(void) {
    const unsigned foundation = 1u << 16, dq = 1u << 17, vl = 1u << 31;
    return cfund_cpu_has_avx2() && has_all(saved_state(), 0xe6) &&
           has_all(cpuid(7, EBX), foundation | dq | vl);
}
#else
int cfund_cpu_has_avx2(void) { return 0; }
int cfund_cpu_has_avx512(void) { return 0; }
#endif

enum { PATH_LENGTH = 1024 };

/* Reads up to two integers from a file, and returns how many there were. */
static int read_integers(const char *folder, const char *name, long *first, long *second) {
    char path[PATH_LENGTH + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    const int count = fscanf(file, "%ld %ld", first, second);
    fclose(file);
    return count;
}

int cfund_cgroup_cpus(const char *mount, const char *group) {
    char folder[PATH_LENGTH];
    ptrdiff_t cpus = CFUND_MAX_THREADS;
    snprintf(folder, sizeof folder, "%s%s", mount, group);
    for (;;) {
        long quota = 0, period = 0, unused;
        if (read_integers(folder, "cpu.max", &quota, &period) != 2) { /* then version 1 */
            read_integers(folder, "cpu.cfs_quota_us", &quota, &unused);
            read_integers(folder, "cpu.cfs_period_us", &period, &unused);
        }
        if (quota > 0 && period > 0) cpus = least(cpus, ceil_div(quota, period));
        char *parent_end = strrchr(folder, '/');
        if (!parent_end || strlen(folder) <= strlen(mount)) return (int)cpus;
        *parent_end = '\0';
    }
}

static ptrdiff_t allowed_cpus(void) {
#if defined(_WIN32)
    DWORD_PTR process, system;
    int count = 0;
    if (!GetProcessAffinityMask(GetCurrentProcess(), &process, &system)) return 1;
    for (; process; process &= process - 1) count++;
    return count;
#elif defined(__linux__)
    cpu_set_t set;
    ptrdiff_t cpus =
        sched_getaffinity(0, sizeof set, &set) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&set);
    char line[PATH_LENGTH], group[PATH_LENGTH];
    FILE *groups = fopen("/proc/self/cgroup", "r");
    if (!groups) return cpus;
    while (fgets(line, sizeof line, groups)) {
        if (sscanf(line, "0::%1023[^\n]", group) == 1)
            cpus = least(cpus, cfund_cgroup_cpus("/sys/fs/cgroup", group));
        else if ((strstr(line, ":cpu,") || strstr(line, "cpu:")) &&
                 sscanf(line, "%*d:%*[^:]:%1023[^\n]", group) == 1)
            cpus = least(cpus, cfund_cgroup_cpus("/sys/fs/cgroup/cpu", group));
    }
    fclose(groups);
    return cpus;
#else
    return sysconf(_SC_NPROCESSORS_ONLN);
#endif
}

int cfund_default_threads(void) {
    const char *setting = getenv("OMP_NUM_THREADS");
    const long asked = setting ? strtol(setting, NULL, 10) : 0; /* "4,2" means 4 at the top level */
    return (int)most(
        1, least(allowed_cpus(), asked > 0 ? least(asked, CFUND_MAX_THREADS) : CFUND_MAX_THREADS));
}
