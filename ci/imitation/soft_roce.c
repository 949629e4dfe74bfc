/* Hiding the ways in which Soft-RoCE differs from every NIC. A program that cannot recognise it
 * does not work round them. The caller holds the queue pair's lock. */
#include "imitation.h"

static int move_to(struct ibv_qp *qp, enum ibv_qp_state state) {
    return REAL(ibv_modify_qp)(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

static bool has_failed(struct ibv_qp *qp) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    return !REAL(ibv_query_qp)(qp, &attr, IBV_QP_STATE, &init) && attr.qp_state == IBV_QPS_ERR;
}

static int reset(struct ibv_qp *qp) {
    /* While it drains, Soft-RoCE leaves SQD only for ERR. */
    int error = move_to(qp, IBV_QPS_RESET);
    if (error && !move_to(qp, IBV_QPS_ERR)) error = move_to(qp, IBV_QPS_RESET);
    /* Without a second RESET, on empty queues, the slots of old sends run again after the next RTS. */
    return error ? error : move_to(qp, IBV_QPS_RESET);
}

int modify_as_nic(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    if (mask == IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET) return reset(qp);
    return REAL(ibv_modify_qp)(qp, attr, mask);
}

/* An access error that raced a RESET can put the queue pair back in ERR. */
void keep_reset(struct ibv_qp *qp) {
    if (has_failed(qp)) reset(qp);
}

/* Soft-RoCE starts the sends that SQD held only at the next post, and counts a refused one too. */
void resume_sends(struct ibv_qp *qp) {
    struct ibv_sge too_many[64] = {0};
    struct ibv_send_wr refused = {.sg_list = too_many, .num_sge = 64}, *bad;
    soft_roce.post_send(qp, &refused, &bad);
}

/* Posting a receive does not enter the kernel, so one that follows a failure is flushed only by
 * another move to ERR. A failure that comes after this check flushes it unaided. */
void flush_if_failed(struct ibv_qp *qp) {
    if (has_failed(qp)) move_to(qp, IBV_QPS_ERR);
}

/* Soft-RoCE passes on the kernel's flag for an invalidation, which to a program means a checksum. */
void correct_flags(struct ibv_wc *completion) {
    if (completion->wc_flags & IBV_WC_IP_CSUM_OK) completion->wc_flags ^= IBV_WC_IP_CSUM_OK | IBV_WC_WITH_INV;
}
