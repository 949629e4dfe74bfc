/* Creating, changing and destroying completion queues and queue pairs. */
#include <errno.h>
#include <stdlib.h>

#include "device.h"

enum { CACHE_LINE = 64 };

static struct table pairs;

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
	queue->arrivals.alarm = NEVER;
	pthread_spin_init(&queue->lock, PTHREAD_PROCESS_PRIVATE);
	ibv_resize_cq(&queue->verbs, least);
	if (channel)
		join_channel(queue);
	return &queue->verbs;
}

int ibv_destroy_cq(struct ibv_cq *verbs)
{
	struct completion_queue *queue = (struct completion_queue *)verbs;

	lock_link();
	cancel_alarm(queue);
	unlock_link();
	if (verbs->channel)
		leave_channel(queue);
	free(queue->arrivals.ring);
	free(queue->entries);
	free(queue);
	return 0;
}

static struct receives new_receives(const struct ibv_qp_cap *limits)
{
	uint32_t slots = power_of_two_from(limits->max_recv_wr);
	uint32_t stride = sizeof(struct receive) + limits->max_recv_sge * sizeof(struct ibv_sge);

	return (struct receives){ .mask = slots - 1, .stride = stride, .slots = allocate((size_t)slots * stride) };
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *creation)
{
	const struct ibv_qp_cap *limits = &creation->cap;

	if (limits->max_inline_data > MOST_INLINE || limits->max_send_sge > MOST_SEGMENTS) {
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
		.qp_type = creation->qp_type,
	};
	pair->creation = *creation;
	pair->mask = slots - 1;
	pair->stride = (sizeof(struct work) + payload + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
	pair->slots = allocate((size_t)slots * pair->stride);
	pair->receives = new_receives(limits);
	pair->doorbell_rounds = current_doorbell_rounds();
	pair->slowdown = current_slowdown();
	pair->skips_copies = currently_skips_copies();
	lock_link();
	pair->verbs.qp_num = table_add(&pairs, pair);
	unlock_link();
	return &pair->verbs;
}

/* Returns NULL if the peer has been destroyed. The caller holds the link's lock. */
struct queue_pair *find_peer(const struct queue_pair *pair)
{
	return table_find(&pairs, pair->attributes.dest_qp_num);
}

/* Forgets all of the queue pair's work, and fails whatever its peer has waiting for it. */
static void reset(struct queue_pair *pair)
{
	discard_looped(pair);
	lock_link();
	pair->verbs.state = IBV_QPS_RESET;
	pair->receives.tail = pair->receives.head;
	if (pair->has_peer)
		discard_for_peer(pair);
	pair->has_peer = false;
	pair->is_plain = false;
	unlock_link();
}

int ibv_destroy_qp(struct ibv_qp *verbs)
{
	struct queue_pair *pair = (struct queue_pair *)verbs;

	reset(pair);
	lock_link();
	table_remove(&pairs, verbs->qp_num);
	unlock_link();
	free(pair->receives.slots);
	free(pair->slots);
	free(pair);
	return 0;
}

static void note_user(struct ibv_cq *verbs, bool has_peer)
{
	struct completion_queue *queue = (struct completion_queue *)verbs;

	queue->serves_peers |= has_peer;
	queue->serves_loops |= !has_peer;
	if (queue->serves_peers && queue->serves_loops)
		fail("a completion queue cannot serve both looped queue pairs and those with a peer");
}

/* Every edge is allowed. Most attributes are only kept for `ibv_query_qp`. */
int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *changes, int mask)
{
	struct queue_pair *pair = (struct queue_pair *)verbs;

	lock_link();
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
	if (mask & IBV_QP_DEST_QPN) {
		pair->has_peer = changes->dest_qp_num != verbs->qp_num;
		note_user(verbs->send_cq, pair->has_peer);
		note_user(verbs->recv_cq, pair->has_peer);
	}
	pair->is_plain = verbs->state == IBV_QPS_RTS && !pair->has_peer && !pair->doorbell_rounds;
	if (pair->has_peer && verbs->state != IBV_QPS_RESET)
		follow_state(pair);
	unlock_link();
	if (verbs->state == IBV_QPS_RESET)
		reset(pair);
	return 0;
}

int ibv_query_ece(struct ibv_qp *, struct ibv_ece *)
{
	return EOPNOTSUPP;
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
