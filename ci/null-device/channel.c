/* Completion channels. Each is an eventfd that counts the unread events of its queues. */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "device.h"

struct channel {
	struct ibv_comp_channel verbs;
	pthread_mutex_t lock;
	struct completion_queue *queues;
};

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	int descriptor = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);

	if (descriptor < 0)
		return NULL;
	struct channel *channel = allocate(sizeof(*channel));
	channel->verbs = (struct ibv_comp_channel){ .context = context, .fd = descriptor };
	pthread_mutex_init(&channel->lock, NULL);
	return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	close(channel->fd);
	free(channel);
	return 0;
}

void join_channel(struct completion_queue *queue)
{
	struct channel *channel = (struct channel *)queue->verbs.channel;

	pthread_mutex_lock(&channel->lock);
	queue->next = channel->queues;
	channel->queues = queue;
	pthread_mutex_unlock(&channel->lock);
}

/* The queue's unread events stay in the eventfd, and `ibv_get_cq_event` skips them. */
void leave_channel(struct completion_queue *queue)
{
	struct channel *channel = (struct channel *)queue->verbs.channel;
	struct completion_queue **link = &channel->queues;

	pthread_mutex_lock(&channel->lock);
	while (*link != queue)
		link = &(*link)->next;
	*link = queue->next;
	pthread_mutex_unlock(&channel->lock);
}

void raise_event(struct completion_queue *queue)
{
	struct channel *channel = (struct channel *)queue->verbs.channel;

	if (!channel)
		return;
	pthread_mutex_lock(&channel->lock);
	queue->events++;
	queue->counts->interrupts++;
	pthread_mutex_unlock(&channel->lock);
	if (eventfd_write(channel->verbs.fd, 1))
		fail("cannot raise an event");
}

/* Takes one event from whichever queue has one, and returns that queue. */
static struct completion_queue *take_event(struct channel *channel)
{
	pthread_mutex_lock(&channel->lock);
	struct completion_queue *queue = channel->queues;
	while (queue && !queue->events)
		queue = queue->next;
	if (queue)
		queue->events--;
	pthread_mutex_unlock(&channel->lock);
	return queue;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **verbs, void **user)
{
	struct completion_queue *queue = NULL;

	while (!queue) {
		eventfd_t one;

		if (eventfd_read(channel->fd, &one))
			return -1;
		queue = take_event((struct channel *)channel);
	}
	/* An event promises that the next poll finds the entry that raised it. */
	pthread_spin_lock(&queue->lock);
	queue->ready = queue->head;
	pthread_spin_unlock(&queue->lock);
	*verbs = &queue->verbs;
	*user = queue->verbs.cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *, unsigned)
{
}
