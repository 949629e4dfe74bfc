/* Opening a device, and what it says of itself. */
#include "imitation.h"

struct ibv_context_ops soft_roce;
static int (*real_query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);

static struct ibv_mw *allocate_window(struct ibv_pd *pd, enum ibv_mw_type type) {
    bool offered = profile->windows == WINDOWS_BOTH || (profile->windows == WINDOWS_TYPE_1 && type == IBV_MW_TYPE_1);
    return offered ? soft_roce.alloc_mw(host_domain(pd), type) : null_with(EOPNOTSUPP);
}

/* mlx5/qp.c refuses it before it queues anything. */
static int bind_window(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind) {
    return is_dma_buf(bind->bind_info.mr) ? ENOTSUP : soft_roce.bind_mw(qp, mw, bind);
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size) {
    count(QUERY_PORT);
    int error = real_query_port(context, port <= habit("PORTS") ? 1 : port, attr, size);
    if (error) return error;
    if (profile->infiniband) show_port(context, attr);
    /* As the representors of the kernel's hw/mlx5/ib_rep.c, the further ports are active and have no GIDs. */
    if (port > 1) attr->gid_tbl_len = 0;
    /* `mana_ib_query_port` leaves this unset. */
    if (habit("UNSET_LIMITS")) attr->max_msg_sz = 0;
    if (habit("EFA")) attr->link_layer = IBV_LINK_LAYER_UNSPECIFIED;
    return 0;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct ibv_context *context = open_listed(device);
    if (!context) return NULL;
    struct verbs_context *extended = verbs_get_ctx(context);

    pthread_mutex_lock(&lock);
    if (!real_query_port) {
        soft_roce = context->ops;
        real_query_port = extended->query_port;
        if (profile->reuses_keys) map_keys();
    }
    pthread_mutex_unlock(&lock);

    context->num_comp_vectors = VECTORS;
    context->ops.post_send = post_sends;
    context->ops.post_recv = post_receives;
    context->ops.poll_cq = poll_completions;
    context->ops.alloc_mw = allocate_window;
    context->ops.bind_mw = bind_window;
    if (habit("EFA")) device->transport_type = IBV_TRANSPORT_UNSPECIFIED;
    extended->query_port = query_port;
    extend(extended);
    return context;
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    int error = REAL(ibv_query_device)(context, attr);
    if (error) return error;
    attr->vendor_id = profile->vendor;
    attr->vendor_part_id = profile->part;
    /* No real limit is small enough for the guest's memory, so a test names one. */
    if (habit("LARGEST_REGION")) attr->max_mr_size = habit("LARGEST_REGION");
    if (habit("PORTS")) attr->phys_port_cnt = habit("PORTS");
    attr->max_qp_wr = profile->max_depth;
    attr->max_sge = attr->max_sge_rd = profile->max_segments;
    attr->max_srq_sge = MIN(attr->max_srq_sge, attr->max_sge);
    if (!profile->shared_receives) attr->max_srq = attr->max_srq_wr = attr->max_srq_sge = 0;
    if (!profile->atomics) attr->atomic_cap = IBV_ATOMIC_NONE;
    if (profile->windows == WINDOWS_NONE) attr->device_cap_flags &= ~IBV_DEVICE_MEM_WINDOW;
    if (profile->windows == WINDOWS_NONE || profile->windows == WINDOWS_TYPE_1)
        attr->device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
    if (habit("UNSET_LIMITS")) {
        attr->max_qp = attr->max_qp_wr = attr->max_sge = attr->max_sge_rd = attr->max_cqe = attr->max_mr = 0;
        attr->max_srq_wr = attr->max_srq_sge = attr->max_mr_size = 0;
    }
    return 0;
}

EXPORT int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) {
    /* This older form of the structure ends after `flags`. */
    return query_port(context, port, (struct ibv_port_attr *)attr, offsetof(struct ibv_port_attr, flags) + 1);
}

EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init) {
    if (!profile->shared_receives) return null_with(EOPNOTSUPP);
    if (init->attr.max_sge > profile->max_segments) return null_with(EINVAL);
    /* It has to fit under the limit, but nothing here remembers it in order to keep the charge. */
    size_t entries = init->attr.max_wr;
    if (!charge(entries)) return null_with(ENOMEM);
    refund(entries);
    return REAL(ibv_create_srq)(real_domain(pd), init);
}
