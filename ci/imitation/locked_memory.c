/* A NIC's queues lie in the program's memory, which `ib_umem_get` (the kernel's core/umem.c) pins
 * and charges to the locked-memory limit. Soft-RoCE's are the kernel's, and cost nothing. */
#include "imitation.h"

#include <linux/capability.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic size_t charged;

static size_t bytes(size_t entries) {
    return roundup(entries * 64, 4096);
}

static bool may_exceed_limit(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    return !syscall(SYS_capget, &header, sets) && (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

/* The bytes that the process's registrations have pinned. */
static size_t pinned(void) {
    size_t kibibytes = 0;
    char line[256];
    FILE *status = fopen("/proc/self/status", "re");
    if (!status) return 0;
    while (fgets(line, sizeof line, status) && sscanf(line, "VmPin: %zu", &kibibytes) != 1) {}
    fclose(status);
    return kibibytes * 1024;
}

bool charge(size_t entries) {
    size_t total = charged += bytes(entries);
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == RLIM_INFINITY || may_exceed_limit() || total + pinned() <= limit.rlim_cur) return true;
    refund(entries);
    return false;
}

void refund(size_t entries) {
    charged -= bytes(entries);
}
