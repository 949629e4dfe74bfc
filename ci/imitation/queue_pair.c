/* Queue pairs: the capacities that they are given, and their changes of state. */
#include "imitation.h"

#include <search.h>

static void *pairs;
static pthread_mutex_t pairs_lock = PTHREAD_MUTEX_INITIALIZER;

static int compare(const void *left, const void *right) {
    const struct queue_pair *a = left, *b = right;
    if (a->device != b->device) return a->device > b->device ? 1 : -1;
    return (a->number > b->number) - (a->number < b->number);
}

/* The caller holds `pairs_lock`. */
static struct queue_pair *find(struct ibv_device *device, uint32_t number) {
    struct queue_pair key;
    key.device = device;
    key.number = number;
    struct queue_pair **node = tfind(&key, &pairs, compare);
    return node ? *node : NULL;
}

struct queue_pair *queue_pair_of(struct ibv_qp *qp) {
    pthread_mutex_lock(&pairs_lock);
    struct queue_pair *pair = find(qp->context->device, qp->qp_num);
    pthread_mutex_unlock(&pairs_lock);
    if (!pair) give_up("a queue pair was not made through this layer");
    return pair;
}

bool is_datagram(struct ibv_device *device, uint32_t number, uint16_t *lid) {
    pthread_mutex_lock(&pairs_lock);
    struct queue_pair *pair = find(device, number);
    bool datagram = pair && pair->type == IBV_QPT_UD;
    if (datagram) *lid = pair->lid;
    pthread_mutex_unlock(&pairs_lock);
    return datagram;
}

int partition_of(struct ibv_device *device, uint32_t number) {
    pthread_mutex_lock(&pairs_lock);
    struct queue_pair *pair = find(device, number);
    int index = pair ? pair->partition_index : -1;
    pthread_mutex_unlock(&pairs_lock);
    return index;
}

static int refusal(const struct ibv_qp_init_attr *init) {
    const struct ibv_qp_cap *asked = &init->cap;
    if ((init->qp_type == IBV_QPT_UC && !profile->uc) || (init->qp_type == IBV_QPT_UD && !profile->ud))
        return EOPNOTSUPP;
    if (MAX(asked->max_send_wr, asked->max_recv_wr) > profile->max_depth ||
        MAX(asked->max_send_sge, asked->max_recv_sge) > profile->max_segments ||
        (asked->max_inline_data > profile->max_inline && profile->inline_habit != INLINE_CUT))
        return EINVAL;
    /* `mlx5_calc_sq_size` gives each request of a connection room for a window's bind, within a limit on 64-byte blocks. */
    uint32_t request = 192 + MAX(16 * asked->max_send_sge, asked->max_inline_data + 4);
    if (profile->counts_blocks && init->qp_type != IBV_QPT_UD &&
        (uint64_t)asked->max_send_wr * howmany(request, 64) > profile->max_depth)
        return EINVAL;
    return 0;
}

static uint32_t granted_depth(uint32_t asked) {
    return asked && profile->rounds_depths ? MAX(power_of_two(asked), profile->min_depth) : asked;
}

static uint32_t granted_inline(uint32_t asked) {
    /* `mlx5_calc_sq_size` gives all that is left of the 64-byte blocks after the headers. */
    enum { HEADERS = 196 };
    if (profile->inline_habit == INLINE_ROUNDED_UP) asked = roundup(asked + HEADERS, 64) - HEADERS;
    /* hns's `get_max_inline_data` rounds up, and then cuts without a word. */
    if (profile->inline_habit == INLINE_CUT && asked) asked = power_of_two(MIN(asked, profile->max_inline));
    return MIN(asked, profile->max_inline);
}

static size_t entries(const struct ibv_qp_cap *granted) {
    return granted->max_send_wr + granted->max_recv_wr;
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    count(CREATE_QP);
    int error = refusal(init);
    if (error) return profile->refuses_without_errno ? NULL : null_with(error);
    struct ibv_qp_cap granted = init->cap;
    granted.max_send_wr = granted_depth(granted.max_send_wr);
    granted.max_recv_wr = init->srq ? 0 : granted_depth(granted.max_recv_wr);
    granted.max_inline_data = granted_inline(granted.max_inline_data);
    if (!charge(entries(&granted))) return null_with(ENOMEM);

    struct ibv_qp_init_attr real = *init;
    real.cap = granted;
    struct ibv_pd *domain = real_domain(pd);
    if (init->srq) join_domain(domain, init->srq->pd);
    struct ibv_qp *qp = REAL(ibv_create_qp)(host_domain(domain), &real);
    if (!qp) {
        refund(entries(&granted));
        return NULL;
    }
    init->cap = granted;
    struct queue_pair *pair = allocate(sizeof *pair);
    *pair = (struct queue_pair){
        .device = pd->context->device, .number = qp->qp_num, .type = init->qp_type, .granted = granted,
        .lid = profile->infiniband && init->qp_type == IBV_QPT_UD ? port_lid(pd->context) : 0,
        .options = habit("OPTIONS") ?: 7, .partition_index = -1, .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    /* Soft-RoCE hands numbers out in a cycle, so the last holder of this one left long ago. */
    pthread_mutex_lock(&pairs_lock);
    if (!tsearch(pair, &pairs, compare)) give_up("out of memory");
    pthread_mutex_unlock(&pairs_lock);
    return qp;
}

static void purge(struct ibv_cq *sends, struct ibv_cq *receives, uint32_t number) {
    purge_completions(sends, number);
    if (receives != sends) purge_completions(receives, number);
}

EXPORT int ibv_destroy_qp(struct ibv_qp *qp) {
    struct queue_pair *pair = queue_pair_of(qp);
    struct ibv_cq *sends = qp->send_cq, *receives = qp->recv_cq;
    int error = REAL(ibv_destroy_qp)(qp);
    if (error) return error;
    purge(sends, receives, pair->number);
    pthread_mutex_lock(&pairs_lock);
    tdelete(pair, &pairs, compare);
    pthread_mutex_unlock(&pairs_lock);
    refund(entries(&pair->granted));
    free(pair);
    return 0;
}

/* `irdma_modify_qp_roce` moves the hardware to ERR for a RESET, and refuses to leave it. It notes
 * the state that was asked for all the same, and that is what a query reports. */
static int reset_to_error(struct ibv_qp *qp, struct queue_pair *pair) {
    if (pair->state == IBV_QPS_RESET) return 0;
    int error = modify_as_nic(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    if (error) return error;
    pair->stuck = true;
    pair->state = IBV_QPS_RESET;
    return 0;
}

/* The caller holds the queue pair's lock. */
static int modify(struct ibv_qp *qp, struct queue_pair *pair, const struct ibv_qp_attr *asked, int asked_mask) {
    struct ibv_qp_attr attr = *asked;
    int mask = asked_mask, error;
    enum ibv_qp_state to = mask & IBV_QP_STATE ? attr.qp_state : pair->state;
    if (to == IBV_QPS_RESET && profile->resets_to_error) return reset_to_error(qp, pair);
    if (pair->stuck || (to == IBV_QPS_SQD && !profile->drains)) return EINVAL;
    if (mask & IBV_QP_ACCESS_FLAGS) {
        if ((attr.qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC) && profile->refuses_atomic_access) return EOPNOTSUPP;
        if (!profile->atomics) attr.qp_access_flags &= ~IBV_ACCESS_REMOTE_ATOMIC;
        /* Older forms of `bnxt_re_modify_qp`, in the kernel's hw/bnxt_re, add these whatever is asked. */
        if (profile->grants_access) attr.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
        /* `irdma_modify_qp_roce` only ever sets these bits, and one bit serves both kinds of write. */
        if (profile->keeps_access) {
            if (attr.qp_access_flags & IBV_ACCESS_LOCAL_WRITE) attr.qp_access_flags |= IBV_ACCESS_REMOTE_WRITE;
            attr.qp_access_flags |= pair->access;
        }
    }
    if ((mask & IBV_QP_TIMEOUT) && attr.timeout) attr.timeout = MAX(attr.timeout, profile->least_ack_timeout);
    if (profile->infiniband && (error = to_soft_roce(qp, &pair->shown, &attr, &mask))) return error;
    if (pair->state == IBV_QPS_RESET) keep_reset(qp);
    if ((error = modify_as_nic(qp, &attr, mask))) return error;

    if (to == IBV_QPS_RTS && pair->state == IBV_QPS_SQD) resume_sends(qp);
    pair->state = to;
    if (pair->next_options) pair->options = pair->next_options;
    pair->next_options = 0;
    if (mask & IBV_QP_ACCESS_FLAGS) pair->access = attr.qp_access_flags;
    if (mask & IBV_QP_PKEY_INDEX) pair->partition_index = asked->pkey_index;
    copy_shown(&pair->shown, asked, asked_mask);
    if (to == IBV_QPS_RESET) {
        pair->partition_index = -1;
        purge(qp->send_cq, qp->recv_cq, qp->qp_num);
    }
    return 0;
}

EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    count(MODIFY_QP);
    struct queue_pair *pair = queue_pair_of(qp);
    pthread_mutex_lock(&pair->lock);
    int error = modify(qp, pair, attr, mask);
    pthread_mutex_unlock(&pair->lock);
    return error;
}

EXPORT int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init) {
    count(QUERY_QP);
    struct queue_pair *pair = queue_pair_of(qp);
    pthread_mutex_lock(&pair->lock);
    int error = REAL(ibv_query_qp)(qp, attr, mask, init);
    if (!error) {
        attr->cap = init->cap = pair->granted;
        if (pair->state == IBV_QPS_RESET) attr->qp_state = attr->cur_qp_state = IBV_QPS_RESET;
        copy_shown(attr, &pair->shown, profile->infiniband ? ~0 : IBV_QP_TIMEOUT);
        attr->ah_attr.sl = pair->shown.ah_attr.sl;
        /* `set_qpc_atomic_flags`, in the kernel's hw/mlx5/qp.c, gives these only with a responder depth. */
        if (profile->masks_reads && pair->state == IBV_QPS_INIT) attr->qp_access_flags &= IBV_ACCESS_REMOTE_WRITE;
    }
    pthread_mutex_unlock(&pair->lock);
    return error;
}

/* As in mlx5/verbs.c, options take effect at the next edge, and until then a query gives none. */
enum { MELLANOX = 0x15b3 };

EXPORT int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
    if (!profile->negotiates_options) return EOPNOTSUPP;
    struct queue_pair *pair = queue_pair_of(qp);
    *ece = (struct ibv_ece){.vendor_id = MELLANOX, .options = pair->next_options ? 0 : pair->options};
    return 0;
}

EXPORT int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
    if (!profile->negotiates_options || !ece->vendor_id) return EOPNOTSUPP;
    if (ece->vendor_id != MELLANOX) return EINVAL;
    struct queue_pair *pair = queue_pair_of(qp);
    pair->options = pair->next_options = pair->options & ece->options;
    return 0;
}
