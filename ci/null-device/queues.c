/* Creating, changing and destroying completion queues and queue pairs. */
#include <errno.h>
#include <stdlib.h>

#include "device.h"

enum { CACHE_LINE = 64, MOST_INLINE = 512 };

static uint32_t power_of_two_from(uint32_t least)
{
	uint32_t power = 1;

	while (power < least)
		power *= 2;
	return power;
}

int ibv_resize_cq(struct ibv_cq *verbs, int least)
{
	struct completion_queue *queue = (struct completion_queue *)verbs;
	uint32_t size = power_of_two_from(least);
	struct entry *entries = allocate(size * sizeof(*entries));

	pthread_spin_lock(&queue->lock);
	if (queue->head - queue->tail > size)
		fail("a completion queue was made too small for its entries");
	for (uint32_t i = queue->tail; i != queue->head; i++)
		entries[i & (size - 1)] = queue->entries[i & queue->mask];
	free(queue->entries);
	queue->entries = entries;
	queue->mask = size - 1;
	verbs->cqe = size;
	pthread_spin_unlock(&queue->lock);
	return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int least, void *user,
			     struct ibv_comp_channel *channel, int)
{
	struct completion_queue *queue = allocate(sizeof(*queue));

	queue->verbs = (struct ibv_cq){
		.context = context, .channel = channel, .cq_context = user, .handle = new_handle()
	};
	queue->counts = new_counts();
	pthread_spin_init(&queue->lock, PTHREAD_PROCESS_PRIVATE);
	ibv_resize_cq(&queue->verbs, least);
	if (channel)
		join_channel(queue);
	return &queue->verbs;
}

int ibv_destroy_cq(struct ibv_cq *verbs)
{
	struct completion_queue *queue = (struct completion_queue *)verbs;

	if (verbs->channel)
		leave_channel(queue);
	free(queue->entries);
	free(queue);
	return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *creation)
{
	const struct ibv_qp_cap *limits = &creation->cap;

	if (limits->max_inline_data > MOST_INLINE) {
		errno = EINVAL;
		return NULL;
	}
	struct queue_pair *pair = allocate(sizeof(*pair));
	size_t segments = limits->max_send_sge * sizeof(struct ibv_sge);
	size_t payload = segments > limits->max_inline_data ? segments : limits->max_inline_data;
	uint32_t slots = power_of_two_from(limits->max_send_wr);

	pair->verbs = (struct ibv_qp){
		.context = domain->context, .qp_context = creation->qp_context, .pd = domain,
		.send_cq = creation->send_cq, .recv_cq = creation->recv_cq,
		.qp_num = new_handle(), .qp_type = creation->qp_type,
	};
	pair->creation = *creation;
	pair->mask = slots - 1;
	pair->stride = (sizeof(struct work) + payload + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
	pair->slots = allocate((size_t)slots * pair->stride);
	return &pair->verbs;
}

/* Empties the send queue and removes its completion entries, as a NIC's provider does. */
static void discard_work(struct queue_pair *pair)
{
	struct completion_queue *queue = (struct completion_queue *)pair->verbs.send_cq;

	pthread_spin_lock(&queue->lock);
	uint32_t kept = queue->tail;
	for (uint32_t i = queue->tail; i != queue->head; i++)
		if (queue->entries[i & queue->mask].queue_pair != pair)
			queue->entries[kept++ & queue->mask] = queue->entries[i & queue->mask];
	queue->ready = queue->head = kept;
	pair->tail = pair->head;
	pthread_spin_unlock(&queue->lock);
}

int ibv_destroy_qp(struct ibv_qp *verbs)
{
	struct queue_pair *pair = (struct queue_pair *)verbs;

	discard_work(pair);
	free(pair->slots);
	free(pair);
	return 0;
}

/* Every edge is allowed. The attributes are only kept for `ibv_query_qp`. */
int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *changes, int mask)
{
	struct queue_pair *pair = (struct queue_pair *)verbs;

#define KEEP(bit, field) if (mask & IBV_QP_##bit) pair->attributes.field = changes->field
	KEEP(STATE, qp_state);
	KEEP(ACCESS_FLAGS, qp_access_flags);
	KEEP(PKEY_INDEX, pkey_index);
	KEEP(PORT, port_num);
	KEEP(QKEY, qkey);
	KEEP(AV, ah_attr);
	KEEP(PATH_MTU, path_mtu);
	KEEP(TIMEOUT, timeout);
	KEEP(RETRY_CNT, retry_cnt);
	KEEP(RNR_RETRY, rnr_retry);
	KEEP(RQ_PSN, rq_psn);
	KEEP(MAX_QP_RD_ATOMIC, max_rd_atomic);
	KEEP(MIN_RNR_TIMER, min_rnr_timer);
	KEEP(SQ_PSN, sq_psn);
	KEEP(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
	KEEP(DEST_QPN, dest_qp_num);
#undef KEEP
	verbs->state = pair->attributes.qp_state;
	if (verbs->state == IBV_QPS_RESET)
		discard_work(pair);
	return 0;
}

int ibv_query_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attributes, int, struct ibv_qp_init_attr *creation)
{
	const struct queue_pair *pair = (const struct queue_pair *)verbs;

	*attributes = pair->attributes;
	attributes->cur_qp_state = attributes->qp_state;
	attributes->cap = pair->creation.cap;
	*creation = pair->creation;
	return 0;
}
