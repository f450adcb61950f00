// A stand-in for NVML. Each of its lists has the processes in $PIDS, and the Nth holds N bytes.
#include <stdint.h>
#include <stdlib.h>

static int fill(uint32_t *count, uint64_t *list, int words) {
    char *rest = getenv("PIDS");
    uint32_t found = 0;
    for (uint64_t pid; (pid = strtoul(rest, &rest, 10)); found++) {
        if (found == *count) return 7;
        list[found * words] = pid;
        list[found * words + 1] = found + 1;
    }
    *count = found;
    return 0;
}

#define LIST(name, words) \
    int name(void *device, uint32_t *count, uint64_t *list) { return fill(count, list, words); }
#define VERSIONS(kind)                                    \
    LIST(nvmlDeviceGet##kind##RunningProcesses, 2)        \
    LIST(nvmlDeviceGet##kind##RunningProcesses_v2, 3)     \
    LIST(nvmlDeviceGet##kind##RunningProcesses_v3, 3)

VERSIONS(Compute)
VERSIONS(Graphics)
VERSIONS(MPSCompute)

int nvmlDeviceGetProcessUtilization(void *device, uint64_t *list, uint32_t *count) {
    return fill(count, list, 4);
}

struct details {
    uint32_t version, mode, count;
    uint64_t *list;
};

int nvmlDeviceGetRunningProcessDetailList(void *device, struct details *details) {
    return fill(&details->count, details->list, 4);
}

int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetHandleByIndex_v2(uint32_t index, uint64_t *device) {
    *device = 1;
    return 0;
}
