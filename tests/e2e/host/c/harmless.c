/* A program behaves as it does unwatched. */
#include "watching.h"

#include <link.h>
#include <signal.h>

/* Every allocation of the process, the library's too, goes through this one lock. */
static pthread_mutex_t allocator = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static bool allocator_locks;
void *__libc_malloc(size_t), __libc_free(void *);

void *malloc(size_t length) {
    if (allocator_locks) pthread_mutex_lock(&allocator);
    void *block = __libc_malloc(length);
    if (allocator_locks) pthread_mutex_unlock(&allocator);
    return block;
}

void free(void *block) {
    if (allocator_locks) pthread_mutex_lock(&allocator);
    __libc_free(block);
    if (allocator_locks) pthread_mutex_unlock(&allocator);
}

static pthread_mutex_t cache = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_over;

static void *use_the_cache(void *buffer) {
    while (!is_over) {
        memwarden_watch_t *own = memwarden_watch(buffer, PAGE);
        pthread_mutex_lock(&cache);
        CHECK(own);
        valid(own);
        pthread_mutex_unlock(&cache);
        memwarden_unwatch(own);
    }
    return NULL;
}

static void locks(void) {
    allocator_locks = true;
    pthread_t other = start(use_the_cache, map(PAGE));
    for (int i = 0; i < 1000; i++) {
        char *memory = map(3 * PAGE);
        memwarden_watch_t *own = memwarden_watch(memory, 3 * PAGE);
        pthread_mutex_lock(&cache);
        pthread_mutex_lock(&allocator);
        for (int page = 0; page < 3; page++) CHECK(munmap(memory + page * PAGE, PAGE) == 0);
        pthread_mutex_unlock(&allocator);
        CHECK(own && !valid(own));
        pthread_mutex_unlock(&cache);
        memwarden_unwatch(own);
    }
    is_over = true;
    pthread_join(other, NULL);
}

static void growth(void) {
    for (int piece = 0; piece < 3; piece++) {
        char *memory = memset(map(16 * PAGE), 7, 16 * PAGE), *part = memory + 4 * PAGE;
        /* Verbs and pinning cut the buffer out of its mapping for as long as it is registered. */
        CHECK(piece != 1 || madvise(part, PAGE, MADV_DONTFORK) == 0);
        CHECK(piece != 2 || mlock(part, PAGE) == 0);
        memwarden_watch_t *own = watch(part, PAGE);
        CHECK(madvise(part, PAGE, MADV_DOFORK) == 0 && munlock(part, PAGE) == 0);
        char *grown = mremap(memory, 16 * PAGE, 64 * MIB, MREMAP_MAYMOVE);
        CHECK(grown != MAP_FAILED && grown[0] == 7 && grown[16 * PAGE - 1] == 7 && grown[64 * MIB - 1] == 0);
        CHECK(valid(own) == (grown == memory));
    }
}

/* The KiB that the process has in huge pages once it has filled a fresh mapping. */
static long huge_kib_after_touching(bool watched) {
    char *memory = map(32 * MIB), line[256];
    long kib = -1;
    CHECK(madvise(memory, 32 * MIB, MADV_HUGEPAGE) == 0);
    for (long at = 0; watched && at < 32 * MIB; at += 2 * MIB) watch(memory + at + PAGE, PAGE);
    memset(memory, 1, 32 * MIB);
    FILE *totals = fopen("/proc/self/smaps_rollup", "r");
    while (fgets(line, sizeof line, totals)) sscanf(line, "AnonHugePages: %ld", &kib);
    CHECK(kib >= 0 && munmap(memory, 32 * MIB) == 0);
    return kib;
}

/* Prints the KiB in huge pages, unwatched and watched. */
static void huge_pages(void) {
    long unwatched = huge_kib_after_touching(false);
    printf("%ld %ld\n", unwatched, huge_kib_after_touching(true));
}

static int compare_libc_with_its_file(struct dl_phdr_info *object, size_t size, void *compared) {
    (void)size;
    for (int i = 0; strstr(object->dlpi_name, "/libc.so") && i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X)) continue;
        char *original = map(segment->p_filesz);
        CHECK(pread(open(object->dlpi_name, O_RDONLY), original, segment->p_filesz, segment->p_offset) > 0);
        CHECK(memcmp(original, (void *)(object->dlpi_addr + segment->p_vaddr), segment->p_filesz) == 0);
        *(size_t *)compared += segment->p_filesz;
    }
    return 0;
}

static void *allocate_large_blocks(void *unused) {
    for (size_t i = 0; !is_over; i++) {
        size_t length = (i % 40 + 1) * MIB;
        volatile char *block = malloc(length);
        block[length - 1] = 1;
        block = realloc((void *)block, 2 * length);
        CHECK(block && block[length - 1] == 1);
        free((void *)block);
    }
    return unused;
}

static void churn(void) {
    pthread_t threads[] = {start(allocate_large_blocks, NULL), start(allocate_large_blocks, NULL)};
    size_t compared = 0;
    for (int i = 0; i < 1000; i++) {
        char *block = malloc(40 * MIB);
        memwarden_watch_t *own = memwarden_watch(block, 40 * MIB);
        CHECK(own);
        if (i == 500) dl_iterate_phdr(compare_libc_with_its_file, &compared);
        free(block);
        CHECK(!valid(own));
        memwarden_unwatch(own);
    }
    is_over = true;
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
    dl_iterate_phdr(compare_libc_with_its_file, &compared);
    CHECK(compared > MIB);
}

static void forks(void) {
    char *memory = map(2 * PAGE);
    memwarden_watch_t *parents = watch(memory, PAGE);
    for (int raw = 0; raw < 2; raw++) {
        pid_t child = raw ? syscall(SYS_fork) : fork();
        if (child == 0) {
            CHECK(!valid(parents));
            memwarden_unwatch(parents);
            /* After a raw fork, libc cannot start a thread. */
            if (raw) _exit(0);
            memwarden_watch_t *own = watch(memory, 2 * PAGE);
            CHECK(munmap(memory, 2 * PAGE) == 0 && !valid(own));
            _exit(0);
        }
        expect_success(child);
        CHECK(valid(parents));
    }
    CHECK(munmap(memory, PAGE) == 0 && !valid(parents));
}

static void forks_amid_watching(void) {
    start(use_the_cache, map(PAGE));
    for (int i = 0; i < 100; i++) {
        pid_t child = fork();
        if (child == 0) expect_watching_to_work(), _exit(0);
        expect_success(child);
    }
}

static void closed_descriptors(void) {
    int before[2], after[2];
    char *memory = map(PAGE), byte;
    CHECK(pipe(before) == 0 && close(0) == 0);
    memwarden_watch_t *own = watch(memory, PAGE);
    CHECK(open("/dev/null", O_RDONLY) == 0);
    /* The reader holds no copy of the program's files. */
    CHECK(close(before[1]) == 0 && read(before[0], &byte, 1) == 0);
    CHECK(close_range(3, ~0U, 0) == 0 && pipe(after) == 0 && write(after[1], "x", 1) == 1);
    for (int number = 5; number < 20; number++) CHECK(dup2(after[0], number) == number);
    CHECK(munmap(memory, PAGE) == 0 && !valid(own));
    CHECK(!memwarden_watch(map(PAGE), PAGE) && errno == EBADF);
    CHECK(read(after[0], &byte, 1) == 1);
}

static void signals(void) {
    sigset_t wanted;
    expect_watching_to_work();
    /* Had the reader left it unblocked, it would end the process. */
    CHECK(sigprocmask(SIG_BLOCK, NULL, &wanted) == 0 && !sigismember(&wanted, SIGTERM));
    CHECK(sigaddset(&wanted, SIGTERM) == 0 && sigprocmask(SIG_BLOCK, &wanted, NULL) == 0);
    CHECK(kill(getpid(), SIGTERM) == 0 && sigwaitinfo(&wanted, NULL) == SIGTERM);
}

MAIN(CASE(locks), CASE(growth), CASE(huge_pages), CASE(churn), CASE(forks), CASE(forks_amid_watching),
     CASE(closed_descriptors), CASE(signals))
