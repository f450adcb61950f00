/* With -DPLUGIN, a library that takes blocks of 256 MiB through libcuda until it fails, and prints
 * how many it got and whether it can use one again. Without, a program that opens it RTLD_DEEPBIND. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#ifdef PLUGIN
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *);

__attribute__((constructor)) static void fill(void) {
    void *context, *block, *last = NULL;
    int blocks = 0;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return;
    for (; cuMemAlloc_v2(&block, 256 << 20) == 0; blocks++) last = block;
    printf("%d %d\n", blocks, cuMemFree_v2(last) || cuMemAlloc_v2(&block, 256 << 20));
}
#else
int main(int count, char **words) {
    return count != 2 || !dlopen(words[1], RTLD_NOW | RTLD_DEEPBIND);
}
#endif
