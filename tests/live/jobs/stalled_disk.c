/* Preloaded: while the file $STALLED_WHILE exists, whatever opens a path under $STALLED waits, as on a hung mount. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>

long syscall(long, ...);

static void stall(const char *path) {
    const char *under = getenv("STALLED"), *flag = getenv("STALLED_WHILE");
    if (!under || !path || strncmp(path, under, strlen(under))) return;
    while (!syscall(SYS_faccessat, 0, flag, 0)) nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
}

#define STALLING(name)                                                          \
    long name(const char *path, long a, long b) {                               \
        stall(path);                                                            \
        long (*real)(const char *, long, long) = dlsym(RTLD_NEXT, #name);       \
        return real(path, a, b);                                                \
    }

STALLING(open)
STALLING(open64)
STALLING(opendir)
STALLING(stat64)
STALLING(mkdir)
