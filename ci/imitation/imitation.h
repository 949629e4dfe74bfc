/* A preloaded layer that makes Soft-RoCE answer as a NIC's driver does. Data still moves through
 * Soft-RoCE, so no limit here can be above its own. Sources are named as paths in rdma-core's
 * providers (version 65), or as "kernel" paths in Linux 6.12's drivers/infiniband. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* The header wraps these calls in macros, and this layer defines the calls themselves. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define EXPORT __attribute__((visibility("default")))

/* profiles.c */

enum inline_habit { INLINE_ROUNDED_UP, INLINE_EXACT, INLINE_CUT };
enum queue_size { SIZE_BELOW_POWER_OF_TWO, SIZE_POWER_OF_TWO, SIZE_EXACT };
enum windows { WINDOWS_NONE, WINDOWS_ONLY_ADVERTISED, WINDOWS_TYPE_1, WINDOWS_BOTH };

struct profile {
    const char *name;
    uint32_t vendor, part;
    uint32_t max_inline, max_segments, max_depth, min_depth;
    enum inline_habit inline_habit;
    enum queue_size completion_queue_size;
    enum windows windows;
    /* The error of a post that has too much inline data or too many segments. */
    int oversize_error;
    /* The `sl` of a RoCE v2 datagram's completion, and its `slid`. */
    uint8_t packet_type;
    uint16_t junk_lid;
    bool atomics, uc, ud, shared_receives, resizes, drains, infiniband;
    bool rounds_depths, refuses_without_errno, refuses_atomic_access, inlines_first_segment;
    bool grants_access, keeps_access, resets_to_error, reuses_keys;
    bool extended_polling, timestamps, thread_domains, advertises_paging;
    /* Those of mlx5 alone. */
    bool masks_reads, counts_blocks, negotiates_options, dma_bufs;
    uint8_t least_ack_timeout;
};

extern const struct profile *profile;

/* The number in the variable WITH_RDMA_`name`, or 0. A test asks so for what only some machines have. */
uint64_t habit(const char *name);

/* interpose.c */

void *next_symbol(const char *name);
_Noreturn void give_up(const char *what);
void *allocate(size_t size);

/* The definition that this layer hides, looked up once. */
#define REAL(name)                                                       \
    ({                                                                   \
        static void *_Atomic found;                                      \
        if (!found) found = next_symbol(#name);                          \
        (__typeof__(&name))found;                                        \
    })

static inline void *null_with(int error) {
    errno = error;
    return NULL;
}

static inline int minus_one_with(int error) {
    errno = error;
    return -1;
}

static inline uint32_t power_of_two(uint32_t least) {
    uint32_t power = 1;
    while (power < least) power *= 2;
    return power;
}

/* counts.c */

enum verb {
    QUERY_QP, MODIFY_QP, REG_MR, DEREG_MR, RESIZE_CQ, CREATE_AH, CREATE_CQ, CREATE_QP, QUERY_PORT, LISTEN,
    DEALLOC_TD, UNLOCKED_QUEUE, REG_RELAXED, RESOLVE_ROUTE, CONNECT, LISTEN_IN_CLASS, VERBS
};
void count(enum verb verb);

/* device.c */

enum { VECTORS = 8 };
/* Soft-RoCE's own data path, which is the same for every context. */
extern struct ibv_context_ops soft_roce;

/* extended.c */

void extend(struct verbs_context *verbs);
/* The protection domain that a parent domain stands for. Any other is returned as it is. */
struct ibv_pd *real_domain(struct ibv_pd *pd);
void leave_parent(struct ibv_pd *pd);

/* unusable_device.c */

struct ibv_context *open_listed(struct ibv_device *device);
bool is_unusable(struct ibv_context *context);

/* locked_memory.c */

/* Charges a queue of this many entries to the locked-memory limit, or returns false. */
bool charge(size_t entries);
void refund(size_t entries);

/* completion_queue.c */

int poll_completions(struct ibv_cq *cq, int room, struct ibv_wc *out);
void join_parent(struct ibv_cq *cq, struct ibv_pd *parent);
void purge_completions(struct ibv_cq *cq, uint32_t number);

/* queue_pair.c */

struct queue_pair {
    struct ibv_device *device;
    uint32_t number;
    enum ibv_qp_type type;
    struct ibv_qp_cap granted;
    /* The LID of a datagram queue pair's port, on InfiniBand. */
    uint16_t lid;
    /* The P_Key index, or -1 in RESET. */
    _Atomic int partition_index;
    /* This lock orders changes of state, and guards the fields below it. */
    pthread_mutex_t lock;
    /* The state that the program last asked for. The device may have failed since. */
    enum ibv_qp_state state;
    /* Whether a RESET was taken as a move to ERR. */
    bool stuck;
    unsigned access;
    /* Its vendor's options for the connection: those that it has, and those that its next edge will keep of them. */
    uint32_t options, next_options;
    /* What the program set, where Soft-RoCE was given something else or does not tell. */
    struct ibv_qp_attr shown;
};

struct queue_pair *queue_pair_of(struct ibv_qp *qp);
/* These two may be asked about any number, since they keep no pointer to the queue pair. */
bool is_datagram(struct ibv_device *device, uint32_t number, uint16_t *lid);
/* The P_Key index of one of this process's queue pairs, or -1 if it has none. */
int partition_of(struct ibv_device *device, uint32_t number);

/* shared_receives.c */

void join_domain(struct ibv_pd *domain, struct ibv_pd *host);
/* The domain in which Soft-RoCE makes what is asked for in `domain`. */
struct ibv_pd *host_domain(struct ibv_pd *domain);
void forget_domain(struct ibv_pd *domain);

/* posting.c */

int post_sends(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad);
int post_receives(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad);

/* soft_roce.c */

int modify_as_nic(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask);
void keep_reset(struct ibv_qp *qp);
void resume_sends(struct ibv_qp *qp);
void flush_if_failed(struct ibv_qp *qp);
void correct_flags(struct ibv_wc *completion);

/* keys.c */

void map_keys(void);
uint32_t real_key(uint32_t key);
bool is_dma_buf(const struct ibv_mr *mr);

/* infiniband.c */

enum { CM_PARTITION_INDEX = 2, CM_PARTITION = 0x8002, CM_GROUP_LID = 0xc002 };
uint16_t port_lid(struct ibv_context *context);
void show_port(struct ibv_context *context, struct ibv_port_attr *attr);
/* Turns one of Soft-RoCE's GIDs into the InfiniBand one, and returns the LID that goes with it. */
uint16_t show_gid(union ibv_gid *gid);
void show_path(struct ibv_ah_attr *path);
int to_soft_roce(struct ibv_qp *qp, const struct ibv_qp_attr *shown, struct ibv_qp_attr *attr, int *mask);
void copy_shown(struct ibv_qp_attr *to, const struct ibv_qp_attr *from, int mask);
uint32_t real_queue_key(uint32_t key, uint16_t partition_index);

/* failover.c */

void note_listener(struct rdma_cm_id *id);
/* Returns false if the event is one that a listener would no longer get, and disposes of it. */
bool survives_failover(struct rdma_cm_event *event);
