/* The completion entries of queue pairs that have a peer, each of which is hidden until it is due. */
#include <stdlib.h>

#include "device.h"

static inline struct arrival *arrival_at(const struct arrivals *arrivals, uint32_t position)
{
	return &arrivals->ring[position & (arrivals->size - 1)];
}

/* The ring takes the queue's size when it fills, so a queue of looped queue pairs never has one. */
static __attribute__((noinline)) void grow(struct completion_queue *queue)
{
	struct arrivals *arrivals = &queue->arrivals;
	uint32_t size = queue->verbs.cqe;

	if (size <= arrivals->size)
		fail("a completion queue has overrun");
	struct arrival *ring = allocate(size * sizeof(*ring));
	for (uint32_t i = arrivals->tail; i != arrivals->head; i++)
		ring[i & (size - 1)] = *arrival_at(arrivals, i);
	free(arrivals->ring);
	arrivals->ring = ring;
	arrivals->size = size;
}

inline void add_arrival(struct ibv_cq *verbs, struct ibv_wc completion, uint64_t due)
{
	struct completion_queue *queue = (struct completion_queue *)verbs;
	struct arrivals *arrivals = &queue->arrivals;

	if (arrivals->head - arrivals->tail == arrivals->size)
		grow(queue);
	uint32_t place = arrivals->head++;
	for (; place != arrivals->tail && arrival_at(arrivals, place - 1)->due > due; place--)
		*arrival_at(arrivals, place) = *arrival_at(arrivals, place - 1);
	*arrival_at(arrivals, place) = (struct arrival){ completion, due };
	queue->counts->entries++;
	if (queue->armed)
		raise_event_at(queue, due);
}

/* This is kept out of line, so that a looped poll pays nothing for it. */
__attribute__((noinline)) int poll_arrivals(struct completion_queue *queue, int room, struct ibv_wc *out)
{
	struct arrivals *arrivals = &queue->arrivals;
	int count = 0;

	lock_link();
	while (count < room && arrivals->tail != arrivals->head) {
		const struct arrival *arrival = arrival_at(arrivals, arrivals->tail);

		if (arrival->due != AT_ONCE && arrival->due > now())
			break;
		out[count++] = arrival->completion;
		arrivals->tail++;
	}
	unlock_link();
	return count;
}

/* As on a NIC, an entry that is already due raises no event. Every entry counts as solicited. */
int arm_arrivals(struct completion_queue *queue)
{
	const struct arrivals *arrivals = &queue->arrivals;

	lock_link();
	queue->armed = true;
	for (uint32_t i = arrivals->tail; i != arrivals->head; i++) {
		uint64_t due = arrival_at(arrivals, i)->due;

		if (due != AT_ONCE && due > now()) {
			raise_event_at(queue, due);
			break;
		}
	}
	unlock_link();
	return 0;
}

void discard_arrivals(struct ibv_cq *verbs, uint32_t queue_pair)
{
	struct arrivals *arrivals = &((struct completion_queue *)verbs)->arrivals;
	uint32_t kept = arrivals->tail;

	for (uint32_t i = arrivals->tail; i != arrivals->head; i++)
		if (arrival_at(arrivals, i)->completion.qp_num != queue_pair)
			*arrival_at(arrivals, kept++) = *arrival_at(arrivals, i);
	arrivals->head = kept;
}
