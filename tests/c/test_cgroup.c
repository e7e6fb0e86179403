/* CPU quotas, on a mock of the cgroup file system in the working folder. */
#include <sys/stat.h>

#include "cfund/runtime/cpu.h"
#include "check.h"

#if defined(_WIN32)
#include <direct.h>
#define mkdir(path, mode) _mkdir(path)
#endif

static void write_file(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int cpus_of(const char *groups, const char *mounts) {
    write_file("self/cgroup", groups);
    write_file("self/mountinfo", mounts);
    return cfund_cgroup_cpus("self");
}

static void check_version_2(void) {
    const char *mounts = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                         "30 22 0:26 / v2 rw shared:4 - cgroup2 cgroup2 rw\n";
    mkdir("v2", 0700), mkdir("v2/pod", 0700), mkdir("v2/pod/job", 0700);
    write_file("v2/cpu.max", "max 100000\n");
    write_file("v2/pod/cpu.max", "250000 100000\n");
    write_file("v2/pod/job/cpu.max", "800000 100000\n");
    CHECK(cpus_of("0::/\n", mounts) == CFUND_MAX_THREADS);
    CHECK(cpus_of("0::/pod/job\n", mounts) == 3);
}

/* In a container, the mount is the folder of the container's own group. */
static void check_version_1(void) {
    const char *mounts = "31 22 0:27 /docker/a v1/job rw - cgroup cgroup rw,cpuset\n"
                         "32 22 0:28 /docker/a v1 rw - cgroup cgroup rw,cpu,cpuacct\n";
    mkdir("v1", 0700), mkdir("v1/job", 0700);
    write_file("v1/cpu.cfs_quota_us", "400000\n");
    write_file("v1/cpu.cfs_period_us", "100000\n");
    write_file("v1/job/cpu.cfs_quota_us", "50000\n");
    write_file("v1/job/cpu.cfs_period_us", "100000\n");
    CHECK(cpus_of("5:cpuset:/docker/a/job\n4:cpu,cpuacct:/docker/a\n", mounts) == 4);
    CHECK(cpus_of("4:cpuacct,cpu:/docker/a/job\n", mounts) == 1);
    CHECK(cpus_of("4:cpu:/elsewhere\n", mounts) == 4);
    write_file("v1/cpu.cfs_quota_us", "-1\n");
    CHECK(cpus_of("4:cpu,cpuacct:/docker/a\n", mounts) == CFUND_MAX_THREADS);
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    (void)context, (void)dtype;
    mkdir("self", 0700);
    check_version_2();
    check_version_1();
    CHECK(cfund_cgroup_cpus("absent") == CFUND_MAX_THREADS);
}
