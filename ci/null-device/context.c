/*
 * The devices, each with one port. `null0` is InfiniBand, at 192.0.2.1. The others are RoCE, for rails:
 * `null1` has the address 10.0.1.1, and so on.
 */
#include <errno.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "device.h"

/* The header wraps this entry point in a macro. */
#undef ibv_query_port

/* A locally administered identifier, which no vendor has, so no vendor's workarounds apply. */
enum { VENDOR = 0x020000 };

/* The port's codes for four lanes of 100 Gb/s. */
enum { WIDTH_4X = 2, SPEED_NDR = 128 };

#define DEVICE(number) { .name = "null" #number, .node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB }
struct ibv_device null_devices[DEVICES] = { DEVICE(0), DEVICE(1), DEVICE(2), DEVICE(3), DEVICE(4), DEVICE(5) };

union ibv_gid gid_of(int device)
{
	if (!device)
		return (union ibv_gid){ .raw = { 0xfe, 0x80, [15] = 1 } };
	return (union ibv_gid){ .raw = { [10] = 0xff, 0xff, 10, 0, device, 1 } };
}

struct ibv_device **ibv_get_device_list(int *count)
{
	static struct ibv_device *list[DEVICES + 1];

	for (int i = 0; i < DEVICES; i++)
		list[i] = &null_devices[i];
	if (count)
		*count = DEVICES;
	return list;
}

void ibv_free_device_list(struct ibv_device **)
{
}

int ibv_get_device_index(struct ibv_device *device)
{
	return device - null_devices;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	/* The device has no events of its own, so this never becomes readable. */
	int events = eventfd(0, EFD_CLOEXEC);

	if (events < 0)
		return NULL;
	struct ibv_context *context = allocate(sizeof(*context));
	context->device = device;
	context->async_fd = events;
	context->num_comp_vectors = 1;
	context->ops.post_send = post_send;
	context->ops.post_recv = post_receive;
	context->ops.poll_cq = poll_queue;
	context->ops.req_notify_cq = arm_queue;
	return context;
}

int ibv_close_device(struct ibv_context *context)
{
	close(context->async_fd);
	free(context);
	return 0;
}

int ibv_get_async_event(struct ibv_context *, struct ibv_async_event *)
{
	errno = EAGAIN;
	return -1;
}

int ibv_query_device(struct ibv_context *, struct ibv_device_attr *attributes)
{
	*attributes = (struct ibv_device_attr){
		.vendor_id = VENDOR, .phys_port_cnt = 1, .max_pkeys = 1, .atomic_cap = IBV_ATOMIC_HCA,
		.max_pd = 1 << 20, .max_mr = TABLE_SIZE, .max_mr_size = UINT64_MAX,
		.max_cq = 1 << 20, .max_cqe = 1 << 22,
		.max_qp = TABLE_SIZE, .max_qp_wr = 1 << 15, .max_sge = MOST_SEGMENTS, .max_sge_rd = MOST_SEGMENTS,
		.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16,
	};
	return 0;
}

/* The caller may have room only for the older, shorter struct, so this sets single fields. */
int ibv_query_port(struct ibv_context *context, uint8_t, struct _compat_ibv_port_attr *out)
{
	struct ibv_port_attr *port = (struct ibv_port_attr *)out;

	port->state = IBV_PORT_ACTIVE;
	port->link_layer = device_of(context) ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
	port->active_mtu = port->max_mtu = IBV_MTU_4096;
	port->active_width = WIDTH_4X;
	port->active_speed = SPEED_NDR;
	port->max_msg_sz = 1 << 30;
	port->lid = port->gid_tbl_len = port->pkey_tbl_len = 1;
	return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *table, size_t room, uint32_t, size_t)
{
	if (!room)
		return -EINVAL;
	*table = (struct ibv_gid_entry){ .gid = gid_of(device_of(context)), .port_num = 1, .ndev_ifindex = 1 };
	if (device_of(context))
		table->gid_type = IBV_GID_TYPE_ROCE_V2;
	return 1;
}

/* The machine has the devices' addresses, all on its first interface, and no others. */
int getifaddrs(struct ifaddrs **list)
{
	struct entry {
		struct ifaddrs head;
		struct sockaddr_in address;
	} *entries = calloc(DEVICES, sizeof(*entries));

	if (!entries)
		return -1;
	for (int i = 0; i < DEVICES; i++) {
		entries[i].address.sin_family = AF_INET;
		entries[i].address.sin_addr.s_addr = htonl(i ? 0x0a000001u | i << 8 : 0xc0000201);
		entries[i].head.ifa_name = "lo";
		entries[i].head.ifa_addr = (struct sockaddr *)&entries[i].address;
		entries[i].head.ifa_next = i + 1 < DEVICES ? &entries[i + 1].head : NULL;
	}
	*list = &entries->head;
	return 0;
}

void freeifaddrs(struct ifaddrs *list)
{
	free(list);
}

/* These are refused here, because libibverbs' own would look for a provider behind the context. */

static void *unsupported(void)
{
	errno = EOPNOTSUPP;
	return NULL;
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *, uint64_t, size_t, uint64_t, int, int)
{
	return unsupported();
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *, struct ibv_srq_init_attr *)
{
	return unsupported();
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *, struct ibv_ah_attr *)
{
	return unsupported();
}
