/* Tells a registration cache when the pages behind a buffer may have changed.
 *
 * Watch a buffer, then register it. Check the watch on every cache hit. Any thread may call any of
 * these functions, with any lock of its own held. None is async-signal-safe.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef MEMWARDEN_REGCACHE_H
#define MEMWARDEN_REGCACHE_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct memwarden_watch memwarden_watch_t;

/* Watches the pages that hold a range, which need not be aligned.
 *
 * NULL means "do not cache this range", and errno says why:
 *   EINVAL         the range is empty, or wraps round
 *   EFAULT         part of it is not mapped
 *   ENOTSUP        it is shared or file-backed memory, which can change unreported
 *   EBUSY          another userfaultfd has it
 *   EPERM, ENOSYS  userfaultfd is forbidden or missing, or the kernel is older than 5.11
 *   EBADF          the program has closed this library's descriptor
 * Any other value is that of a system call that failed.
 */
memwarden_watch_t *memwarden_watch(const void *address, size_t length);

/* False once the memory may have changed, and from then on. Also false for NULL, and in a fork
 * child for a watch of its parent's. */
bool memwarden_watch_is_valid(memwarden_watch_t *watch);

/* Frees a watch, valid or not. NULL is ignored. */
void memwarden_unwatch(memwarden_watch_t *watch);

/* Becomes the memory monitor of libfabric 1.13 or later. Call it before opening a domain.
 *
 * Returns 0, or a negative errno, which is also stored in errno; libfabric is then as it was.
 *   -ENOENT  there is no such libfabric
 *   -EBUSY   a monitor has been imported already, or a domain is caching
 * The others are those of memwarden_watch.
 */
int memwarden_import_into_libfabric(void);

#ifdef __cplusplus
}
#endif

#endif
