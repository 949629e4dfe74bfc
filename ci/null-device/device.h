/*
 * A verbs device for timing a library natively, in one process, with no kernel or guest.
 *
 * Preloaded, it replaces the entry points of libibverbs and librdmacm. A queue pair works in one of
 * two ways, and all that share a completion queue must work in the same way.
 *
 * - One that is connected to itself is *looped*, and moves no data. Its post and poll do the
 *   processor's share of a NIC provider's work, and the NIC's share takes no time. Sends of every
 *   kind succeed, receives never complete, and nothing is flushed. See looped.c.
 * - One that is connected to another has a *peer*, and carries SENDs, WRITEs and READs as RC does.
 *   Its requests take no time, or that of a link which is slowed down. See peers.c and link.c.
 */
#pragma once

#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>

/* Processors prefetch cache lines in pairs, so objects of different threads keep this far apart. */
enum { SEPARATION = 128 };

enum { MOST_SEGMENTS = 30, MOST_INLINE = 512, TABLE_SIZE = 1 << 17 };

/* The last device's link has a quarter of the others' rate. */
enum { DEVICES = 6, SLOW_DEVICE = 5 };

/* Times are nanoseconds on the monotonic clock. These two come before and after all others. */
#define AT_ONCE 0
#define NEVER UINT64_MAX

/* What one completion queue or protection domain has seen. Mirrors `Counts` in device.rs. */
struct counts {
	uint64_t looped_requests, doorbells, entries, interrupts, registrations;
};

/* What takes time. Each object keeps the costs from when it was made. Mirrors `Costs` in device.rs. */
struct costs {
	uint32_t doorbell_ns;
	/* How many times slower than life the link runs. With 0 there is no link, and nothing waits. */
	uint32_t slowdown;
	/* WRITEs and READs leave their bytes where they are, since on a NIC moving them costs the processor nothing. */
	bool skips_copies;
};

/* Finds objects by their handles. The link's lock covers it. */
struct table {
	struct {
		uint32_t handle;
		void *object;
	} slots[TABLE_SIZE];
};

struct domain {
	struct ibv_pd verbs;
	struct counts *counts;
	uint32_t slowdown;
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

/* A completion entry of a queue pair that has a peer. No poll returns it before it is due. */
struct arrival {
	struct ibv_wc completion;
	uint64_t due;
};

/* The entries in `tail..head`, in the order in which they are due. The link's lock covers them. */
struct arrivals {
	uint32_t tail, head, size;
	struct arrival *ring;
	/* When the armed queue is to raise its event, and the next queue that waits for such a time. */
	uint64_t alarm;
	struct completion_queue *next_alarm;
};

struct receive {
	uint64_t id;
	int count;
	struct ibv_sge segments[];
};

/* The receives in `tail..head` are posted. The link's lock covers them. */
struct receives {
	uint32_t tail, head, mask, stride;
	unsigned char *slots;
};

struct completion_queue {
	struct ibv_cq verbs;
	/* It also covers the send queues that complete here, so a post and a poll take one lock each. */
	pthread_spinlock_t lock;
	/* A poll can return the entries in `tail..ready`. Those in `ready..head` are still in flight. */
	uint32_t tail, ready, head, mask;
	bool armed, serves_loops, serves_peers;
	struct entry *entries;
	struct counts *counts;
	/* The events that nobody has read, and the channel's next queue. The channel's lock covers both. */
	uint32_t events;
	struct completion_queue *next;
	struct arrivals arrivals;
};

struct queue_pair {
	struct ibv_qp verbs;
	/* The requests in `tail..head` hold their slots until a poll returns their entry or a later one. */
	uint32_t tail, head, mask, stride;
	unsigned char *slots;
	/* A plain queue pair is looped, is ready to send and has a free doorbell. One test covers all that. */
	bool is_plain, has_peer, skips_copies;
	struct ibv_qp_init_attr creation;
	struct ibv_qp_attr attributes;
	uint32_t doorbell_rounds, slowdown;

	/* The link's lock covers the rest. */
	struct receives receives;
	/* The requests that wait for the peer to post a receive, oldest first. */
	struct held_request *first_held, *last_held;
	/* When this end's direction of the link is free, in nanoseconds with their fraction. */
	double link_free;
	/* When the latest send and the latest receive complete. No later one may overtake them. */
	uint64_t send_due, receive_due;
};

#pragma GCC visibility push(hidden)

/* objects.c */
_Noreturn void fail(const char *reason);
void *allocate(size_t size);
uint32_t new_handle(void);
struct counts *new_counts(void);
uint32_t table_add(struct table *table, void *object);
void *table_find(const struct table *table, uint32_t handle);
void table_remove(struct table *table, uint32_t handle);

/* memory.c */
unsigned char *find_bytes(uint64_t address, uint32_t key);

/* queues.c */
struct queue_pair *find_peer(const struct queue_pair *pair);

/* data_path.c */
int post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **bad);
int poll_queue(struct ibv_cq *verbs, int room, struct ibv_wc *out);
int arm_queue(struct ibv_cq *verbs, int solicited_only);

/* looped.c */
int post_looped(struct queue_pair *pair, struct ibv_send_wr *request, struct ibv_send_wr **bad);
int poll_looped(struct completion_queue *queue, int room, struct ibv_wc *out);
int arm_looped(struct completion_queue *queue, int solicited_only);
void discard_looped(struct queue_pair *pair);

/* peers.c. The last two need the link's lock. */
int post_to_peer(struct queue_pair *pair, struct ibv_send_wr *request);
int post_receive(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **bad);
void follow_state(struct queue_pair *pair);
void discard_for_peer(struct queue_pair *pair);

/* delivery.c. Both need the link's lock. */
bool deliver(struct queue_pair *pair, const struct ibv_send_wr *request);
void flush_receives(struct queue_pair *pair);

/* arrivals.c. The last two need the link's lock. */
int poll_arrivals(struct completion_queue *queue, int room, struct ibv_wc *out);
int arm_arrivals(struct completion_queue *queue);
void add_arrival(struct ibv_cq *verbs, struct ibv_wc completion, uint64_t due);
void discard_arrivals(struct ibv_cq *verbs, uint32_t queue_pair);

/* alarms.c. Both need the link's lock. */
void raise_event_at(struct completion_queue *queue, uint64_t due);
void cancel_alarm(struct completion_queue *queue);

/* link.c */
void lock_link(void);
void unlock_link(void);
uint64_t cross_link(struct queue_pair *from, uint64_t start, uint32_t len);
uint64_t one_way(const struct queue_pair *pair);
void wait_for_registration(const struct domain *domain, size_t len);

/* costs.c */
uint64_t now(void);
uint32_t current_slowdown(void);
bool currently_skips_copies(void);
uint32_t current_doorbell_rounds(void);
void busy_wait(uint32_t rounds);

/* channel.c */
void join_channel(struct completion_queue *queue);
void leave_channel(struct completion_queue *queue);
void raise_event(struct completion_queue *queue);

/* context.c */
extern struct ibv_device null_devices[DEVICES];
union ibv_gid gid_of(int device);

#pragma GCC visibility pop

static inline int device_of(const struct ibv_context *context)
{
	return context->device - null_devices;
}

static inline struct receive *receive_at(const struct receives *receives, uint32_t position)
{
	return (struct receive *)(receives->slots + (size_t)(position & receives->mask) * receives->stride);
}
