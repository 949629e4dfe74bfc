/* The connection manager. On InfiniBand its ids are in the partition of the IPoIB interface that
 * has their address (`cma_ib_init_qp_attr`, in the kernel's core/cma.c), and its paths are LIDs. */
#include "imitation.h"

#include <semaphore.h>
#include <unistd.h>

static void show_id(struct rdma_cm_id *id) {
    if (!profile->infiniband || !id->verbs) return;
    struct rdma_ib_addr *address = &id->route.addr.addr.ibaddr;
    address->pkey = htobe16(CM_PARTITION);
    show_gid(&address->sgid);
    show_gid(&address->dgid);
    for (int index = 0; index < id->route.num_paths; index++) {
        struct ibv_sa_path_rec *path = &id->route.path_rec[index];
        path->pkey = address->pkey;
        path->slid = htobe16(show_gid(&path->sgid));
        path->dlid = htobe16(show_gid(&path->dgid));
    }
}

EXPORT int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *address) {
    int result = REAL(rdma_bind_addr)(id, address);
    if (!result) show_id(id);
    return result;
}

/* The id whose type of service this thread has set last. */
static _Thread_local struct rdma_cm_id *in_class;

EXPORT int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t length) {
    if (level == RDMA_OPTION_ID && name == RDMA_OPTION_ID_TOS) in_class = id;
    return REAL(rdma_set_option)(id, level, name, value, length);
}

/* With ibacm, `ucma_ib_resolve` in librdmacm's acm.c waits for a peer that is silent. Here the peers on one port are, until
 * the test ends that. */
static _Atomic uint16_t silent_port;
static sem_t answered;

EXPORT void imitation_silence_routes(uint16_t port) {
    if (port) sem_init(&answered, 0, 0);
    if (silent_port) sem_post(&answered);
    silent_port = port;
}

EXPORT int rdma_resolve_route(struct rdma_cm_id *id, int milliseconds) {
    bool is_silent = silent_port && be16toh(rdma_get_dst_port(id)) == silent_port;
    count(RESOLVE_ROUTE);
    while (is_silent && sem_wait(&answered)) {}
    return REAL(rdma_resolve_route)(id, milliseconds);
}

EXPORT int rdma_listen(struct rdma_cm_id *id, int backlog) {
    int result = REAL(rdma_listen)(id, backlog);
    if (result) return result;
    show_id(id);
    note_listener(id);
    if (id == in_class) count(LISTEN_IN_CLASS);
    /* It is counted last, so that a test which sees the count can connect. */
    count(LISTEN);
    return 0;
}

EXPORT int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attr, int *mask) {
    int result = REAL(rdma_init_qp_attr)(id, attr, mask);
    if (result || !profile->infiniband) return result;
    if (*mask & IBV_QP_PKEY_INDEX) attr->pkey_index = CM_PARTITION_INDEX;
    if (*mask & IBV_QP_AV) show_path(&attr->ah_attr);
    return 0;
}

/* Two queue pairs that were both left in the default partition would reach each other, though no
 * correct peer. So one in the wrong partition is refused when it is named to the peer. */
static bool is_outside_partition(struct rdma_cm_id *id, const struct rdma_conn_param *parameters) {
    if (!profile->infiniband || !id->verbs || !parameters || id->qp) return false;
    int index = partition_of(id->verbs->device, parameters->qp_num);
    return index >= 0 && index != CM_PARTITION_INDEX;
}

EXPORT int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *parameters) {
    count(CONNECT);
    return is_outside_partition(id, parameters) ? minus_one_with(EINVAL) : REAL(rdma_connect)(id, parameters);
}

EXPORT int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *parameters) {
    return is_outside_partition(id, parameters) ? minus_one_with(EINVAL) : REAL(rdma_accept)(id, parameters);
}

/* Set until librdmacm has asked the kernel for an event. */
static _Thread_local bool wants_event;

/* A thread that is preempted just after the kernel has given it an event, before librdmacm asks about that event's id. */
EXPORT ssize_t write(int file, const void *bytes, size_t length) {
    ssize_t result = REAL(write)(file, bytes, length);
    if (wants_event && result > 0 && habit("SLOW_EVENTS")) usleep(200000);
    wants_event = false;
    return result;
}

EXPORT int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **out) {
    do {
        wants_event = true;
        int result = REAL(rdma_get_cm_event)(channel, out);
        if (result) return result;
    } while (!survives_failover(*out));

    struct rdma_cm_event *event = *out;
    enum rdma_cm_event_type kind = event->event;
    /* librdmacm reads an id's addresses from the kernel afresh at these events. */
    if (kind == RDMA_CM_EVENT_ADDR_RESOLVED || kind == RDMA_CM_EVENT_ROUTE_RESOLVED ||
        kind == RDMA_CM_EVENT_CONNECT_REQUEST)
        show_id(event->id);
    bool found = kind == RDMA_CM_EVENT_ESTABLISHED && event->id->qp_type == IBV_QPT_UD;
    if (profile->infiniband && (found || kind == RDMA_CM_EVENT_MULTICAST_JOIN)) show_path(&event->param.ud.ah_attr);
    return 0;
}
