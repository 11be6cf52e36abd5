/* Only the process itself can stop nvprof's trace. In Python the probe does; in a compiled MPI program, this timer. */
#include "platform.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef OLDEST
OLDEST(pthread_create)
OLDEST(pthread_detach)
#endif

#define POLL_MICROSECONDS 100000

static unsigned limit_s;

/* cuProfilerStop acts on the calling thread's context, so this thread borrows each one that the program has. */
static int for_each_context(void *driver, bool stop) {
    int (*count_devices)(int *) = dlsym(driver, "cuDeviceGetCount");
    int (*get_state)(int, unsigned *, int *) = dlsym(driver, "cuDevicePrimaryCtxGetState");
    int (*retain)(void **, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
    int (*release)(int) = dlsym(driver, "cuDevicePrimaryCtxRelease");
    int (*make_current)(void *) = dlsym(driver, "cuCtxSetCurrent");
    int (*stop_profiler)(void) = dlsym(driver, "cuProfilerStop");
    int devices = 0, contexts = 0;
    if (!count_devices || !get_state || !retain || !release || !make_current || !stop_profiler) return 0;
    if (count_devices(&devices)) return 0;
    for (int device = 0; device < devices; device++) {
        unsigned flags;
        int is_active = 0;
        void *context;
        if (get_state(device, &flags, &is_active) || !is_active) continue;
        contexts++;
        if (!stop || retain(&context, device)) continue;
        if (!make_current(context)) stop_profiler();
        make_current(NULL);
        release(device);
    }
    return contexts;
}

static void *stop_in_time(void *unused) {
    void *driver = NULL;
    while (!driver || !for_each_context(driver, false)) {
        usleep(POLL_MICROSECONDS);
        if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOLOAD | RTLD_LAZY);
    }
    sleep(limit_s);
    for_each_context(driver, true);
    return unused;
}

__attribute__((constructor)) static void start_timer(void) {
    const char *limit = getenv("MPIPROF_NVPROF_SECONDS");
    if (!limit || !dlsym(RTLD_NEXT, "PMPI_Init")) return;
    for (; *limit >= '0' && *limit <= '9'; limit++) limit_s = limit_s * 10 + (unsigned)(*limit - '0');
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before); /* The job's signals are for its own threads. */
    if (!pthread_create(&thread, NULL, stop_in_time, NULL)) pthread_detach(thread);
    sigprocmask(SIG_SETMASK, &before, NULL);
}
