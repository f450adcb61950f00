/* Ioctls that need a second thread or a page of their own.
 *
 *   race ROUNDS MIB   Eight threads ask at once. Prints how many won in each round.
 *   before MIB        Asks through a wrapper whose page is not resident when the call starts.
 *   during MIB        The same, and the page is dropped again while the driver works.
 *
 * The last two print the result, and keep their memory until their input ends. */

#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "rm.h"

enum { THREADS = 8, PAGE = 4096 };

static unsigned long long bytes;
static pthread_barrier_t barrier;
static _Atomic int is_done;

static void *ask(void *unused) {
    (void)unused;
    struct request request;
    prepare_memory(&request, bytes);
    pthread_barrier_wait(&barrier);
    long result = send(&request);
    if (result != 0 && result != -12) exit(1);
    pthread_barrier_wait(&barrier);
    if (result == 0 && release(request.inner, request.outer[2])) exit(1);
    return result == 0 ? &barrier : NULL;
}

static void race(void) {
    pthread_t threads[THREADS];
    int winners = 0;
    for (int at = 0; at < THREADS; at++) pthread_create(&threads[at], NULL, ask, NULL);
    for (int at = 0; at < THREADS; at++) {
        void *has_won;
        pthread_join(threads[at], &has_won);
        winners += has_won != NULL;
    }
    printf("%d", winners);
}

static void *keep_dropping(void *page) {
    while (!is_done) madvise(page, PAGE, MADV_DONTNEED), usleep(1000);
    return NULL;
}

/* The driver reads the wrapper first and never writes it. A shared page keeps its contents. */
static void ask_through_absent_page(int during) {
    struct request request;
    pthread_t thread;
    unsigned long *wrapper =
        mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    prepare_memory(&request, bytes);
    wrapper[0] = 48ul << 32 | 0x2b, wrapper[1] = (unsigned long)request.outer;
    madvise(wrapper, PAGE, MADV_DONTNEED);
    if (during) pthread_create(&thread, NULL, keep_dropping, wrapper);
    long result = call(IOCTL, control, XFER_CMD, (long)wrapper);
    is_done = 1;
    printf("%ld\n", result < 0 ? result : request.outer[10]);
    fflush(stdout);
    getchar();
}

int main(int count, char **words) {
    bytes = atoll(words[count - 1]) * MIB;
    connect_to_first_gpu();
    pthread_barrier_init(&barrier, NULL, THREADS);
    if (strcmp(words[1], "race") == 0)
        for (int round = 0; round < atoi(words[2]); round++) race();
    else
        ask_through_absent_page(strcmp(words[1], "during") == 0);
    return 0;
}
