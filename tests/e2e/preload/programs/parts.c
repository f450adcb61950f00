// The libraries that loader.c works with. A macro chooses which one this is.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef int allocator(uint64_t *, uint64_t);
allocator cuMemAlloc_v2;

#if defined DRIVER  // An old one, with few functions.
static uint64_t next_address;
int cuInit(unsigned flags) { return 0; }
int cuGetErrorName(int code, const char **name) { return 1; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, 7, 16), 0; }
int cuMemAlloc_v2(uint64_t *address, uint64_t bytes) { return *address = next_address += 1ull << 32, 0; }
int cuMemFree_v2(uint64_t address) { return 0; }
int cuGetProcAddress(const char *name, void **found, int version, uint64_t flags) {
    *found = strcmp(name, "cuMemAlloc") ? (void *)cuGetProcAddress : (void *)cuMemAlloc_v2;
    return 0;
}

#elif defined BACK_END
int cudnnX(void) { return 42; }

#elif defined DISPATCHER  // It finds its back end by its own $ORIGIN.
int cudnnX(void) {
    int (*real)(void) = dlsym(dlopen("libback.so", RTLD_LAZY), "cudnnX");
    return real == cudnnX ? -1 : real();
}

#elif defined PLUGIN  // It is linked with the driver.
int cuPluginOwn(void) { return 7; }
void *look_up(void *handle, const char *name) {
    void *volatile found = dlsym(handle, name);  // Not a tail call: the caller must be this library.
    return found;
}
int linked(uint64_t *address, uint64_t bytes) { return cuMemAlloc_v2(address, bytes); }

#elif defined INTERPOSER  // Another preload.
int getppid(void) {
    void *first = dlsym(RTLD_NEXT, "getppid"), *second = dlsym(RTLD_NEXT, "getppid");
    Dl_info place;
    return first == second && dladdr(first, &place) && !strstr(place.dli_fname, "interposer");
}
int cuMemAlloc_v2(uint64_t *address, uint64_t bytes) {
    allocator *next = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    if (!next) next = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemAlloc_v2");
    printf("through the interposer\n");
    return next(address, bytes);
}
#endif
