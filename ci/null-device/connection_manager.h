/* What the connection manager's two files share. */
#pragma once

#include <rdma/rdma_cma.h>

#include "device.h"

#pragma GCC visibility push(hidden)

/* connection_events.c */
struct rdma_cm_event *new_event(struct rdma_cm_id *id, enum rdma_cm_event_type type);
void attach_offer(struct rdma_cm_event *event, const struct rdma_conn_param *offer, uint8_t padded_len);
void queue_event(struct rdma_cm_event *event);
void discard_events(struct rdma_cm_id *id);

#pragma GCC visibility pop
