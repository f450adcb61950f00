/* What the C programs of these tests share. Each runs the case that its first argument names. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096L
#define MIB (1L << 20)
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CHECK(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: not so: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno), _exit(1)))

struct test {
    const char *name;
    void (*body)(void);
};

#define CASE(body) {#body, body}
#define MAIN(...) \
    int main(int count, char **words) { \
        const struct test tests[] = {__VA_ARGS__}; \
        for (size_t i = 0; count > 1 && i < COUNT(tests); i++) \
            if (strcmp(tests[i].name, words[1]) == 0) return tests[i].body(), 0; \
        CHECK(!"a case of that name"); \
    }

static inline char *map(size_t length) {
    char *memory = mmap(NULL, length, READ_WRITE, PRIVATE, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline pthread_t start(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, argument) == 0);
    return thread;
}

static inline void expect_success(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static inline long number_from(const char *variable) {
    CHECK(getenv(variable));
    return atol(getenv(variable));
}

static inline double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Polls for a minute at most. */
#define WAIT_UNTIL(condition) \
    for (int tries = 0; !(condition); tries++) CHECK(tries < 60000 && usleep(1000) == 0)

/* One page that a second thread unmaps while the first maps the same address again. */
struct race {
    char *page;
    sem_t go, going;
    atomic_long begun, ended;
};

static inline void *unmap_when_told(void *argument) {
    for (struct race *race = argument;; race->ended++) {
        sem_wait(&race->go);
        sem_post(&race->going);
        CHECK(munmap(race->page, PAGE) == 0);
    }
    return NULL;
}

static inline void start_race(struct race *race) {
    /* Far from where the kernel puts mappings, so that nothing else takes the address meanwhile. */
    static atomic_long next = 0x100000000000;
    race->page = mmap((void *)atomic_fetch_add(&next, MIB), PAGE, READ_WRITE, PRIVATE | MAP_FIXED_NOREPLACE, -1, 0);
    CHECK(race->page != MAP_FAILED && sem_init(&race->go, 0, 0) == 0 && sem_init(&race->going, 0, 0) == 0);
    start(unmap_when_told, race);
}

/* Returns with a new page at the old address, and says whether munmap had still to return. */
static inline bool unmap_and_reuse(struct race *race) {
    race->begun++;
    sem_post(&race->go);
    sem_wait(&race->going);
    for (int tries = 1; mmap(race->page, PAGE, READ_WRITE, PRIVATE | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED; tries++)
        if (tries % 4 == 0) usleep(1);
    return race->ended < race->begun;
}
