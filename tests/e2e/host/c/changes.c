/* What ends a watch, and what does not. */
#include "watching.h"

#include <malloc.h>
#include <sys/prctl.h>

#define RACERS 4

static atomic_long stale, overtaken, rounds_left;

static void *race_until_done(void *argument) {
    struct race *race = argument;
    prctl(PR_SET_TIMERSLACK, 1);
    start_race(race);
    while (rounds_left-- > 0) {
        /* A watch that is invalid already, out of doubt, would prove nothing. */
        memwarden_watch_t *old;
        for (;; memwarden_unwatch(old)) {
            CHECK(old = memwarden_watch(race->page, PAGE));
            if (valid(old)) break;
        }
        overtaken += unmap_and_reuse(race);
        stale += valid(old);
        memwarden_unwatch(old);
    }
    return NULL;
}

/* Prints the stale hits, and the rounds in which the address was reused before munmap returned. */
static void races(void) {
    static struct race each[RACERS];
    pthread_t racers[RACERS];
    long rounds = number_from("ROUNDS");
    /* Most run alone, since other threads' changes make a check wait, and so hide a fault. */
    rounds_left = rounds - rounds / 10;
    race_until_done(&each[0]);
    rounds_left = rounds / 10;
    for (int i = 1; i < RACERS; i++) racers[i] = start(race_until_done, &each[i]);
    for (int i = 1; i < RACERS; i++) pthread_join(racers[i], NULL);
    printf("%ld %ld\n", (long)stale, (long)overtaken);
}

/* Applies a change to the second page of four, by libc and by a raw system call. */
#define EXPECT_CHANGE(call, ...) \
    for (int raw = 0; raw < 2; raw++) { \
        char *memory = memset(map(4 * PAGE), 1, 4 * PAGE), *page = memory + PAGE; \
        memwarden_watch_t *before = watch(memory, PAGE), *after = watch(page + PAGE, 2 * PAGE); \
        memwarden_watch_t *hit[] = {watch(page + 100, 1), watch(memory, 4 * PAGE), watch(page - 1, 2)}; \
        CHECK((raw ? syscall(SYS_##call, __VA_ARGS__) : (long)call(__VA_ARGS__)) != -1); \
        for (size_t i = 0; i < COUNT(hit); i++) CHECK(!valid(hit[i]) && !valid(hit[i])); \
        CHECK(valid(before) && valid(after)); \
    }

static void every_change(void) {
    const long onto = MREMAP_MAYMOVE | MREMAP_FIXED;
    EXPECT_CHANGE(munmap, page, PAGE);
    EXPECT_CHANGE(madvise, page, PAGE, MADV_DONTNEED);
    EXPECT_CHANGE(madvise, page, PAGE, MADV_FREE);
    EXPECT_CHANGE(mmap, page, PAGE, READ_WRITE, PRIVATE | MAP_FIXED, -1, 0L);
    EXPECT_CHANGE(mremap, page, PAGE, PAGE, onto, map(PAGE));
    EXPECT_CHANGE(mremap, page, PAGE, PAGE, onto | MREMAP_DONTUNMAP, map(PAGE));
    EXPECT_CHANGE(mremap, map(PAGE), PAGE, PAGE, onto, page);
    EXPECT_CHANGE(mremap, page, PAGE, 8 * PAGE, MREMAP_MAYMOVE);
    EXPECT_CHANGE(mremap, memory, 2 * PAGE, PAGE, 0);
}

static void heap_shrink(void) {
    /* The library's own allocations must not move the heap's end. */
    expect_watching_to_work();
    for (int raw = 0; raw < 2; raw++) {
        char *base = sbrk(16 * PAGE);
        memwarden_watch_t *kept = watch(base, PAGE), *lost = watch(base + 12 * PAGE, PAGE);
        CHECK(raw ? syscall(SYS_brk, base + 8 * PAGE) == (long)(base + 8 * PAGE) : brk(base + 8 * PAGE) == 0);
        CHECK(brk(base + 16 * PAGE) == 0 && !valid(lost) && valid(kept));
    }
    CHECK(mallopt(M_MMAP_THRESHOLD, 32 * MIB));
    char *block = malloc(8 * MIB);
    memwarden_watch_t *trimmed = watch(block + 4 * MIB, PAGE);
    free(block);
    malloc_trim(0);
    CHECK(!valid(trimmed));
}

static void no_change(void) {
    static char unset[64 * PAGE];
    char stack[100] = "", *memory = map(4 * PAGE);
    memwarden_watch_t *all[] = {watch(memory, 4 * PAGE), watch(stack, 100), watch(unset + 32 * PAGE, 9), watch(strdup("heap"), 4)};
    memwarden_unwatch(watch(memory, 4 * PAGE));
    /* The kernel, too, can still write to a page that nobody has touched. */
    CHECK(read(open("/dev/zero", O_RDONLY), memory, PAGE) == PAGE);
    memset(memory, 1, 4 * PAGE);
    CHECK(mprotect(memory, PAGE, PROT_READ) == 0 && madvise(memory, PAGE, MADV_COLD) == 0);
    /* Far more changes than the log holds, with these watches never checked. */
    for (int i = 0; i < 20000; i++) expect_watching_to_work();
    for (size_t i = 0; i < COUNT(all); i++) CHECK(valid(all[i]));
    CHECK(munmap(memory, PAGE) == 0 && !valid(all[0]));
}

static void overrun(void) {
    char *memory = map(2 * PAGE);
    memwarden_watch_t *first = watch(memory, PAGE);
    CHECK(madvise(memory, PAGE, MADV_DONTNEED) == 0);
    for (int i = 0; i < 20000; i++) CHECK(madvise(memory + PAGE, PAGE, MADV_DONTNEED) == 0);
    CHECK(!valid(first));
    watch(memory, PAGE);
}

MAIN(CASE(races), CASE(every_change), CASE(heap_shrink), CASE(no_change), CASE(overrun))
