// Under a limit of 1 GiB, eight threads ask for 600 MiB at a barrier, and a ninth for what always fits.
#include <pthread.h>

#include "cuda.h"

static pthread_barrier_t barrier;
static _Atomic int wins;

static void *compete(void *unused) {
    cuCtxSetCurrent(context);
    for (int round = 0; round < 20; round++) {
        uint64_t address;
        pthread_barrier_wait(&barrier);
        int status = cuMemAlloc_v2(&address, 600 << 20);
        wins += !status;
        pthread_barrier_wait(&barrier);
        CHECK(status ? status == 2 : !cuMemFree_v2(address));
    }
    return NULL;
}

int main(void) {
    start_cuda();
    pthread_barrier_init(&barrier, NULL, 9);
    pthread_t threads[8];
    for (int index = 0; index < 8; index++) pthread_create(&threads[index], NULL, compete, NULL);
    for (int round = 1; round <= 20; round++) {
        pthread_barrier_wait(&barrier);
        borrow(200 << 20);
        pthread_barrier_wait(&barrier);
        CHECK(wins == round);
    }
    for (int index = 0; index < 8; index++) pthread_join(threads[index], NULL);
    overdraw();
}
