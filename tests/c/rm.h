/* Just enough of the driver's ioctls to take video memory, with no C library and in any ABI. */

#define MIB (1024ull * 1024)
#define RM_FREE 0xc0104629u
#define RM_ALLOC 0xc030462bu
#define XFER_CMD 0xc01046d3u

#if defined(__i386__)
enum { OPEN = 5, IOCTL = 54, EXIT = 252 };
#elif defined(X32)
enum { OPEN = 2, IOCTL = 0x40000000 | 514, EXIT = 231 };
#else
enum { OPEN = 2, IOCTL = 16, EXIT = 231 };
#endif

static long call(long number, long first, long second, long third) {
#ifdef __i386__
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(first), "c"(second), "d"(third) : "memory");
#else
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third)
                     : "rcx", "r11", "memory");
#endif
    return number;
}

/* NVOS64_PARAMETERS, and the struct that it points to. */
struct request {
    unsigned outer[12], inner[32];
};

static long control;
static unsigned client, device;

static void prepare(struct request *request, unsigned parent, unsigned class) {
    for (unsigned at = 0; at < sizeof *request; at++) ((volatile char *)request)[at] = 0;
    unsigned long long inner = (unsigned long)request->inner;
    request->outer[0] = client, request->outer[1] = parent, request->outer[3] = class;
    request->outer[4] = inner, request->outer[5] = inner >> 32;
}

static void prepare_memory(struct request *request, unsigned long long bytes) {
    prepare(request, device, 0x40);
    request->inner[0] = 1, request->inner[16] = bytes, request->inner[17] = bytes >> 32;
}

/* Returns the negated errno, or the driver's status. The new handle is in `outer[2]`. */
static long send(struct request *request) {
    long result = call(IOCTL, control, RM_ALLOC, (long)request->outer);
    return result < 0 ? result : request->outer[10];
}

/* `words` has room for four. */
static long release(unsigned *words, unsigned handle) {
    words[0] = client, words[1] = 0, words[2] = handle, words[3] = 0;
    long result = call(IOCTL, control, RM_FREE, (long)words);
    return result < 0 ? result : words[3];
}

static void connect_to_first_gpu(void) {
    static struct request request;
    control = call(OPEN, (long)"/dev/nvidiactl", 2, 0);
    call(OPEN, (long)"/dev/nvidia0", 2, 0);
    prepare(&request, 0, 0x41);
    if (send(&request)) call(EXIT, 100, 0, 0);
    client = request.outer[2];
    prepare(&request, client, 0x80);
    if (send(&request)) call(EXIT, 101, 0, 0);
    device = request.outer[2];
}
