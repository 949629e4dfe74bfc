/*
 * Posting, polling and arming for queue pairs that are connected to themselves.
 *
 * As in a NIC's provider, a post takes a spinlock, checks each request, writes it to the send queue
 * with its inline data and ends with a store fence. A poll takes a spinlock, and finds each entry's
 * request in the send queue. The doorbell's write to the bus is only counted.
 *
 * A NIC needs microseconds for a request, so the poll that follows a post never finds it done. Here
 * that poll is what finishes it, and the next one returns it. Reading an event finishes it as well,
 * since a program that does so has slept.
 */
#include <endian.h>
#include <errno.h>
#include <string.h>

#include "device.h"

static inline void store_fence(void)
{
#ifdef __x86_64__
	__asm__ volatile("sfence" ::: "memory");
#else
	__atomic_thread_fence(__ATOMIC_RELEASE);
#endif
}

static inline struct work *slot(const struct queue_pair *pair, uint32_t position)
{
	return (struct work *)(pair->slots + (size_t)(position & pair->mask) * pair->stride);
}

/* Writes a request to the slot at the send queue's head, or returns why it cannot. */
static inline int write_work(struct queue_pair *pair, const struct ibv_send_wr *request)
{
	const struct ibv_qp_cap *limits = &pair->creation.cap;
	struct work *work = slot(pair, pair->head);
	uint32_t len = 0;

	if (pair->head - pair->tail == limits->max_send_wr)
		return ENOMEM;
	if ((uint32_t)request->num_sge > limits->max_send_sge)
		return EINVAL;
	for (int i = 0; i < request->num_sge; i++) {
		const struct ibv_sge *segment = &request->sg_list[i];

		if (!(request->send_flags & IBV_SEND_INLINE)) {
			struct ibv_sge *copy = (struct ibv_sge *)work->payload + i;

			/* NICs read big-endian fields. */
			copy->addr = htobe64(segment->addr);
			copy->length = htobe32(segment->length);
			copy->lkey = htobe32(segment->lkey);
		} else if (segment->length <= limits->max_inline_data - len) {
			memcpy(work->payload + len, (const void *)(uintptr_t)segment->addr, segment->length);
		} else {
			return EINVAL;
		}
		len += segment->length;
	}
	work->id = request->wr_id;
	work->remote_address = htobe64(request->wr.rdma.remote_addr);
	work->remote_key = htobe32(request->wr.rdma.rkey);
	work->opcode = request->opcode;
	work->flags = htobe32(request->send_flags);
	work->len = len;
	return 0;
}

/*
 * Releases the queue's lock, and raises the event if it is armed and has an entry in flight. No thread
 * plays the NIC, so the event cannot be left until that entry is ready.
 */
static inline void unlock_and_notify(struct completion_queue *queue)
{
	bool fires = queue->armed && queue->ready != queue->head;

	if (fires)
		queue->armed = false;
	pthread_spin_unlock(&queue->lock);
	if (fires)
		raise_event(queue);
}

int post_looped(struct queue_pair *pair, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
	struct completion_queue *queue = (struct completion_queue *)pair->verbs.send_cq;
	int error = 0;

	pthread_spin_lock(&queue->lock);
	uint32_t first = pair->head;
	for (; request; request = request->next) {
		error = write_work(pair, request);
		if (error) {
			*bad = request;
			break;
		}
		if (request->send_flags & IBV_SEND_SIGNALED || pair->creation.sq_sig_all) {
			if (queue->head - queue->tail > queue->mask)
				fail("a completion queue has overrun");
			queue->entries[queue->head++ & queue->mask] = (struct entry){ pair, pair->head };
			queue->counts->entries++;
		}
		pair->head++;
	}
	queue->counts->looped_requests += pair->head - first;
	queue->counts->doorbells++;
	store_fence();
	unlock_and_notify(queue);
	return error;
}

static inline enum ibv_wc_opcode completion_opcode(enum ibv_wr_opcode opcode)
{
	switch (opcode) {
	case IBV_WR_RDMA_WRITE:
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		return IBV_WC_RDMA_WRITE;
	case IBV_WR_RDMA_READ:
		return IBV_WC_RDMA_READ;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		return IBV_WC_COMP_SWAP;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		return IBV_WC_FETCH_ADD;
	default:
		return IBV_WC_SEND;
	}
}

int poll_looped(struct completion_queue *queue, int room, struct ibv_wc *out)
{
	int count = 0;

	pthread_spin_lock(&queue->lock);
	for (; count < room && queue->tail != queue->ready; count++, out++) {
		const struct entry *entry = &queue->entries[queue->tail++ & queue->mask];
		struct queue_pair *pair = entry->queue_pair;
		const struct work *work = slot(pair, entry->position);

		out->wr_id = work->id;
		out->status = IBV_WC_SUCCESS;
		out->opcode = completion_opcode(work->opcode);
		out->byte_len = work->len;
		out->qp_num = pair->verbs.qp_num;
		out->wc_flags = 0;
		pair->tail = entry->position + 1;
	}
	queue->ready = queue->head;
	pthread_spin_unlock(&queue->lock);
	return count;
}

/* As on a NIC, an entry that is already ready raises no event. */
int arm_looped(struct completion_queue *queue, int solicited_only)
{
	/* Only a receive or a failure is solicited, and neither happens here. */
	if (solicited_only)
		return 0;
	pthread_spin_lock(&queue->lock);
	queue->armed = true;
	unlock_and_notify(queue);
	return 0;
}

/* Empties the send queue and removes its completion entries, as a NIC's provider does. */
void discard_looped(struct queue_pair *pair)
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
