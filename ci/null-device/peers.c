/*
 * The send and receive queues of a queue pair that has a peer.
 *
 * A request is delivered during its post. If the peer has no receive for it, it is held until one is
 * posted, and so are all that follow it. The send queue's depth is not checked.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

/* A copy of a request, since the program may reuse the original and its inline data after the post. */
struct held_request {
	struct held_request *next;
	struct ibv_send_wr request;
	struct ibv_sge segments[MOST_SEGMENTS];
	unsigned char inline_data[MOST_INLINE];
};

static __attribute__((noinline)) void hold(struct queue_pair *pair, const struct ibv_send_wr *request)
{
	struct held_request *held = allocate(sizeof(*held));
	uint32_t len = 0;

	if (request->num_sge > MOST_SEGMENTS)
		fail("a request has too many segments");
	held->request = *request;
	held->request.sg_list = held->segments;
	for (int i = 0; i < request->num_sge; i++) {
		struct ibv_sge *segment = &held->segments[i];

		*segment = request->sg_list[i];
		if (!(request->send_flags & IBV_SEND_INLINE))
			continue;
		if (segment->length > MOST_INLINE - len)
			fail("a request has too much inline data");
		memcpy(held->inline_data + len, (const void *)(uintptr_t)segment->addr, segment->length);
		segment->addr = (uintptr_t)(held->inline_data + len);
		len += segment->length;
	}
	if (pair->first_held)
		pair->last_held->next = held;
	else
		pair->first_held = held;
	pair->last_held = held;
}

static void drop_first_held(struct queue_pair *pair)
{
	struct held_request *held = pair->first_held;

	pair->first_held = held->next;
	free(held);
}

/* Delivers the held requests, as far as they can go now. The queue pair is NULL if it was destroyed. */
static inline void release_held(struct queue_pair *pair)
{
	while (pair && pair->first_held && deliver(pair, &pair->first_held->request))
		drop_first_held(pair);
}

int post_to_peer(struct queue_pair *pair, struct ibv_send_wr *request)
{
	lock_link();
	for (; request; request = request->next)
		if (pair->first_held || !deliver(pair, request))
			hold(pair, request);
	((struct completion_queue *)pair->verbs.send_cq)->counts->doorbells++;
	unlock_link();
	return 0;
}

/* Every queue pair keeps its receives, because they are posted before it is known to have a peer. */
int post_receive(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **bad)
{
	struct queue_pair *pair = (struct queue_pair *)verbs;
	struct receives *receives = &pair->receives;
	const struct ibv_qp_cap *limits = &pair->creation.cap;
	int error = 0;

	lock_link();
	for (; request; request = request->next) {
		if (receives->head - receives->tail == limits->max_recv_wr)
			error = ENOMEM;
		if ((uint32_t)request->num_sge > limits->max_recv_sge)
			error = EINVAL;
		if (error) {
			*bad = request;
			break;
		}
		struct receive *receive = receive_at(receives, receives->head++);
		receive->id = request->wr_id;
		receive->count = request->num_sge;
		for (int i = 0; i < request->num_sge; i++)
			receive->segments[i] = request->sg_list[i];
	}
	if (pair->has_peer)
		follow_state(pair);
	unlock_link();
	return error;
}

/* Does what the queue pair's state and receives now call for, at both ends. */
inline void follow_state(struct queue_pair *pair)
{
	if (pair->verbs.state == IBV_QPS_ERR) {
		release_held(pair);
		flush_receives(pair);
	}
	release_held(find_peer(pair));
}

/* The queue pair has been reset, so its own work vanishes, and what its peer has held fails. */
void discard_for_peer(struct queue_pair *pair)
{
	while (pair->first_held)
		drop_first_held(pair);
	discard_arrivals(pair->verbs.send_cq, pair->verbs.qp_num);
	discard_arrivals(pair->verbs.recv_cq, pair->verbs.qp_num);
	release_held(find_peer(pair));
}
