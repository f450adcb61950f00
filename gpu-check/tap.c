/* A preload that records a process's ioctls on NVIDIA's device nodes, and can fail its allocations.
 *
 * It does nothing until gpucheck/tap.py sets the variables below. It reads only bytes that the
 * driver reads too, so a pointer that is good for the driver is good here. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Gets a line for each call: node, descriptor, request; in hex the struct and the parameters that
 * it points to, before the call and again after it; and errno. */
int tap_log = -1;
/* UVM's requests do not state their sizes, and those depend on the driver's version. */
int tap_uvm_bytes[256];

/* The fault: -1 with this errno, or else 0 with this status. The driver never sees the call. */
int tap_errno, tap_status;
/* Whether it hits host memory in place of video memory. */
int tap_hits_host;
/* How many more allocations go through first, and how many have been failed. */
_Atomic int tap_spared, tap_faults;

/* libcuda may repeat a call for as long as it fails, so the fault gives way after this many. */
enum { MOST_FAULTS = 200, MOST_PARAMETER_BYTES = 512 };
enum { ALLOC_MEMORY = 0x27, CONTROL = 0x2a, ALLOC = 0x2b, VID_HEAP = 0x4a };

struct span {
    uint8_t *bytes;
    size_t length;
};

static uint32_t word(struct span from, size_t offset) {
    uint32_t value = 0;
    if (offset + sizeof value <= from.length) memcpy(&value, from.bytes + offset, sizeof value);
    return value;
}

/* What an allocation or a control points to. libcuda leaves an allocation's paramsSize at 0. */
static struct span parameters(unsigned escape, struct span call) {
    struct span found = {NULL, 0};
    if ((escape != ALLOC && escape != CONTROL) || call.length < 32) return found;
    memcpy(&found.bytes, call.bytes + 16, sizeof found.bytes);
    uint32_t class = word(call, 12);
    if (escape == CONTROL) found.length = word(call, 24);
    else if (class == 0x40 || class == 0x3e || class == 0x50a0) found.length = 120;
    else if (class == 0x71) found.length = 40;
    else if (class == 0x80 || class == 0x2080) found.length = 4;
    if (!found.bytes) found.length = 0;
    if (found.length > MOST_PARAMETER_BYTES) found.length = MOST_PARAMETER_BYTES;
    return found;
}

/* Where the status goes, if the call allocates the kind of memory that the fault is for; else 0. */
static size_t target(unsigned escape, struct span call) {
    uint32_t class = word(call, 12), function = word(call, 8);
    int is_host = class == 0x3e || class == 0x71;
    if (escape == ALLOC && (call.length == 32 || call.length == 48))
        return (tap_hits_host ? is_host : class == 0x40) ? (call.length == 48 ? 40 : 28) : 0;
    if (escape == ALLOC_MEMORY && call.length == 56) return tap_hits_host && is_host ? 40 : 0;
    if (escape != VID_HEAP || call.length != 184) return 0;
    if (function == 27) return tap_hits_host ? 20 : 0;
    if ((function != 2 && function != 6 && function != 14) || word(call, 52) & 0x80000) return 0;
    is_host = (word(call, function == 6 ? 64 : 56) >> 25 & 3) != 0;
    return is_host == tap_hits_host ? 20 : 0;
}

static int send_or_fail(int fd, unsigned long request, struct span call, size_t status_at) {
    if (!status_at || !(tap_errno || tap_status) || tap_spared-- > 0 || tap_faults >= MOST_FAULTS)
        return (int)syscall(SYS_ioctl, fd, request, call.bytes);
    tap_faults++;
    if (tap_errno) {
        errno = tap_errno;
        return -1;
    }
    memcpy(call.bytes + status_at, &tap_status, sizeof tap_status);
    return 0;
}

static char *hex(char *out, struct span from) {
    *out++ = ',';
    for (size_t i = 0; i < from.length; i++) {
        *out++ = "0123456789abcdef"[from.bytes[i] >> 4];
        *out++ = "0123456789abcdef"[from.bytes[i] & 15];
    }
    return out;
}

/* The name of the node after "/dev/", or NULL if it is not one whose structs are known. */
static const char *node_of(int fd, char path[static 64]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, 63);
    path[length < 0 ? 0 : length] = 0;
    const char *name = strstr(path, "/dev/nvidia");
    if (!name) return NULL;
    const char *rest = name + strlen("/dev/nvidia");
    int is_known = !strcmp(rest, "ctl") || !strcmp(rest, "-uvm") || (*rest >= '0' && *rest <= '9');
    return is_known ? name + strlen("/dev/") : NULL;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    struct span call = {va_arg(arguments, void *), 0};
    va_end(arguments);

    char path[64];
    int error = errno, log = tap_log;
    const char *node = log >= 0 || tap_errno || tap_status ? node_of(fd, path) : NULL;
    errno = error;
    if (!node) return send_or_fail(fd, request, call, 0);

    uint32_t number = (uint32_t)request;
    int is_uvm = !strcmp(node, "nvidia-uvm");
    unsigned escape = is_uvm ? 0 : number & 0xff;
    if (call.bytes && !is_uvm) call.length = number >> 16 & 0x3fff;
    if (call.bytes && is_uvm && number < 256) call.length = (size_t)tap_uvm_bytes[number];
    struct span nested = parameters(escape, call);
    char *line = log >= 0 ? malloc(128 + 4 * (call.length + nested.length)) : NULL;
    if (!line) return send_or_fail(fd, request, call, target(escape, call));

    char *end = hex(hex(line + sprintf(line, "%s,%d,%u", node, fd, number), call), nested);
    int result = send_or_fail(fd, request, call, target(escape, call));
    error = errno;
    end = hex(hex(end, call), nested);
    end += sprintf(end, ",%d\n", result < 0 ? error : 0);
    if (write(log, line, (size_t)(end - line)) < 0) tap_log = -1;
    free(line);
    errno = error;
    return result;
}
