/* The connection manager's event channels. Each is an eventfd that counts the events in a list. */
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "connection_manager.h"

struct event {
	struct rdma_cm_event cm;
	struct event *next;
	unsigned char private_data[UINT8_MAX];
};

struct event_channel {
	struct rdma_event_channel cm;
	pthread_mutex_t lock;
	struct event *first;
};

/* An event holds this until it is acknowledged, so that its id is not destroyed meanwhile. */
static pthread_mutex_t reading = PTHREAD_MUTEX_INITIALIZER;

struct rdma_event_channel *rdma_create_event_channel(void)
{
	int descriptor = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);

	if (descriptor < 0)
		return NULL;
	struct event_channel *channel = allocate(sizeof(*channel));
	channel->cm.fd = descriptor;
	pthread_mutex_init(&channel->lock, NULL);
	return &channel->cm;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	close(channel->fd);
	free(channel);
}

struct rdma_cm_event *new_event(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct event *event = allocate(sizeof(*event));

	event->cm = (struct rdma_cm_event){ .id = id, .event = type };
	return &event->cm;
}

/* As on InfiniBand, the private data arrives padded with zeros. */
void attach_offer(struct rdma_cm_event *cm, const struct rdma_conn_param *offer, uint8_t padded_len)
{
	struct event *event = (struct event *)cm;

	if (offer->private_data_len)
		memcpy(event->private_data, offer->private_data, offer->private_data_len);
	cm->param.conn = *offer;
	cm->param.conn.private_data = event->private_data;
	cm->param.conn.private_data_len = padded_len;
	/* The READs that one end may start are those that the other must serve. */
	cm->param.conn.initiator_depth = offer->responder_resources;
	cm->param.conn.responder_resources = offer->initiator_depth;
}

void queue_event(struct rdma_cm_event *event)
{
	struct event_channel *channel = (struct event_channel *)event->id->channel;
	struct event **link = &channel->first;

	pthread_mutex_lock(&channel->lock);
	while (*link)
		link = &(*link)->next;
	*link = (struct event *)event;
	pthread_mutex_unlock(&channel->lock);
	if (eventfd_write(channel->cm.fd, 1))
		fail("cannot raise a connection manager's event");
}

/* The id's unread events stay in the eventfd, and `rdma_get_cm_event` skips them. */
void discard_events(struct rdma_cm_id *id)
{
	struct event_channel *channel = (struct event_channel *)id->channel;
	struct event **link = &channel->first;

	pthread_mutex_lock(&reading);
	pthread_mutex_lock(&channel->lock);
	while (*link) {
		struct event *event = *link;

		if (event->cm.id == id || event->cm.listen_id == id) {
			*link = event->next;
			free(event);
		} else {
			link = &event->next;
		}
	}
	pthread_mutex_unlock(&channel->lock);
	pthread_mutex_unlock(&reading);
}

int rdma_get_cm_event(struct rdma_event_channel *cm, struct rdma_cm_event **out)
{
	struct event_channel *channel = (struct event_channel *)cm;
	struct event *event = NULL;

	while (!event) {
		eventfd_t one;

		if (eventfd_read(cm->fd, &one))
			return -1;
		pthread_mutex_lock(&reading);
		pthread_mutex_lock(&channel->lock);
		event = channel->first;
		if (event)
			channel->first = event->next;
		else
			pthread_mutex_unlock(&reading);
		pthread_mutex_unlock(&channel->lock);
	}
	*out = &event->cm;
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	free(event);
	pthread_mutex_unlock(&reading);
	return 0;
}
