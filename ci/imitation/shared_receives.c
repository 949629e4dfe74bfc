/* A NIC checks a shared receive's key in the shared queue's domain, and Soft-RoCE in the queue pair's. So once a
 * domain has a queue pair on another domain's shared queue, all that is made in it is really made in that other
 * one. The two are then not kept apart here, as they are on the simulated device. */
#include "imitation.h"

static struct joined {
    struct ibv_pd *domain, *host;
    struct joined *next;
} *joined;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The caller holds `lock`. */
static struct joined **link_to(struct ibv_pd *domain) {
    struct joined **link = &joined;
    while (*link && (*link)->domain != domain) link = &(*link)->next;
    return link;
}

void join_domain(struct ibv_pd *domain, struct ibv_pd *host) {
    pthread_mutex_lock(&lock);
    struct joined **link = link_to(domain);
    if (!*link && domain != host) {
        *link = allocate(sizeof **link);
        **link = (struct joined){.domain = domain, .host = host};
    }
    pthread_mutex_unlock(&lock);
}

struct ibv_pd *host_domain(struct ibv_pd *domain) {
    pthread_mutex_lock(&lock);
    struct joined *found = *link_to(domain);
    if (found) domain = found->host;
    pthread_mutex_unlock(&lock);
    return domain;
}

void forget_domain(struct ibv_pd *domain) {
    pthread_mutex_lock(&lock);
    struct joined **link = link_to(domain), *found = *link;
    if (found) *link = found->next;
    pthread_mutex_unlock(&lock);
    free(found);
}
