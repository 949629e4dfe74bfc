/*
 * A verbs device that moves no data, for timing a library natively with no kernel or guest.
 *
 * Preloaded, it replaces libibverbs' entry points. Its post and poll do the processor's share of a
 * NIC provider's work, and the NIC's share takes no time. Sends of every kind succeed, receives
 * never complete, and nothing is flushed.
 */
#pragma once

#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>

/* Processors prefetch cache lines in pairs, so objects of different threads keep this far apart. */
enum { SEPARATION = 128 };

/* What one completion queue or protection domain has seen. Mirrors `Counts` in device.rs. */
struct counts {
	uint64_t requests, doorbells, entries, registrations;
};

/* A work queue entry. Its inline data or its segments follow it. */
struct work {
	uint64_t id, remote_address;
	uint32_t remote_key, opcode, flags, len;
	unsigned char payload[];
};

/* A completion entry, which names a position in a send queue. */
struct entry {
	struct queue_pair *queue_pair;
	uint32_t position;
};

struct completion_queue {
	struct ibv_cq verbs;
	/* It also covers the send queues that complete here, so a post and a poll take one lock each. */
	pthread_spinlock_t lock;
	/* A poll can return the entries in `tail..ready`. Those in `ready..head` are still in flight. */
	uint32_t tail, ready, head, mask;
	bool armed;
	struct entry *entries;
	struct counts *counts;
	/* The events that nobody has read, and the channel's next queue. The channel's lock covers both. */
	uint32_t events;
	struct completion_queue *next;
};

struct queue_pair {
	struct ibv_qp verbs;
	/* The requests in `tail..head` hold their slots until a poll returns their entry or a later one. */
	uint32_t tail, head, mask, stride;
	unsigned char *slots;
	struct ibv_qp_init_attr creation;
	struct ibv_qp_attr attributes;
};

#pragma GCC visibility push(hidden)

/* objects.c */
_Noreturn void fail(const char *reason);
void *allocate(size_t size);
uint32_t new_handle(void);
struct counts *new_counts(void);

/* data_path.c */
int post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **bad);
int post_receive(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **bad);
int poll_queue(struct ibv_cq *verbs, int room, struct ibv_wc *out);
int arm_queue(struct ibv_cq *verbs, int solicited_only);

/* channel.c */
void join_channel(struct completion_queue *queue);
void leave_channel(struct completion_queue *queue);
void raise_event(struct completion_queue *queue);

#pragma GCC visibility pop
