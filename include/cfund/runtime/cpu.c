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
static unsigned cpuid_at(int leaf, int subleaf, int which) {
    int registers[4];
    __cpuidex(registers, leaf, subleaf);
    return (unsigned)registers[which];
}
static unsigned saved_state(void) { return (unsigned)_xgetbv(0); }
#else
static unsigned cpuid_at(int leaf, int subleaf, int which) {
    unsigned r[4];
    __asm__("cpuid"
            : "=a"(r[EAX]), "=b"(r[EBX]), "=c"(r[ECX]), "=d"(r[EDX])
            : "a"(leaf), "c"(subleaf));
    return r[which];
}
static unsigned saved_state(void) {
    unsigned low, high;
    __asm__ __volatile__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

static unsigned cpuid(int leaf, int which) { return cpuid_at(leaf, 0, which); }
static int is_amd(void) { return cpuid(0, EBX) == 0x68747541; } /* "Auth" of "AuthenticAMD" */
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

/* AMD's can from Zen 5 on, which is family 26. Others have not been measured. */
int cfund_cpu_has_spare_adders(void) {
    const unsigned signature = cpuid(1, EAX);
    return is_amd() && (signature >> 8 & 15) + (signature >> 20 & 255) >= 26;
}

/* Intel's have not been measured, and are taken to gain only by the smaller weights. */
int cfund_cpu_dot_time(void) {
    const unsigned bf16 = 1u << 5;
    if (!cfund_cpu_has_avx512() || cpuid(7, EAX) < 1 || !has_all(cpuid_at(7, 1, EAX), bf16))
        return 0;
    return is_amd() ? 1 : 2;
}
#else
#if defined(CFUND_BFLOAT16)
#include <sys/auxv.h>
int cfund_cpu_dot_time(void) { return getauxval(AT_HWCAP2) >> 14 & 1; /* HWCAP2_BF16 */ }
#else
int cfund_cpu_dot_time(void) { return 0; }
#endif
int cfund_cpu_has_spare_adders(void) { return 0; }
int cfund_cpu_has_avx2(void) { return 0; }
int cfund_cpu_has_avx512(void) { return 0; }
#endif

/* ---- The CPUs that a process may run on ---- */

#if defined(_WIN32)
int cfund_allowed_cpus(cfund_cpu_set *set) {
    DWORD_PTR process, system;
    int count = 0;
    memset(set, 0, sizeof *set);
    if (!GetProcessAffinityMask(GetCurrentProcess(), &process, &system)) return 1;
    /* The masks cover one group, or are both 0. They differ only if the process was confined. */
    set->spans_groups = process == system && GetActiveProcessorGroupCount() > 1;
    if (set->spans_groups) return (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    for (; process; process &= process - 1) count++;
    return count;
}
#elif defined(__linux__)
/* These are NULL unless the process has loaded OpenMP, as PyTorch does. */
extern int omp_get_proc_bind(void) __attribute__((weak));
extern int omp_get_num_places(void) __attribute__((weak));
extern int omp_get_place_num_procs(int place) __attribute__((weak));
extern void omp_get_place_proc_ids(int place, int *ids) __attribute__((weak));

/* Under OMP_PROC_BIND, OpenMP binds the main thread to one of its places as soon as it loads.
 * Together they are what the process had before. */
static void add_openmp_places(cpu_set_t *cpus) {
    int ids[CPU_SETSIZE];
    if (!omp_get_num_places || !omp_get_proc_bind()) return;
    for (int place = 0; place < omp_get_num_places(); place++) {
        const int count = omp_get_place_num_procs(place);
        if (count > CPU_SETSIZE) continue;
        omp_get_place_proc_ids(place, ids);
        for (int i = 0; i < count; i++) CPU_SET(ids[i], cpus);
    }
}

int cfund_allowed_cpus(cfund_cpu_set *set) {
    cpu_set_t cpus;
    memset(set, 0, sizeof *set);
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) return (int)sysconf(_SC_NPROCESSORS_ONLN);
    add_openmp_places(&cpus);
    memcpy(set->mask, &cpus, (size_t)least(sizeof cpus, sizeof set->mask));
    return CPU_COUNT(&cpus);
}
#else
int cfund_allowed_cpus(cfund_cpu_set *set) {
    memset(set, 0, sizeof *set);
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}
#endif

/* ---- The time that it may take on them ---- */

enum { PATH_LENGTH = 1024, LINE_LENGTH = 4 * PATH_LENGTH };

static FILE *open_in(const char *folder, const char *name) {
    char path[2 * PATH_LENGTH + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "r");
}

/* Reads up to two integers from a file, and returns how many there were. */
static int read_integers(const char *folder, const char *name, long *first, long *second) {
    FILE *file = open_in(folder, name);
    if (!file) return 0;
    const int count = fscanf(file, "%ld %ld", first, second);
    fclose(file);
    return count;
}

/* The least quota from a group's folder up to the mount. */
static ptrdiff_t quota_below(const char *mount, const char *group) {
    char folder[2 * PATH_LENGTH];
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
        if (!parent_end || strlen(folder) <= strlen(mount)) return cpus;
        *parent_end = '\0';
    }
}

static int lists_cpu(const char *names) {
    char between_commas[PATH_LENGTH + 2];
    snprintf(between_commas, sizeof between_commas, ",%s,", names);
    return strstr(between_commas, ",cpu,") != NULL;
}

/* A mount shows the tree of groups from its `root` down, which in a container is seldom the top. */
static ptrdiff_t group_quota(const char *process, const char *file_system, const char *group) {
    char line[LINE_LENGTH], root[PATH_LENGTH], mount[PATH_LENGTH], type[16], options[PATH_LENGTH];
    ptrdiff_t cpus = CFUND_MAX_THREADS;
    FILE *mounts = open_in(process, "mountinfo");
    if (!mounts) return cpus;
    while (fgets(line, sizeof line, mounts)) {
        const char *tail = strstr(line, " - ");
        if (!tail || sscanf(line, "%*s %*s %*s %1023s %1023s", root, mount) != 2 ||
            sscanf(tail, " - %15s %*s %1023s", type, options) != 2 ||
            strcmp(type, file_system) != 0 || (strcmp(type, "cgroup") == 0 && !lists_cpu(options)))
            continue;
        const size_t length = strcmp(root, "/") == 0 ? 0 : strlen(root);
        const int is_below = strncmp(group, root, length) == 0 && group[length] == '/';
        cpus = least(cpus, quota_below(mount, is_below ? group + length : ""));
    }
    fclose(mounts);
    return cpus;
}

int cfund_cgroup_cpus(const char *process) {
    char line[LINE_LENGTH], controllers[PATH_LENGTH], group[PATH_LENGTH];
    ptrdiff_t cpus = CFUND_MAX_THREADS;
    FILE *groups = open_in(process, "cgroup");
    if (!groups) return (int)cpus;
    while (fgets(line, sizeof line, groups)) {
        if (sscanf(line, "0::%1023[^\n]", group) == 1)
            cpus = least(cpus, group_quota(process, "cgroup2", group));
        else if (sscanf(line, "%*d:%1023[^:]:%1023[^\n]", controllers, group) == 2 &&
                 lists_cpu(controllers))
            cpus = least(cpus, group_quota(process, "cgroup", group));
    }
    fclose(groups);
    return (int)cpus;
}

int cfund_default_threads(void) {
    cfund_cpu_set set;
    const char *setting = getenv("OMP_NUM_THREADS");
    const long asked = setting ? strtol(setting, NULL, 10) : 0; /* "4,2" means 4 at the top level */
    const ptrdiff_t cpus = least(cfund_allowed_cpus(&set), cfund_cgroup_cpus("/proc/self"));
    return (int)most(1, asked > 0 ? least(asked, cpus) : cpus);
}
