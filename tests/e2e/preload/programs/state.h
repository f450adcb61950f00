// Prints what a library could have changed behind its program's back.
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static void print_state(void) {
    // The preload keeps two descriptors of its own, from 56 up.
    printf("descriptors:");
    for (int fd = 0; fd < 56; fd++)
        if (fcntl(fd, F_GETFD) >= 0) printf(" %d", fd);
    for (int fd = 56; fd < 1024; fd++)
        if (fcntl(fd, F_GETFD) == 0) printf(" %d would survive exec", fd);
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    printf("\nsignals:");
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        sigaction(number, NULL, &action);
        if (action.sa_handler != SIG_DFL || sigismember(&blocked, number)) printf(" %d", number);
    }
    printf("\numask: %o\n", umask(0));
}

__attribute__((unused)) static void print_threads(void) {
    int count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    closedir(tasks);
    printf("threads: %d\n", count);
}
