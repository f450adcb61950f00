// The few of the driver's functions that these programs are linked with.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(uint64_t *, uint64_t), cuMemFree_v2(uint64_t);

#define CHECK(holds) ((holds) ? (void)0 : (printf("not so: %s\n", #holds), exit(1)))

static void *context;

static void start_cuda(void) {
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
}

static void borrow(uint64_t bytes) {
    uint64_t address;
    CHECK(!cuCtxSetCurrent(context) && !cuMemAlloc_v2(&address, bytes) && !cuMemFree_v2(address));
}

static void overdraw(void) {
    uint64_t address;
    printf("2 GiB: %d\n", cuMemAlloc_v2(&address, 2ull << 30));
}
