/*
 * The native benchmark's loops in plain C between two connected queue pairs.
 *
 * They run on queues that the Rust side has set up. Both ends share one thread and one completion
 * queue, and every status is checked.
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

/* The Rust rows have the same shapes, in messages.rs. */
enum { SMALL = 64, RECEIVES = 64, BURST = 8 };

enum { SIGNAL_EVERY = 16, POLL = 32 };

/* Mirrors `Ends` in c_peers.rs. Both ends send from `source`, and all that arrives goes to `sink`. */
struct ends {
	struct ibv_qp *qp[2];
	struct ibv_sge source, sink;
	uint64_t sent[2];
	/* How many WRITEs to keep in flight. */
	uint64_t depth;
};

static _Noreturn void fail(const char *step)
{
	fprintf(stderr, "the C baseline cannot %s\n", step);
	exit(1);
}

static inline void post_receive(struct ends *ends, int end)
{
	struct ibv_recv_wr wr = { .wr_id = end, .sg_list = &ends->sink, .num_sge = 1 };
	struct ibv_recv_wr *bad;

	if (ibv_post_recv(ends->qp[end], &wr, &bad))
		fail("post a receive");
}

static inline void post(struct ends *ends, int end, enum ibv_wr_opcode opcode, unsigned flags)
{
	struct ibv_send_wr wr, *bad;

	/* Only the fields that the verb reads: zeroing the rest would cost more than all of this. */
	wr.wr_id = 0;
	wr.next = NULL;
	wr.sg_list = &ends->source;
	wr.num_sge = 1;
	wr.opcode = opcode;
	wr.send_flags = flags;
	if (opcode == IBV_WR_RDMA_WRITE) {
		wr.wr.rdma.remote_addr = ends->sink.addr;
		wr.wr.rdma.rkey = ends->sink.lkey;
	}
	if (ibv_post_send(ends->qp[end], &wr, &bad))
		fail("post");
}

static inline void send_message(struct ends *ends, int end)
{
	unsigned flags = ends->source.length <= SMALL ? IBV_SEND_INLINE : 0;

	if (++ends->sent[end] % SIGNAL_EVERY == 0)
		flags |= IBV_SEND_SIGNALED;
	post(ends, end, IBV_WR_SEND, flags);
}

/* Polls once, and returns how many entries have this opcode. Each receive that was used is replaced. */
static inline int poll_for(struct ends *ends, enum ibv_wc_opcode opcode)
{
	struct ibv_wc wc[POLL];
	int count = ibv_poll_cq(ends->qp[0]->send_cq, POLL, wc);
	int found = 0;

	if (count < 0)
		fail("poll");
	for (int i = 0; i < count; i++) {
		if (wc[i].status != IBV_WC_SUCCESS)
			fail("complete a request");
		if (wc[i].opcode == IBV_WC_RECV)
			post_receive(ends, wc[i].wr_id);
		found += wc[i].opcode == opcode;
	}
	return found;
}

static inline void take_messages(struct ends *ends, int count)
{
	while (count > 0)
		count -= poll_for(ends, IBV_WC_RECV);
}

void baseline_post_receives(struct ends *ends, uint64_t)
{
	for (int i = 0; i < RECEIVES; i++) {
		post_receive(ends, 0);
		post_receive(ends, 1);
	}
}

void baseline_round_trips(struct ends *ends, uint64_t count)
{
	for (uint64_t i = 0; i < 2 * count; i++) {
		send_message(ends, i % 2);
		take_messages(ends, 1);
	}
}

void baseline_one_way(struct ends *ends, uint64_t count)
{
	for (uint64_t sent = 0; sent < count; sent += BURST) {
		for (int i = 0; i < BURST; i++)
			send_message(ends, 0);
		take_messages(ends, BURST);
	}
}

/* As with independent tasks, each WRITE has a doorbell and a completion. */
void baseline_writes(struct ends *ends, uint64_t count)
{
	for (uint64_t posted = 0, done = 0; done < count; done += poll_for(ends, IBV_WC_RDMA_WRITE))
		for (; posted < count && posted - done < ends->depth; posted++)
			post(ends, 0, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED);
}
