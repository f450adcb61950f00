/* A one-entry registration cache over io_uring's fixed buffers, which pin pages as an adapter does.
 * It sends three letters from one address, with new memory there for the third. */
#include "watching.h"

#include <linux/io_uring.h>
#include <sys/uio.h>

static int ring;
static struct io_uring_params layout;
static char *queues;
static struct io_uring_sqe *request;

static void open_ring(void) {
    CHECK((ring = syscall(SYS_io_uring_setup, 1, &layout)) >= 0);
    queues = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    request = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    CHECK(queues != MAP_FAILED && request != MAP_FAILED);
}

static void print_from_fixed_buffer(char *buffer) {
    *request = (struct io_uring_sqe){.opcode = IORING_OP_WRITE_FIXED, .fd = 1, .off = -1, .addr = (uintptr_t)buffer, .len = 1};
    ++*(atomic_uint *)(queues + layout.sq_off.tail);
    CHECK(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1);
    unsigned done = (*(atomic_uint *)(queues + layout.cq_off.head))++ % layout.cq_entries;
    CHECK(((struct io_uring_cqe *)(queues + layout.cq_off.cqes))[done].res == 1);
}

/* Prints what was sent, and the number of registrations. */
static void send_letters(bool watched) {
    char *buffer = map(PAGE), *cached = NULL;
    memwarden_watch_t *own = NULL;
    int registrations = 0;
    open_ring();
    for (char letter = 'a'; letter <= 'c'; letter++) {
        if (letter == 'c') CHECK(munmap(buffer, PAGE) == 0 && mmap(buffer, PAGE, READ_WRITE, PRIVATE | MAP_FIXED, -1, 0) == buffer);
        *buffer = letter;
        if (cached != buffer || (watched && !valid(own))) {
            syscall(SYS_io_uring_register, ring, IORING_UNREGISTER_BUFFERS, NULL, 0);
            memwarden_unwatch(own);
            own = watched ? watch(buffer, PAGE) : NULL;
            CHECK(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &(struct iovec){buffer, PAGE}, 1) == 0);
            cached = buffer;
            registrations++;
        }
        print_from_fixed_buffer(buffer);
    }
    printf(" %d\n", registrations);
}

static void unwatched(void) { send_letters(false); }
static void watched(void) { send_letters(true); }

MAIN(CASE(unwatched), CASE(watched))
