// Asks the dynamic loader many things, and prints all that can be seen of each answer.
// The arguments are the names to probe for.
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdint.h>
#include <string.h>

#include "state.h"

#ifndef RTLD_DEEPBIND
#define RTLD_DEEPBIND 0
#endif

typedef int allocator(uint64_t *, uint64_t);
typedef int finder(const char *, void **, int, uint64_t);

static void *show(const char *what, const char *name, void *found) {
    int error = errno;
    const char *text = dlerror();
    printf("%s %s: %s, errno %d, %s\n", what, name, found ? "found" : "null", error, text ?: "no error");
    return found;
}

#define OPEN(name, flags) (errno = 99, show(#flags, name, dlopen(name, RTLD_LAZY | (flags))))
#define FIND(handle, name) (errno = 99, show(#handle, name, dlsym(handle, name)))

static void probe(void *driver, char **names) {
    for (; *names; names++) {
        FIND(RTLD_DEFAULT, *names);
        FIND(RTLD_NEXT, *names);
        if (driver) FIND(driver, *names);
    }
}

static void overdraw(const char *route, allocator *allocate) {
    uint64_t address;
    errno = 99;
    int status = allocate(&address, 2ull << 30);
    printf("%s leaves errno %d; 2 GiB: %d\n", route, errno, status);
}

static void dispatch(void) {
    OPEN("libdispatch.so", RTLD_NOLOAD);
    void *dispatcher = OPEN("libdispatch.so", RTLD_GLOBAL);
    int (*function)(void) = FIND(RTLD_DEFAULT, "cudnnX");
    printf("the back end says %d\n", function());
    struct link_map *map;
    printf("dlinfo: %d", dlinfo(dispatcher, RTLD_DI_LINKMAP, &map));
    printf(" %s\n", map->l_name);
    FIND(dispatcher, "cudnnMissing");
    OPEN("libmissing.so", 0);
    OPEN("$ORIGIN/inner/libback.so", RTLD_DEEPBIND);
}

static void use_plugin(void) {
    void *plugin = OPEN("libplugin.so", RTLD_LOCAL);
    void *(*look_up)(void *, const char *) = FIND(plugin, "look_up");
    for (const char **name = (const char *[]){"cuPluginOwn", "cuInit", "cuMemCreate", NULL}; *name; name++) {
        show("the plugin's default", *name, look_up(RTLD_DEFAULT, *name));
        show("the plugin's next", *name, look_up(RTLD_NEXT, *name));
        FIND(RTLD_DEFAULT, *name);
    }
    ((int (*)(unsigned))dlsym(plugin, "cuInit"))(0);
    overdraw("a plugin's link", dlsym(plugin, "linked"));
    overdraw("a plugin's handle", dlsym(plugin, "cuMemAlloc_v2"));
    allocator *seen = look_up(RTLD_DEFAULT, "cuMemAlloc_v2");
    if (seen) overdraw("a plugin's default", seen);
    dlclose(plugin);
    OPEN("libcuda.so.1", RTLD_NOLOAD);
}

int main(int count, char **names) {
    printf("the interposer is content: %d\n", getppid() == 1);
    probe(NULL, names + 1);
    dispatch();
    print_state();
    use_plugin();

    // The driver has been unloaded, and now comes back at another address.
    OPEN("libfiller.so", 0);
    void *driver = OPEN("libcuda.so.1", RTLD_LOCAL);
    probe(driver, names + 1);
    OPEN("libcuda.so.1", RTLD_NOLOAD | RTLD_GLOBAL);
    probe(driver, names + 1);
    ((int (*)(unsigned))dlsym(driver, "cuInit"))(0);

    allocator *allocate = dlsym(driver, "cuMemAlloc_v2");
    dlsym(driver, "not fetched yet");
    overdraw("a handle", allocate);
    printf("still pending: %s\n", dlerror());
    overdraw("the default", dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"));
    overdraw("the next", dlsym(RTLD_NEXT, "cuMemAlloc_v2"));
    finder *find = dlsym(driver, "cuGetProcAddress");
    find("cuGetProcAddress", (void **)&find, 11030, 0);
    find("cuMemAlloc", (void **)&allocate, 11030, 0);
    overdraw("cuGetProcAddress", allocate);
    print_state();
    print_threads();
    return 3;
}
