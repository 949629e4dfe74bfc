/* Finding the calls that this layer hides, and stopping when it cannot go on. */
#include "imitation.h"

#include <dlfcn.h>
#include <stdio.h>

void *next_symbol(const char *name) {
    /* The classic verbs also exist at version 1.0, with other structures. */
    void *symbol = dlvsym(RTLD_NEXT, name, "IBVERBS_1.1");
    if (!symbol) symbol = dlsym(RTLD_NEXT, name);
    if (!symbol) give_up(dlerror());
    return symbol;
}

void give_up(const char *what) {
    fprintf(stderr, "imitation: %s\n", what);
    abort();
}

void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory) give_up("out of memory");
    return memory;
}
