/* Ioctls that need a second thread or a page of their own.
 *
 *   race ROUNDS MIB   Eight threads ask at once. Prints how many won in each round.
 *   before MIB        Asks through a wrapper whose page is not resident when the call starts.
 *   during MIB        The same, and the page is dropped again while the driver works.
 *   frees MIB         Takes that much 200 times, and frees it through such a wrapper.
 *
 * The last three print the result, and keep their memory until their input ends. */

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
    while (!is_done) madvise(page, PAGE, MADV_DONTNEED), usleep(20);
    return NULL;
}

/* The driver reads a wrapper first and never writes it. A shared page keeps its contents. */
static unsigned long *wrap(unsigned long size, unsigned escape, void *parameters) {
    unsigned long *wrapper =
        mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    wrapper[0] = size << 32 | escape, wrapper[1] = (unsigned long)parameters;
    return wrapper;
}

static void finish(long result) {
    is_done = 1;
    printf("%ld\n", result);
    fflush(stdout);
    getchar();
}

static void ask_through_absent_page(int during) {
    struct request request;
    pthread_t thread;
    unsigned long *wrapper = wrap(48, 0x2b, request.outer);
    prepare_memory(&request, bytes);
    madvise(wrapper, PAGE, MADV_DONTNEED);
    if (during) pthread_create(&thread, NULL, keep_dropping, wrapper);
    long result = call(IOCTL, control, XFER_CMD, (long)wrapper);
    finish(result < 0 ? result : request.outer[10]);
}

static void free_through_absent_page(void) {
    struct request request;
    pthread_t thread;
    unsigned words[4] = {client};
    unsigned long *wrapper = wrap(16, 0x29, words);
    long failures = 0;
    pthread_create(&thread, NULL, keep_dropping, wrapper);
    for (int round = 0; round < 200; round++) {
        prepare_memory(&request, bytes);
        failures += send(&request) != 0;
        words[2] = request.outer[2];
        failures += call(IOCTL, control, XFER_CMD, (long)wrapper) || words[3];
    }
    finish(failures);
}

int main(int count, char **words) {
    bytes = atoll(words[count - 1]) * MIB;
    connect_to_first_gpu();
    pthread_barrier_init(&barrier, NULL, THREADS);
    if (strcmp(words[1], "race") == 0)
        for (int round = 0; round < atoi(words[2]); round++) race();
    else if (strcmp(words[1], "frees") == 0)
        free_through_absent_page();
    else
        ask_through_absent_page(strcmp(words[1], "during") == 0);
    return 0;
}
