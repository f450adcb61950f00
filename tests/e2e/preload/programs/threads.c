// OpenMP's threads and plain ones use CUDA and end, some with a last call from a destructor.
#include <limits.h>
#include <pthread.h>

#include "cuda.h"
#include "state.h"

static pthread_key_t key;
static _Atomic int last_calls;

static void at_thread_exit(void *value) {
    borrow(4 << 20);
    last_calls++;
}

static void *work(void *value) {
    for (int round = 0; round < 50; round++) {
        free(malloc(1000));
        borrow(round % 10 ? 4096 : 8 << 20);
    }
    pthread_setspecific(key, &key);
    return NULL;
}

static void at_process_exit(void) { borrow(4 << 20); }

int main(void) {
    start_cuda();
    pthread_key_create(&key, at_thread_exit);
    atexit(at_process_exit);
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 << 10);
    pthread_t threads[8];
    for (int index = 0; index < 8; index++) CHECK(!pthread_create(&threads[index], &small, work, NULL));
    for (int index = 0; index < 8; index++) pthread_join(threads[index], NULL);
    printf("calls from destructors: %d\n", last_calls);
#pragma omp parallel num_threads(4)
    work(NULL);
    overdraw();
    print_state();
}
