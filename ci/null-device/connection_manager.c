/*
 * A connection manager for RC within one process.
 *
 * Every IPv4 address that no other device has is the first one's, and a listener is found by its port
 * alone. Nothing reaches the kernel, and each step succeeds at once.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "connection_manager.h"

/* InfiniBand's lengths of private data, and its reasons for a rejection. */
enum { REQUEST_LEN = 56, RESPONSE_LEN = 196, REJECTION_LEN = 148 };
enum { NO_LISTENER = 8, REJECTED_BY_PROGRAM = 28 };

enum { FIRST_PORT = 32768 };

struct id {
	struct rdma_cm_id cm;
	/* It is NULL before the request, and after a rejection or a disconnection. */
	struct id *peer;
	uint32_t peer_queue_pair;
};

/* This covers the listeners, and each id's peer. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct id *listeners[UINT16_MAX + 1];

static struct ibv_context contexts[DEVICES];

struct ibv_context **rdma_get_devices(int *count)
{
	static struct ibv_context *list[DEVICES + 1];

	for (int i = 0; i < DEVICES; i++)
		list[i] = &contexts[i];
	if (count)
		*count = DEVICES;
	return list;
}

static __attribute__((constructor)) void name_contexts(void)
{
	for (int i = 0; i < DEVICES; i++)
		contexts[i].device = &null_devices[i];
}

static int device_with(struct in_addr address)
{
	for (int i = 1; i < DEVICES; i++)
		if (!memcmp(gid_of(i).raw + 12, &address, sizeof(address)))
			return i;
	return 0;
}

void rdma_free_devices(struct ibv_context **)
{
}

static int refuse(int error)
{
	errno = error;
	return -1;
}

static struct id *new_id(struct rdma_event_channel *channel, void *user)
{
	struct id *id = allocate(sizeof(*id));

	id->cm = (struct rdma_cm_id){ .channel = channel, .context = user, .ps = RDMA_PS_TCP, .qp_type = IBV_QPT_RC };
	return id;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **out, void *user, enum rdma_port_space space)
{
	if (space != RDMA_PS_TCP)
		return refuse(EOPNOTSUPP);
	*out = &new_id(channel, user)->cm;
	return 0;
}

int rdma_set_option(struct rdma_cm_id *, int, int, void *, size_t)
{
	return 0;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *address)
{
	struct rdma_addr *own = &id->route.addr;

	if (address->sa_family != AF_INET)
		return refuse(EAFNOSUPPORT);
	own->src_sin = *(struct sockaddr_in *)address;
	if (!own->src_sin.sin_port)
		own->src_sin.sin_port = htons(FIRST_PORT + new_handle() % FIRST_PORT);
	id->verbs = &contexts[device_with(own->src_sin.sin_addr)];
	own->addr.ibaddr.sgid = gid_of(device_of(id->verbs));
	id->port_num = 1;
	return 0;
}

int rdma_listen(struct rdma_cm_id *id, int)
{
	struct id **listener = &listeners[id->route.addr.src_sin.sin_port];

	pthread_mutex_lock(&lock);
	bool is_taken = *listener;
	if (!is_taken)
		*listener = (struct id *)id;
	pthread_mutex_unlock(&lock);
	return is_taken ? refuse(EADDRINUSE) : 0;
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *from, struct sockaddr *destination, int)
{
	struct sockaddr_in source = *(struct sockaddr_in *)(from ? from : destination);

	source.sin_port = 0;
	if (rdma_bind_addr(id, (struct sockaddr *)&source))
		return -1;
	id->route.addr.dst_sin = *(struct sockaddr_in *)destination;
	queue_event(new_event(id, RDMA_CM_EVENT_ADDR_RESOLVED));
	return 0;
}

int rdma_resolve_route(struct rdma_cm_id *id, int)
{
	queue_event(new_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED));
	return 0;
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attributes, int *mask)
{
	*attributes = (struct ibv_qp_attr){
		.qp_state = attributes->qp_state, .port_num = 1, .path_mtu = IBV_MTU_4096,
		.dest_qp_num = ((struct id *)id)->peer_queue_pair, .ah_attr = { .dlid = 1, .port_num = 1 },
		.timeout = 14, .retry_cnt = 7, .rnr_retry = 7, .max_rd_atomic = 16, .max_dest_rd_atomic = 16,
	};
	attributes->ah_attr.is_global = device_of(id->verbs) != 0;
	attributes->ah_attr.grh.dgid = gid_of(device_with(id->route.addr.dst_sin.sin_addr));
	*mask = IBV_QP_STATE;
	if (attributes->qp_state == IBV_QPS_INIT)
		*mask |= IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS;
	else if (attributes->qp_state == IBV_QPS_RTR)
		*mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
	else
		*mask |= IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	return 0;
}

static void tell_rejected(struct id *client, int reason, const void *data, uint8_t len)
{
	struct rdma_cm_event *event = new_event(&client->cm, RDMA_CM_EVENT_REJECTED);
	struct rdma_conn_param offer = { .private_data = data, .private_data_len = len };

	event->status = reason;
	attach_offer(event, &offer, REJECTION_LEN);
	queue_event(event);
}

/* Makes the server's id for a client, and hands it to the listener. */
static void tell_requested(struct id *listener, struct id *client, const struct rdma_conn_param *offer)
{
	struct id *server = new_id(listener->cm.channel, listener->cm.context);
	struct rdma_cm_event *event = new_event(&server->cm, RDMA_CM_EVENT_CONNECT_REQUEST);

	rdma_bind_addr(&server->cm, &client->cm.route.addr.dst_addr);
	server->cm.route.addr.dst_sin = client->cm.route.addr.src_sin;
	server->peer = client;
	server->peer_queue_pair = offer->qp_num;
	client->peer = server;
	event->listen_id = &listener->cm;
	attach_offer(event, offer, REQUEST_LEN);
	queue_event(event);
}

int rdma_get_remote_ece(struct rdma_cm_id *, struct ibv_ece *options)
{
	*options = (struct ibv_ece){ 0 };
	return 0;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *offer)
{
	pthread_mutex_lock(&lock);
	struct id *listener = listeners[id->route.addr.dst_sin.sin_port];
	if (listener)
		tell_requested(listener, (struct id *)id, offer);
	else
		tell_rejected((struct id *)id, NO_LISTENER, NULL, 0);
	pthread_mutex_unlock(&lock);
	return 0;
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *offer)
{
	pthread_mutex_lock(&lock);
	struct id *client = ((struct id *)id)->peer;
	if (client) {
		struct rdma_cm_event *event = new_event(&client->cm, RDMA_CM_EVENT_CONNECT_RESPONSE);

		client->peer_queue_pair = offer->qp_num;
		attach_offer(event, offer, RESPONSE_LEN);
		queue_event(event);
	}
	pthread_mutex_unlock(&lock);
	return client ? 0 : refuse(ECONNRESET);
}

int rdma_establish(struct rdma_cm_id *id)
{
	pthread_mutex_lock(&lock);
	struct id *server = ((struct id *)id)->peer;
	if (server)
		queue_event(new_event(&server->cm, RDMA_CM_EVENT_ESTABLISHED));
	pthread_mutex_unlock(&lock);
	return server ? 0 : refuse(ECONNRESET);
}

/* Makes two ids forget each other, and returns the other one, if there was one. */
static struct id *part(struct id *id)
{
	struct id *peer = id->peer;

	id->peer = NULL;
	if (peer)
		peer->peer = NULL;
	return peer;
}

int rdma_reject(struct rdma_cm_id *id, const void *data, uint8_t len)
{
	pthread_mutex_lock(&lock);
	struct id *peer = part((struct id *)id);
	if (peer)
		tell_rejected(peer, REJECTED_BY_PROGRAM, data, len);
	pthread_mutex_unlock(&lock);
	return 0;
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	pthread_mutex_lock(&lock);
	struct id *peer = part((struct id *)id);
	if (peer) {
		queue_event(new_event(&peer->cm, RDMA_CM_EVENT_DISCONNECTED));
		queue_event(new_event(id, RDMA_CM_EVENT_DISCONNECTED));
	}
	pthread_mutex_unlock(&lock);
	return 0;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	struct id **listener = &listeners[id->route.addr.src_sin.sin_port];

	pthread_mutex_lock(&lock);
	if (*listener == (struct id *)id)
		*listener = NULL;
	struct id *peer = part((struct id *)id);
	if (peer)
		queue_event(new_event(&peer->cm, RDMA_CM_EVENT_DISCONNECTED));
	pthread_mutex_unlock(&lock);
	discard_events(id);
	free(id);
	return 0;
}
