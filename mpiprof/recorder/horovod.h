/* Horovod: when this rank submits each tensor, and which MPI calls are only its polling. The probe sets it up. */
#pragma once
#include "mpi_function.h"

#define UNSTATED (-1) /* a size or a root */

/* `facts` is JSON members that say who is in a process set, the same on all of them. NULL forgets the set. */
EXPORT void mpiprof_horovod_describe_set(int set, const char *facts);

/* Opens a range, which mpiprof_horovod_done ends from any thread. */
EXPORT uint64_t mpiprof_horovod_submit(const char *operation, const char *name, size_t name_length, int set,
                                       int64_t bytes, int root);
EXPORT void mpiprof_horovod_done(uint64_t submission);

/* The fallback: tensors that all ranks had ready in that cycle of Horovod's, while no named one was in flight. */
bool horovod_has_named_submissions(void);
void horovod_record_unnamed(uint64_t cycle, uint64_t start_ns, uint64_t end_ns);

/* Called before Horovod starts its thread. `python_state` gives NULL on a thread that is not Python's. */
EXPORT void mpiprof_horovod_expect_thread(void *(*python_state)(void));
extern bool horovod_is_loaded;

/* Whether Horovod's thread makes this call only to ask who has what ready. If so, horovod_poll must make it. */
bool horovod_is_polling(struct call call);
int horovod_poll(struct call call);
