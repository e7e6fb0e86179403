#include "cfund/runtime/caches.h"

#include <stdio.h>

ptrdiff_t cfund_detect_l2_bytes(void) {
    long kilobytes = 0;
#if defined(__linux__)
    FILE *file = fopen("/sys/devices/system/cpu/cpu0/cache/index2/size", "r");
    if (file && fscanf(file, "%ld", &kilobytes) != 1) kilobytes = 0;
    if (file) fclose(file);
#endif
    /* A larger one is shared by several cores, and budgets for a smaller one starve the tile. */
    return kilobytes > 0 ? most(least(kilobytes << 10, 2 * L2_BYTES), L2_BYTES / 2) : L2_BYTES;
}
