/* Posting, polling and arming, each of which goes one way for looped queue pairs and another for peers. */
#include <errno.h>

#include "device.h"

/* This is kept out of line, so that a plain post pays nothing for it. */
static __attribute__((noinline)) int post_in_general(struct queue_pair *pair, struct ibv_send_wr *request,
						     struct ibv_send_wr **bad)
{
	if (pair->doorbell_rounds)
		busy_wait(pair->doorbell_rounds);
	if (pair->has_peer)
		return post_to_peer(pair, request);
	if (pair->verbs.state == IBV_QPS_RTS)
		return post_looped(pair, request, bad);
	*bad = request;
	return EINVAL;
}

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
	struct queue_pair *pair = (struct queue_pair *)verbs;

	if (pair->is_plain)
		return post_looped(pair, request, bad);
	return post_in_general(pair, request, bad);
}

int poll_queue(struct ibv_cq *verbs, int room, struct ibv_wc *out)
{
	struct completion_queue *queue = (struct completion_queue *)verbs;

	if (__builtin_expect(queue->serves_peers, false))
		return poll_arrivals(queue, room, out);
	return poll_looped(queue, room, out);
}

int arm_queue(struct ibv_cq *verbs, int solicited_only)
{
	struct completion_queue *queue = (struct completion_queue *)verbs;

	if (queue->serves_peers)
		return arm_arrivals(queue);
	return arm_looped(queue, solicited_only);
}
