/* Shorthands for the programs that use libmemwarden_regcache.so. */
#include "support.h"

#include <memwarden_regcache.h>

#define valid memwarden_watch_is_valid

static inline memwarden_watch_t *watch(const void *address, size_t length) {
    memwarden_watch_t *made = memwarden_watch(address, length);
    CHECK(made && valid(made));
    return made;
}

/* The whole life of a watch, on a fresh page. */
static inline void expect_watching_to_work(void) {
    char *page = map(PAGE);
    memwarden_watch_t *own = watch(page, PAGE);
    CHECK(munmap(page, PAGE) == 0 && !valid(own));
    memwarden_unwatch(own);
}
