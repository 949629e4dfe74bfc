/* Posting: requests are held to the capacities that came back, and translated for Soft-RoCE. A
 * queue's depth is left to Soft-RoCE, whose ring may be up to twice as deep. */
#include "imitation.h"

static bool is_atomic(const struct ibv_send_wr *request) {
    return request->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

/* Returns the error with which the provider refuses this request, or makes it one for Soft-RoCE. */
static int translate(const struct queue_pair *pair, struct ibv_send_wr *request) {
    if ((uint32_t)request->num_sge > pair->granted.max_send_sge) return profile->oversize_error;
    if (is_atomic(request) && !profile->atomics) return EINVAL;
    if (request->send_flags & IBV_SEND_INLINE) {
        if (profile->inlines_first_segment) request->num_sge = MIN(request->num_sge, 1);
        uint64_t length = 0;
        for (int index = 0; index < request->num_sge; index++) length += request->sg_list[index].length;
        if (length > pair->granted.max_inline_data) return profile->oversize_error;
    }
    /* Soft-RoCE stalls if it must repeat a fenced request that a READ follows. With no loss it serves READs in
     * order anyway. But their bytes may land later than a bare immediate, which announces them, so that keeps its fence. */
    enum ibv_wr_opcode opcode = request->opcode;
    if (opcode != IBV_WR_RDMA_WRITE_WITH_IMM || request->num_sge) request->send_flags &= ~IBV_SEND_FENCE;
    if (pair->type == IBV_QPT_UD) {
        if (profile->infiniband)
            request->wr.ud.remote_qkey = real_queue_key(request->wr.ud.remote_qkey, pair->partition_index);
    } else if (is_atomic(request)) {
        request->wr.atomic.rkey = real_key(request->wr.atomic.rkey);
    } else if (opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
        request->wr.rdma.rkey = real_key(request->wr.rdma.rkey);
    }
    return 0;
}

int post_sends(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
    const struct queue_pair *pair = queue_pair_of(qp);
    size_t total = 0, accepted = 0;
    for (struct ibv_send_wr *request = first; request; request = request->next) total++;

    /* The program's chain must stay as it is, so Soft-RoCE is given a copy. */
    struct ibv_send_wr *copies = allocate((total + 1) * sizeof *copies), *refused = first;
    int error = 0;
    for (; refused; refused = refused->next, accepted++) {
        copies[accepted] = *refused;
        copies[accepted].next = NULL;
        if ((error = translate(pair, &copies[accepted]))) break;
        if (accepted) copies[accepted - 1].next = &copies[accepted];
    }
    struct ibv_send_wr *bad_copy = NULL;
    int real_error = accepted ? soft_roce.post_send(qp, copies, &bad_copy) : 0;
    if (real_error) {
        error = real_error;
        refused = bad_copy ? first : NULL;
        for (struct ibv_send_wr *copy = copies; refused && copy != bad_copy; copy++) refused = refused->next;
    }
    free(copies);
    if (error) *bad = refused;
    return error;
}

int post_receives(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad) {
    struct queue_pair *pair = queue_pair_of(qp);
    int error = 0;
    for (struct ibv_recv_wr *request = first; request && !error; request = request->next) {
        struct ibv_recv_wr alone = *request, *ignored;
        alone.next = NULL;
        bool fits = (uint32_t)alone.num_sge <= pair->granted.max_recv_sge;
        error = fits ? soft_roce.post_recv(qp, &alone, &ignored) : EINVAL;
        if (error) *bad = request;
    }
    pthread_mutex_lock(&pair->lock);
    flush_if_failed(qp);
    pthread_mutex_unlock(&pair->lock);
    return error;
}
