/* libfabric's own registration cache, over the adapter of verbs.c. With IMPORT=1 the monitor is
 * memwarden's. Otherwise it is the one that FI_MR_CACHE_MONITOR names. */
#include "watching.h"

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

extern atomic_long registrations_made, registrations_live;

static struct fid_domain *open_domain(void) {
    static struct fi_info *found;
    static struct fid_fabric *fabric;
    struct fid_domain *domain;
    if (!fabric) {
        CHECK(!number_from("IMPORT") || memwarden_import_into_libfabric() == 0);
        struct fi_info *hints = fi_allocinfo();
        hints->mode = ~0;
        hints->ep_attr->type = FI_EP_DGRAM;
        hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
        CHECK(fi_getinfo(FI_VERSION(1, 13), NULL, NULL, 0, hints, &found) == 0);
        CHECK(fi_fabric(found->fabric_attr, &fabric, NULL) == 0);
    }
    CHECK(fi_domain(fabric, found, &domain, NULL) == 0);
    return domain;
}

/* Registers a buffer, as for one message. */
static uint64_t key_of(struct fid_domain *domain, void *buffer, size_t length) {
    struct fid_mr *region;
    CHECK(fi_mr_reg(domain, buffer, length, FI_SEND, 0, 0, 0, &region, NULL) == 0);
    uint64_t key = fi_mr_key(region);
    CHECK(fi_close(&region->fid) == 0);
    return key;
}

static bool is_cached(struct fid_domain *domain, void *buffer, size_t length) {
    key_of(domain, buffer, length);
    long before = registrations_made;
    key_of(domain, buffer, length);
    return registrations_made == before;
}

/* Prints the number of stale keys. Each round starts with the page in every domain's cache. */
static void races(void) {
    static struct race race;
    struct fid_domain *domains[2];
    long count = number_from("DOMAINS"), stale = 0;
    for (int i = 0; i < count; i++) domains[i] = open_domain();
    start_race(&race);
    for (uint32_t round = 1; round <= number_from("ROUNDS"); round++) {
        WAIT_UNTIL(race.ended == race.begun);
        for (int i = 0; i < count; i++) WAIT_UNTIL(is_cached(domains[i], race.page, PAGE));
        unmap_and_reuse(&race);
        *(uint32_t *)race.page = round;
        for (int i = 0; i < count; i++) stale += key_of(domains[i], race.page, PAGE) != round;
    }
    printf("%ld\n", stale);
}

static void life_cycle(void) {
    char *kept = map(PAGE), *shared = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int life = 0; life < 2; life++) {
        struct fid_domain *domain = open_domain();
        char *freed = map(PAGE);
        CHECK(memwarden_import_into_libfabric() == -EBUSY && errno == EBUSY);
        CHECK(is_cached(domain, kept, PAGE) && is_cached(domain, freed, PAGE) && !is_cached(domain, shared, PAGE));
        /* Pages that the program has given back do not stay pinned. */
        CHECK(registrations_live == 2 && munmap(freed, PAGE) == 0);
        WAIT_UNTIL((key_of(domain, kept, PAGE), registrations_live == 1));
        CHECK(fi_close(&domain->fid) == 0 && registrations_live == 0);
    }
}

/* More ranges than the library keeps, through a cache that holds few of them at a time. */
static void many_ranges(void) {
    struct fid_domain *domain = open_domain();
    uint32_t *words = (uint32_t *)map(MIB);
    for (uint32_t i = 0; i < 70000; i++) {
        words[i] = i;
        CHECK(key_of(domain, &words[i], 4) == i);
    }
    WAIT_UNTIL(is_cached(domain, words, 4));
}

MAIN(CASE(races), CASE(life_cycle), CASE(many_ranges))
