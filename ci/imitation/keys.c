/* Registration. mlx5 keeps a deregistered key in a cache and hands it out next, with the same low
 * byte (the kernel's hw/mlx5/mr.c). Soft-RoCE never does, so the program is given a key of this
 * layer's, which each post turns into the real key of whichever region has it then. */
#include "imitation.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Soft-RoCE's keys never have the top bit, so those of windows pass through as they are. */
#define OURS 0x80000000u
enum { SLOTS = 1 << 20, LOW_BYTE = 0x5a };

/* All of the guest's processes share this, since the one that posts may not be the key's owner. */
static struct {
    _Atomic uint32_t slots_used, real[SLOTS];
} *table;

/* The free keys, newest first. Each goes back to its own context, so that tests which run side by
 * side do not take each other's. */
static struct free_key {
    struct ibv_context *context;
    uint32_t key;
    struct free_key *next;
} *free_keys;
static pthread_mutex_t free_keys_lock = PTHREAD_MUTEX_INITIALIZER;

void map_keys(void) {
    char name[48];
    snprintf(name, sizeof name, "/rdma-imitation-keys-%u", geteuid());
    int file = shm_open(name, O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof *table)) give_up("cannot open the table of keys in /dev/shm");
    table = mmap(NULL, sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (table == MAP_FAILED) give_up("cannot map the table of keys");
    close(file);
}

static uint32_t slot_of(uint32_t key) {
    return (key & ~OURS) >> 8;
}

uint32_t real_key(uint32_t key) {
    bool ours = table && (key & OURS) && (key & 0xff) == LOW_BYTE && slot_of(key) < SLOTS;
    return ours ? table->real[slot_of(key)] : key;
}

static uint32_t take_key(struct ibv_context *context) {
    pthread_mutex_lock(&free_keys_lock);
    struct free_key **link = &free_keys;
    while (*link && (*link)->context != context) link = &(*link)->next;
    struct free_key *found = *link;
    if (found) *link = found->next;
    pthread_mutex_unlock(&free_keys_lock);
    if (found) {
        uint32_t key = found->key;
        free(found);
        return key;
    }
    uint32_t slot = table->slots_used++;
    if (slot >= SLOTS) give_up("the table of keys is full");
    return OURS | slot << 8 | LOW_BYTE;
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova,
                                       unsigned access) {
    count(REG_MR);
    if (access & IBV_ACCESS_RELAXED_ORDERING) count(REG_RELAXED);
    if (habit("LARGEST_REGION") && length > habit("LARGEST_REGION")) return null_with(ENOMEM);
    struct ibv_mr *mr = REAL(ibv_reg_mr_iova2)(host_domain(pd), start, length, iova, access);
    unsigned remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    if (mr && profile->reuses_keys && (access & remote)) {
        uint32_t key = take_key(pd->context);
        table->real[slot_of(key)] = mr->rkey;
        mr->rkey = key;
    }
    return mr;
}

EXPORT struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, int access) {
    return ibv_reg_mr_iova2(pd, start, length, iova, access);
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
}

/* A memfd stands for a dma-buf. As `ib_umem_dmabuf_map_pages` does, this maps all of it for any range. */
EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int file,
                                        int access) {
    if (!profile->dma_bufs) return null_with(EOPNOTSUPP);
    struct stat whole;
    if (fcntl(file, F_GET_SEALS) < 0 || fstat(file, &whole) || offset + length > (uint64_t)whole.st_size)
        return null_with(EINVAL);
    char *start = mmap(NULL, whole.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (start == MAP_FAILED) return NULL;
    struct ibv_mr *mr = ibv_reg_mr_iova2(pd, start + offset, length, iova, access);
    /* The pages stay pinned, and the CPU has no way to them. */
    munmap(start, whole.st_size);
    if (mr) mr->addr = (void *)offset;
    return mr;
}

/* No mapping lies as low as the offsets that tests use. */
bool is_dma_buf(const struct ibv_mr *mr) {
    return mr && (uintptr_t)mr->addr < 1 << 16;
}

EXPORT int ibv_dereg_mr(struct ibv_mr *mr) {
    count(DEREG_MR);
    struct free_key freed = {.context = mr->context, .key = mr->rkey};
    int error = REAL(ibv_dereg_mr)(mr);
    if (error || !(freed.key & OURS)) return error;
    /* Until the key is taken again, its slot keeps the dead real key, which Soft-RoCE refuses. */
    struct free_key *newest = allocate(sizeof *newest);
    pthread_mutex_lock(&free_keys_lock);
    freed.next = free_keys;
    *newest = freed;
    free_keys = newest;
    pthread_mutex_unlock(&free_keys_lock);
    return 0;
}
