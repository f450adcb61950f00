// Forks again and again while other threads allocate, query NVML and look up symbols.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda.h"

int nvmlInit_v2(void), nvmlDeviceGetHandleByIndex_v2(unsigned, void **);
int nvmlDeviceGetMemoryInfo(void *, uint64_t *);

static _Atomic int done;
static void *card;

static void *allocate(void *unused) {
    while (!done) borrow(200 << 20);
    return NULL;
}

static void *look_up(void *unused) {
    while (!done) CHECK(dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"));
    return NULL;
}

static void *load(void *unused) {
    while (!done) dlclose(dlopen("./libback.so", RTLD_NOW));
    return NULL;
}

// A child that closes every descriptor, fills the low numbers with a file, and goes on.
static int busy_child(void) {
    uint64_t memory[3];
    CHECK(dlopen("./libback.so", RTLD_NOW));
    for (int fd = 3; fd < 100; fd++) close(fd);
    int file = fileno(tmpfile());
    for (int fd = 4; fd < 60; fd++) dup2(file, fd);
    CHECK(!nvmlDeviceGetMemoryInfo(card, memory));
    for (int fd = 3; fd < 60; fd++) CHECK(lseek(fd, 0, SEEK_END) == 0);
    return 0;
}

// While another thread is in dlopen, glibc lets a child do little more than this.
static int quiet_child(void) { return dlsym(RTLD_DEFAULT, "getpid") ? execlp("true", "true", NULL) : 1; }

static void reap(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void fork_often(int (*child)(void)) {
    for (int round = 0; round < 40; round++) {
        pid_t pid = fork();
        if (!pid) alarm(60), _exit(child());
        reap(pid);
        if (!(pid = vfork())) _exit(execlp("true", "true", NULL));
        reap(pid);
    }
}

int main(void) {
    start_cuda();
    CHECK(!nvmlInit_v2() && !nvmlDeviceGetHandleByIndex_v2(0, &card));
    pthread_t threads[3];
    pthread_create(&threads[0], NULL, allocate, NULL);
    pthread_create(&threads[1], NULL, look_up, NULL);
    fork_often(busy_child);
    pthread_create(&threads[2], NULL, load, NULL);
    fork_often(quiet_child);
    done = 1;
    for (int index = 0; index < 3; index++) pthread_join(threads[index], NULL);
    overdraw();
}
