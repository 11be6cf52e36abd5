/* Stands in for libcuda.so.1: two GPUs, of which the second has a context. */
#include <stdio.h>

static __thread void *current;
static int context;

int cuDeviceGetCount(int *count) { return *count = 2, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = device, 0; }
int cuDevicePrimaryCtxRetain(void **retained, int device) { return *retained = &context, device ? 0 : puts("woke 0"); }
int cuDevicePrimaryCtxRelease(int device) { return !device; }
int cuCtxSetCurrent(void *chosen) { return current = chosen, 0; }
int cuProfilerStop(void) { return puts(current == &context ? "stopped" : "no context"), fflush(stdout); }
