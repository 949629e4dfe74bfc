/* Completion queues: their sizes and vectors, and what their entries say. */
#include "imitation.h"

#include <search.h>

struct completion_queue {
    struct ibv_cq *cq;
    int vector, charged;
    /* The parent domain that it was made in, if any. */
    struct ibv_pd *parent;
    /* This lock keeps completions in order while they are moved to `kept`. */
    pthread_mutex_t lock;
    /* The completions that a purge had to take from Soft-RoCE, and that belong to others. */
    struct ibv_wc *kept;
    int kept_count;
};

static void *queues;
static pthread_mutex_t queues_lock = PTHREAD_MUTEX_INITIALIZER;

static int compare(const void *left, const void *right) {
    const struct completion_queue *a = left, *b = right;
    return (a->cq > b->cq) - (a->cq < b->cq);
}

static struct completion_queue *queue_of(struct ibv_cq *cq) {
    struct completion_queue key = {.cq = cq};
    pthread_mutex_lock(&queues_lock);
    struct completion_queue **node = tfind(&key, &queues, compare), *queue = node ? *node : NULL;
    pthread_mutex_unlock(&queues_lock);
    if (!queue) give_up("a completion queue was not made through this layer");
    return queue;
}

static int granted_size(int asked) {
    /* Soft-RoCE refuses what is above this. */
    enum { MOST = 32767 };
    if (asked < 1 || asked > MOST || profile->completion_queue_size == SIZE_EXACT) return asked;
    if (profile->completion_queue_size == SIZE_BELOW_POWER_OF_TWO) return power_of_two(asked + 1) - 1;
    return MIN(MAX(power_of_two(asked), profile->min_depth), MOST);
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int asked, void *cq_context,
                                    struct ibv_comp_channel *channel, int vector) {
    count(CREATE_CQ);
    int size = granted_size(asked);
    if (size < 1 || vector < 0 || vector >= VECTORS) return null_with(EINVAL);
    if (!charge(size)) return null_with(ENOMEM);
    struct ibv_cq *cq = REAL(ibv_create_cq)(context, size, cq_context, channel, 0);
    if (!cq) {
        refund(size);
        return NULL;
    }
    cq->cqe = size;
    struct completion_queue *queue = allocate(sizeof *queue);
    *queue = (struct completion_queue){.cq = cq, .vector = vector, .charged = size, .lock = PTHREAD_MUTEX_INITIALIZER};
    pthread_mutex_lock(&queues_lock);
    if (!tsearch(queue, &queues, compare)) give_up("out of memory");
    pthread_mutex_unlock(&queues_lock);
    return cq;
}

EXPORT int ibv_resize_cq(struct ibv_cq *cq, int asked) {
    count(RESIZE_CQ);
    if (!profile->resizes) return EOPNOTSUPP;
    struct completion_queue *queue = queue_of(cq);
    int size = granted_size(asked);
    if (size < 1) return EINVAL;
    if (!charge(size)) return ENOMEM;
    int error = REAL(ibv_resize_cq)(cq, size);
    refund(error ? size : queue->charged);
    if (!error) cq->cqe = queue->charged = size;
    return error;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *cq) {
    struct completion_queue *queue = queue_of(cq);
    /* It leaves the table first, since another thread may be given its address once it is freed. */
    pthread_mutex_lock(&queues_lock);
    tdelete(queue, &queues, compare);
    pthread_mutex_unlock(&queues_lock);
    int error = REAL(ibv_destroy_cq)(cq);
    if (error) {
        pthread_mutex_lock(&queues_lock);
        if (!tsearch(queue, &queues, compare)) give_up("out of memory");
        pthread_mutex_unlock(&queues_lock);
        return error;
    }
    refund(queue->charged);
    leave_parent(queue->parent);
    free(queue->kept);
    free(queue);
    return 0;
}

void join_parent(struct ibv_cq *cq, struct ibv_pd *parent) {
    queue_of(cq)->parent = parent;
}

EXPORT int imitation_cq_vector(struct ibv_cq *cq) {
    return queue_of(cq)->vector;
}

static void disguise(struct ibv_device *device, struct ibv_wc *completion) {
    if (completion->status != IBV_WC_SUCCESS || !(completion->opcode & IBV_WC_RECV)) return;
    correct_flags(completion);
    if (profile->infiniband) completion->wc_flags &= ~IBV_WC_GRH;
    uint16_t own_lid;
    if (!is_datagram(device, completion->qp_num, &own_lid)) return;
    /* The entry does not say which port sent it, so on InfiniBand it is taken to be the receiver's. */
    completion->slid = profile->infiniband ? own_lid : profile->junk_lid;
    completion->sl = profile->infiniband ? 0 : profile->packet_type;
    completion->dlid_path_bits = habit("PATH_BITS");
}

int poll_completions(struct ibv_cq *cq, int room, struct ibv_wc *out) {
    struct completion_queue *queue = queue_of(cq);
    pthread_mutex_lock(&queue->lock);
    int taken = MIN(room, queue->kept_count);
    if (taken > 0) {
        queue->kept_count -= taken;
        memcpy(out, queue->kept, taken * sizeof *out);
        memmove(queue->kept, queue->kept + taken, queue->kept_count * sizeof *out);
    }
    /* Soft-RoCE's poll cannot fail. */
    taken += soft_roce.poll_cq(cq, room - taken, out + taken);
    pthread_mutex_unlock(&queue->lock);
    for (int index = 0; index < taken; index++) disguise(cq->context->device, &out[index]);
    return taken;
}

/* This does what `mlx5_cq_clean`, `bnxt_re_cleanup_cq`, `hns_roce_v2_cq_clean` and
 * `irdma_clean_cqes` do in their providers. */
void purge_completions(struct ibv_cq *cq, uint32_t number) {
    struct completion_queue *queue = queue_of(cq);
    pthread_mutex_lock(&queue->lock);
    int total = queue->kept_count;
    for (struct ibv_wc next; soft_roce.poll_cq(cq, 1, &next) == 1;) {
        queue->kept = reallocarray(queue->kept, power_of_two(total + 1), sizeof next);
        if (!queue->kept) give_up("out of memory");
        queue->kept[total++] = next;
    }
    queue->kept_count = 0;
    for (int index = 0; index < total; index++)
        if (queue->kept[index].qp_num != number) queue->kept[queue->kept_count++] = queue->kept[index];
    pthread_mutex_unlock(&queue->lock);
}
