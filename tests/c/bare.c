/* A static program that takes blocks of 256 MiB until the kernel refuses one, then frees one and
 * takes it again. It exits with the number of blocks, or with 100 or more if anything else happens. */

#include "rm.h"

void _start(void) {
    /* Not on the stack, which an x32 call cannot point to. */
    static struct request request;
    static unsigned words[4];
    long blocks = 0, result;
    unsigned last = 0;
    connect_to_first_gpu();
    for (; prepare_memory(&request, 256 * MIB), (result = send(&request)) == 0; blocks++)
        last = request.outer[2];
    if (result != -12) call(EXIT, 102, 0, 0);
    prepare_memory(&request, 256 * MIB);
    call(EXIT, release(words, last) || send(&request) ? 103 : blocks, 0, 0);
}
