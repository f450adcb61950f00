/* For the profiler's benchmark: replaces small blocks at random, and prints the nanoseconds it took. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { LIVE = 16384, PAIRS = 30000000 };

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(void) {
    static char *volatile blocks[LIVE];
    unsigned long long state = 1;
    long long started = now();
    for (int i = 0; i < PAIRS; i++) {
        state = state * 6364136223846793005ULL + 1;
        size_t place = (state >> 33) % LIVE, length = 16 + (state >> 53);
        free(blocks[place]);
        if (!(blocks[place] = malloc(length))) return 1;
        blocks[place][0] = 1;
    }
    printf("loop: %lld\n", now() - started);
    return 0;
}
