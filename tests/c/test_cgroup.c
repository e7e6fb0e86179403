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

void run_tests(cfund_context *context, cfund_dtype dtype) {
    (void)context, (void)dtype;
    mkdir("v2", 0700), mkdir("v2/pod", 0700), mkdir("v2/pod/job", 0700), mkdir("v1", 0700);
    write_file("v2/cpu.max", "max 100000\n");
    write_file("v2/pod/cpu.max", "250000 100000\n");
    write_file("v2/pod/job/cpu.max", "800000 100000\n");
    CHECK(cfund_cgroup_cpus("v2", "/") == CFUND_MAX_THREADS);
    CHECK(cfund_cgroup_cpus("v2", "/pod/job") == 3);

    /* In a container the group's own folder is often the mount itself. */
    write_file("v1/cpu.cfs_quota_us", "50000\n");
    write_file("v1/cpu.cfs_period_us", "100000\n");
    CHECK(cfund_cgroup_cpus("v1", "/docker/absent") == 1);
    write_file("v1/cpu.cfs_quota_us", "-1\n");
    CHECK(cfund_cgroup_cpus("v1", "/") == CFUND_MAX_THREADS);
}
