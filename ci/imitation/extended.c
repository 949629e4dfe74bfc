/* The extended verbs that Soft-RoCE lacks: a clock, timestamps and thread domains. */
#include "imitation.h"

#include <time.h>

/* The rate and the width are made up, so that both the conversion and the mask matter. */
enum { CLOCK_KHZ = 156250 };
static const uint64_t TIMESTAMP_MASK = (1ull << 41) - 1;

static uint64_t ticks(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    /* The bits above the mask are noise. */
    return (now.tv_sec * 1000000000ull + now.tv_nsec) * 5 / 32 + 3 * (TIMESTAMP_MASK + 1);
}

static int query_device(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                        struct ibv_device_attr_ex *out, size_t size) {
    struct ibv_device_attr_ex attr = {0};
    int error = input && input->comp_mask ? EINVAL : ibv_query_device(context, &attr.orig_attr);
    if (error) return error;
    if (profile->timestamps) {
        attr.hca_core_clock = CLOCK_KHZ;
        attr.completion_timestamp_mask = TIMESTAMP_MASK;
    }
    /* This is only said. Soft-RoCE still refuses to register such memory. */
    if (profile->advertises_paging) {
        attr.odp_caps.general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
        attr.odp_caps.per_transport_caps.rc_odp_caps = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV |
            IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_SRQ_RECV;
        attr.odp_caps.per_transport_caps.ud_odp_caps = IBV_ODP_SUPPORT_SEND;
    }
    memset(out, 0, size);
    memcpy(out, &attr, MIN(size, sizeof attr));
    return 0;
}

/* mlx5/verbs.c puts the ticks in the field for nanoseconds. */
static int query_clock(struct ibv_context *context, struct ibv_values_ex *values) {
    (void)context;
    if (values->comp_mask != IBV_VALUES_MASK_RAW_CLOCK) return EINVAL;
    values->raw_clock = (struct timespec){.tv_nsec = ticks()};
    return 0;
}

/* Thread domains. Each counts its users, and refuses to go before them, as mlx5's and hns's do. */

struct thread_domain {
    struct ibv_td td;
    _Atomic int users;
};

struct parent_domain {
    struct ibv_pd pd;
    struct ibv_pd *real;
    struct thread_domain *threads;
    _Atomic int users;
};

/* No domain of the kernel's has this handle. */
static const uint32_t PARENT_HANDLE = UINT32_MAX;

static struct parent_domain *as_parent(struct ibv_pd *pd) {
    return pd && pd->handle == PARENT_HANDLE ? (struct parent_domain *)pd : NULL;
}

static struct ibv_td *allocate_threads(struct ibv_context *context, struct ibv_td_init_attr *init) {
    if (init->comp_mask) return null_with(EINVAL);
    struct thread_domain *threads = allocate(sizeof *threads);
    threads->td.context = context;
    return &threads->td;
}

static int free_threads(struct ibv_td *td) {
    if (((struct thread_domain *)td)->users) return EBUSY;
    count(DEALLOC_TD);
    free(td);
    return 0;
}

static struct ibv_pd *allocate_parent(struct ibv_context *context, struct ibv_parent_domain_init_attr *init) {
    if (init->comp_mask || !init->td || !init->pd || as_parent(init->pd)) return null_with(EINVAL);
    struct parent_domain *parent = allocate(sizeof *parent);
    parent->pd = (struct ibv_pd){.context = context, .handle = PARENT_HANDLE};
    parent->real = init->pd;
    parent->threads = (struct thread_domain *)init->td;
    parent->threads->users++;
    return &parent->pd;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *pd) {
    struct parent_domain *parent = as_parent(pd);
    if (!parent) {
        forget_domain(pd);
        return REAL(ibv_dealloc_pd)(pd);
    }
    if (parent->users) return EBUSY;
    parent->threads->users--;
    free(parent);
    return 0;
}

struct ibv_pd *real_domain(struct ibv_pd *pd) {
    if (!as_parent(pd)) return pd;
    count(UNLOCKED_QUEUE);
    return as_parent(pd)->real;
}

void leave_parent(struct ibv_pd *pd) {
    if (pd) as_parent(pd)->users--;
}

/* Extended completion queues. A poll starts and ends on one thread, so its entry can be kept there. */

static _Thread_local struct { struct ibv_cq_ex *cq; struct ibv_wc entry; uint64_t timestamp; } current;

static int take_entry(struct ibv_cq_ex *cq) {
    if (poll_completions(ibv_cq_ex_to_cq(cq), 1, &current.entry) == 0) return ENOENT;
    /* Soft-RoCE does not say when the request ended, so this is the first moment that it is known. */
    current.timestamp = ticks() & TIMESTAMP_MASK;
    current.cq = cq;
    cq->wr_id = current.entry.wr_id;
    cq->status = current.entry.status;
    return 0;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) {
    if (current.cq) give_up("a poll was started within another");
    return attr->comp_mask ? EINVAL : take_entry(cq);
}

static int next_poll(struct ibv_cq_ex *cq) {
    if (current.cq != cq) give_up("a poll was continued that had not started");
    return take_entry(cq);
}

static void end_poll(struct ibv_cq_ex *cq) {
    if (current.cq != cq) give_up("a poll was ended that had not started");
    current.cq = NULL;
}

#define READER(type, name, value)                                            \
    static type name(struct ibv_cq_ex *cq) {                                 \
        if (current.cq != cq) give_up("an entry was read outside its poll"); \
        return value;                                                        \
    }
READER(enum ibv_wc_opcode, read_opcode, current.entry.opcode)
READER(uint32_t, read_vendor_code, current.entry.vendor_err)
READER(unsigned, read_flags, current.entry.wc_flags)
READER(uint32_t, read_length, current.entry.byte_len)
READER(__be32, read_immediate, current.entry.imm_data)
READER(uint32_t, read_number, current.entry.qp_num)
READER(uint32_t, read_source, current.entry.src_qp)
READER(uint32_t, read_lid, current.entry.slid)
READER(uint8_t, read_level, current.entry.sl)
READER(uint8_t, read_path_bits, current.entry.dlid_path_bits)
READER(uint64_t, read_timestamp, current.timestamp)

static struct ibv_cq_ex *create_queue(struct ibv_context *context, struct ibv_cq_init_attr_ex *init) {
    uint64_t fields = init->wc_flags;
    if (fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP && !profile->timestamps) return null_with(EOPNOTSUPP);
    struct ibv_pd *parent = init->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD ? init->parent_domain : NULL;
    if (init->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD && !as_parent(parent)) return null_with(EINVAL);
    /* Soft-RoCE's queues all have room for the extended form. */
    struct ibv_cq *plain = ibv_create_cq(context, init->cqe, init->cq_context, init->channel, init->comp_vector);
    if (!plain) return NULL;
    if (parent) {
        as_parent(parent)->users++;
        join_parent(plain, parent);
    }
    if (init->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS && init->flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED)
        count(UNLOCKED_QUEUE);

    struct ibv_cq_ex *cq = (struct ibv_cq_ex *)plain;
    cq->start_poll = start_poll;
    cq->next_poll = next_poll;
    cq->end_poll = end_poll;
    cq->read_opcode = read_opcode;
    cq->read_vendor_err = read_vendor_code;
    cq->read_wc_flags = read_flags;
    cq->read_byte_len = fields & IBV_WC_EX_WITH_BYTE_LEN ? read_length : NULL;
    cq->read_imm_data = fields & IBV_WC_EX_WITH_IMM ? read_immediate : NULL;
    cq->read_qp_num = fields & IBV_WC_EX_WITH_QP_NUM ? read_number : NULL;
    cq->read_src_qp = fields & IBV_WC_EX_WITH_SRC_QP ? read_source : NULL;
    cq->read_slid = fields & IBV_WC_EX_WITH_SLID ? read_lid : NULL;
    cq->read_sl = fields & IBV_WC_EX_WITH_SL ? read_level : NULL;
    cq->read_dlid_path_bits = fields & IBV_WC_EX_WITH_DLID_PATH_BITS ? read_path_bits : NULL;
    cq->read_completion_ts = fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP ? read_timestamp : NULL;
    return cq;
}

void extend(struct verbs_context *verbs) {
    verbs->query_device_ex = query_device;
    verbs->query_rt_values = profile->timestamps ? query_clock : NULL;
    verbs->create_cq_ex = profile->extended_polling ? create_queue : NULL;
    if (profile->thread_domains) {
        verbs->alloc_td = allocate_threads;
        verbs->dealloc_td = free_threads;
        verbs->alloc_parent_domain = allocate_parent;
    }
    /* These would go round this layer, so the device has none. */
    verbs->create_qp_ex = NULL;
    verbs->create_srq_ex = NULL;
}
