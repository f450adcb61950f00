/* Ranges and places that cannot be watched. */
#include "watching.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <sys/prctl.h>
#include <sys/shm.h>

#define EXPECT_REFUSAL(address, length, cause) CHECK(!memwarden_watch(address, length) && errno == cause)

/* Fails a system call whose second argument has these bits. */
static void forbid(unsigned call, unsigned mask, unsigned bits, unsigned cause) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_STMT(BPF_ALU | BPF_AND, mask),
        BPF_JUMP(BPF_JMP | BPF_JEQ, bits, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | cause),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {COUNT(code), code};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

static void bad_ranges(void) {
    char *memory = map(3 * PAGE);
    EXPECT_REFUSAL(memory, 0, EINVAL);
    EXPECT_REFUSAL(memory, SIZE_MAX, EINVAL);
    EXPECT_REFUSAL((void *)-10, 5, EINVAL);
    EXPECT_REFUSAL(NULL, 1, EFAULT);
    CHECK(munmap(memory + PAGE, PAGE) == 0);
    EXPECT_REFUSAL(memory, 3 * PAGE, EFAULT);
    CHECK(!valid(NULL));
    memwarden_unwatch(NULL);
}

static void unreported_memory(void) {
    int segment = shmget(IPC_PRIVATE, PAGE, 0600), file = memfd_create("file", 0);
    char *system_v = shmat(segment, NULL, 0), *mixed = map(2 * PAGE);
    CHECK(shmctl(segment, IPC_RMID, NULL) == 0 && ftruncate(file, PAGE) == 0);
    EXPECT_REFUSAL(system_v, PAGE, ENOTSUP);
    EXPECT_REFUSAL(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, file, 0), PAGE, ENOTSUP);
    EXPECT_REFUSAL(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), PAGE, ENOTSUP);
    EXPECT_REFUSAL("in the program's file", 1, ENOTSUP);
    CHECK(mmap(mixed + PAGE, PAGE, READ_WRITE, MAP_PRIVATE | MAP_FIXED, file, 0) != MAP_FAILED);
    EXPECT_REFUSAL(mixed, PAGE + 1, ENOTSUP);
    watch(mixed, PAGE);

    char *huge = mmap(NULL, 4 * MIB, READ_WRITE, PRIVATE | MAP_HUGETLB | MAP_NORESERVE, -1, 0);
    CHECK(huge != MAP_FAILED);
    memwarden_watch_t *part = watch(huge + PAGE, PAGE);
    CHECK(munmap(huge, 4 * MIB) == 0 && !valid(part));
}

/* As on a kernel before 6.11, which has no PROCMAP_QUERY. */
static void without_the_query(void) {
    forbid(SYS_ioctl, 0xffff, 'f' << 8 | 17, ENOTTY);
    bad_ranges();
    unreported_memory();
    expect_watching_to_work();
}

static void anothers_memory(void) {
    char *memory = map(2 * PAGE);
    int other = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    struct uffdio_api api = {.api = UFFD_API};
    struct uffdio_register claim = {{(uintptr_t)memory, PAGE}, UFFDIO_REGISTER_MODE_WP, 0};
    CHECK(ioctl(other, UFFDIO_API, &api) == 0 && ioctl(other, UFFDIO_REGISTER, &claim) == 0);
    EXPECT_REFUSAL(memory, PAGE, EBUSY);
    watch(memory + PAGE, PAGE);
}

static void forbidden(void) {
    forbid(SYS_userfaultfd, 0, 0, EPERM);
    forbid(SYS_ioctl, 0xffff, USERFAULTFD_IOC_NEW, EPERM);
    for (int i = 0; i < 2; i++) EXPECT_REFUSAL(map(PAGE), PAGE, EPERM);
}

static void by_the_device(void) {
    forbid(SYS_userfaultfd, 0, 0, EPERM);
    if (access("/dev/userfaultfd", R_OK | W_OK) == 0) expect_watching_to_work();
    else EXPECT_REFUSAL(map(PAGE), PAGE, EPERM);
}

/* As on a kernel whose probe always looks quiet. */
static void unproven_probe(void) {
    forbid(SYS_ioctl, ~0U, UFFDIO_WRITEPROTECT, EINVAL);
    EXPECT_REFUSAL(map(PAGE), PAGE, ENOSYS);
}

static void ordinary_user(void) {
    CHECK(geteuid() != 0 || (setgid(65534) == 0 && setuid(65534) == 0));
    expect_watching_to_work();
}

MAIN(CASE(bad_ranges), CASE(unreported_memory), CASE(without_the_query), CASE(anothers_memory), CASE(forbidden),
     CASE(by_the_device), CASE(unproven_probe), CASE(ordinary_user))
