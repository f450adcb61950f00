/* Programs for the profiler, in which each function holds a known amount of memory. */
#include "support.h"

#include <dlfcn.h>
#include <malloc.h>
#include <signal.h>

#define SITE __attribute__((noipa)) static

/* Keeps the compiler from dropping an allocation, or turning a call into a jump. */
static void *volatile sink;

static inline __attribute__((always_inline)) char *fill(char *memory, size_t length) {
    CHECK(memory && memory != MAP_FAILED);
    sink = memory;
    memset(memory, 1, length);
    /* Or the compiler drops a write to memory that is freed next. */
    __asm__ volatile("" : : "r"(memory) : "memory");
    return memory;
}

SITE void leak_buffer(void) { fill(malloc(64 << 10), 64 << 10); }
SITE void use_and_free(void) { free(fill(malloc(MIB), MIB)); }
SITE void spike(void) { free(fill(malloc(100 * MIB), 100 * MIB)); }
SITE void leak_nodes(void) {
    for (int i = 0; i < 512; i++) fill(malloc(56), 56);
}

SITE void serve_request(int number) {
    leak_buffer();
    if (number % 8 == 0) use_and_free();
    sink = NULL;
}

/* 64 MiB in buffers and 32 MiB in chunks of 64 bytes stay. The peak has 100 MiB more. */
static void planted(void) {
    /* Else the leak would get the pages that use_and_free has touched, and they would stay that one's. */
    mallopt(M_MMAP_THRESHOLD, 128 << 10);
    for (int i = 0; i < 1024; i++) serve_request(i);
    for (int i = 0; i < 1024; i++) leak_nodes();
    spike();
    sink = NULL;
}

#define SIZE (16 * MIB)
#define MAP(access, flags) mmap(NULL, SIZE, access, PRIVATE | (flags), -1, 0)

SITE void untouched(void) { sink = MAP(READ_WRITE, 0); }
SITE void only_read(void) { CHECK(!memchr(MAP(READ_WRITE, 0), 1, SIZE)); }
SITE void populated(void) { sink = MAP(READ_WRITE, MAP_POPULATE); }
SITE void filled_by_kernel(void) { CHECK(read(open("/dev/zero", O_RDONLY), MAP(READ_WRITE, 0), SIZE) == SIZE); }
SITE void half_unmapped(void) { CHECK(munmap(fill(MAP(READ_WRITE, 0), SIZE), SIZE / 2) == 0); }
SITE void discarded(void) { CHECK(madvise(fill(MAP(READ_WRITE, 0), SIZE), SIZE, MADV_DONTNEED) == 0); }
SITE void replaced(void) { sink = mmap(fill(MAP(READ_WRITE, 0), SIZE), SIZE, PROT_NONE, PRIVATE | MAP_FIXED, -1, 0); }
SITE void half_committed(void) { CHECK(mprotect(MAP(PROT_NONE, 0), SIZE / 2, READ_WRITE) == 0); }
SITE void half_of_heap(void) { fill(sbrk(SIZE), SIZE), sink = sbrk(-SIZE / 2); }
SITE char *moved(void) { return fill(MAP(READ_WRITE, 0), SIZE); }
SITE void grower(char *memory) {
    CHECK(mremap(memory, SIZE, 1L << 50, 0) == MAP_FAILED && munmap(memory + 1, SIZE) == -1);
    CHECK(mremap(memory, SIZE, 3 * SIZE, MREMAP_MAYMOVE) != MAP_FAILED);
}
SITE void in_huge_pages(void) {
    char *memory = MAP(READ_WRITE, 0);
    CHECK(madvise(memory, SIZE, MADV_HUGEPAGE) == 0);
    fill(memory, SIZE);
}

static void every_way(void) {
    untouched(), only_read(), populated(), filled_by_kernel(), half_unmapped(), discarded(), replaced();
    half_committed(), half_of_heap(), grower(moved()), in_huge_pages();
    sink = NULL;
}

SITE void *in_thread(void *unused) { return fill(malloc(SIZE), SIZE), unused; }
SITE void in_child(void) { fill(malloc(SIZE), SIZE); }
SITE void before_exec(void) { fill(malloc(SIZE), SIZE); }
SITE char *shared_with_child(void) { return fill(malloc(SIZE), SIZE); }
SITE void rewriter(char *memory) { fill(memory, SIZE); }
SITE void in_handler(int) { fill(map(SIZE), SIZE); }
SITE void signalled(void) { CHECK(signal(SIGUSR1, in_handler) != SIG_ERR && raise(SIGUSR1) == 0); }

static void family(void) {
    int held[2];
    char *shared = shared_with_child();
    signalled();
    pthread_join(start(in_thread, NULL), NULL);
    CHECK(pipe(held) == 0);
    pid_t child = fork();
    if (child == 0) in_child(), _exit(read(held[0], &child, 1) != 1);
    rewriter(shared);
    CHECK(write(held[1], "", 1) == 1);
    expect_success(child);
    if ((child = fork()) == 0) before_exec(), execlp("true", "true", NULL);
    expect_success(child);
}

SITE void *on_each_line(void *unused) {
    puts("ready"), fflush(stdout);
    while (getchar() == '\n') {
        for (int i = 0; i < 256; i++) leak_buffer();
        puts("leaked"), fflush(stdout);
    }
    return unused;
}

/* Holds 16 MiB from the start. Each line of input has a thread that was already running leak 16 more. */
static void on_request(void) {
    in_child();
    pthread_join(start(on_each_line, NULL), NULL);
}

/* Makes more events than the ring holds, while its parent is stopped. */
static void flood(void) {
    CHECK(kill(getppid(), SIGSTOP) == 0);
    for (int i = 0; i < 100000; i++) munmap(map(PAGE), PAGE);
    CHECK(kill(getppid(), SIGCONT) == 0);
}

static void *cuda;
#define CUDA(name, ...) CHECK(((int (*)())dlsym(cuda, #name))(__VA_ARGS__) == 0)

SITE void make_context(void) { CUDA(cuCtxCreate_v2, &sink, 0, 0); }
SITE void leak_tensor(void) { CUDA(cuMemAlloc_v2, &sink, 100 * MIB); }
SITE void free_tensor(void) {
    CUDA(cuMemAlloc_v2, &sink, 500 * MIB);
    CUDA(cuMemFree_v2, sink);
}

static void gpu(void) {
    CHECK(cuda = dlopen("libcuda.so.1", RTLD_NOW));
    CUDA(cuInit, 0);
    make_context();
    for (int i = 0; i < 3; i++) leak_tensor();
    free_tensor(), in_child();
    sink = NULL;
}

MAIN(CASE(planted), CASE(every_way), CASE(family), CASE(on_request), CASE(flood), CASE(gpu))
