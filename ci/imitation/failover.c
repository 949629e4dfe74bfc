/* A bond's failover from one device to another. `cma_netdev_change`, in the kernel's core/cma.c,
 * raises ADDR_CHANGE and does nothing else. So a listener keeps its port and stays on the old
 * device, where no request arrives any more. A listener that is made afterwards works. */
#include "imitation.h"

static struct listener {
    struct rdma_cm_id *id;
    /* Only the kernel can make a channel readable. After a failover, this second id of the channel
     * resolves an address, and its event is passed off as the listener's ADDR_CHANGE. */
    struct rdma_cm_id *messenger;
    struct listener *next;
} *listeners;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void note_listener(struct rdma_cm_id *id) {
    /* A wildcard listener has no device, and the kernel tells it nothing. */
    if (!id->verbs) return;
    pthread_mutex_lock(&lock);
    struct listener *listener = listeners;
    while (listener && listener->id != id) listener = listener->next;
    if (!listener) {
        listener = allocate(sizeof *listener);
        *listener = (struct listener){.id = id, .next = listeners};
        listeners = listener;
    }
    pthread_mutex_unlock(&lock);
}

EXPORT void imitation_address_change(void) {
    pthread_mutex_lock(&lock);
    for (struct listener *listener = listeners; listener; listener = listener->next) {
        struct rdma_cm_id *id = listener->id;
        if (listener->messenger) continue;
        if (REAL(rdma_create_id)(id->channel, &listener->messenger, NULL, id->ps) ||
            REAL(rdma_resolve_addr)(listener->messenger, NULL, rdma_get_local_addr(id), 2000))
            give_up("cannot raise an event on a listener's channel");
    }
    pthread_mutex_unlock(&lock);
}

bool survives_failover(struct rdma_cm_event *event) {
    bool unheard = false;
    pthread_mutex_lock(&lock);
    for (struct listener *listener = listeners; listener; listener = listener->next) {
        if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            unheard |= listener->messenger && event->listen_id == listener->id;
        } else if (event->id == listener->messenger) {
            /* librdmacm acknowledges an event by a pointer of its own, and not by `id`. */
            event->id = listener->id;
            event->event = RDMA_CM_EVENT_ADDR_CHANGE;
            event->status = 0;
        }
    }
    pthread_mutex_unlock(&lock);
    if (!unheard) return true;
    /* Destroying the request's id turns the peer away. */
    struct rdma_cm_id *request = event->id;
    REAL(rdma_ack_cm_event)(event);
    REAL(rdma_destroy_id)(request);
    return false;
}

EXPORT int rdma_destroy_id(struct rdma_cm_id *id) {
    pthread_mutex_lock(&lock);
    struct listener **link = &listeners;
    while (*link && (*link)->id != id) link = &(*link)->next;
    struct listener *listener = *link;
    if (listener) *link = listener->next;
    pthread_mutex_unlock(&lock);
    if (listener && listener->messenger) REAL(rdma_destroy_id)(listener->messenger);
    free(listener);
    return REAL(rdma_destroy_id)(id);
}
