/*
 * The benchmark's timed loops in plain C on libibverbs.
 *
 * They run on queues that the Rust side has set up, so both languages get the same attributes.
 * As in Rust, every request is built afresh, signalled, and inline if it fits, and every status is
 * checked.
 */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { POLL = 32, ACK_EVERY = 256 };

/* Mirrors `Link` in c.rs. */
struct link {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	uint64_t address, remote_address;
	uint32_t len, key, remote_key, inline_len;
	/* Requests to keep in flight, or receives to keep posted. */
	uint32_t depth;
	uint32_t receives_posted, unacknowledged;
	bool armed;
};

static void fail(const char *step)
{
	fprintf(stderr, "the C baseline cannot %s\n", step);
	exit(1);
}

static inline void describe(const struct link *link, enum ibv_wr_opcode opcode, uint64_t id,
			    struct ibv_sge *sge, struct ibv_send_wr *wr)
{
	bool is_inline = opcode != IBV_WR_RDMA_READ && link->len <= link->inline_len;

	*sge = (struct ibv_sge){ .addr = link->address, .length = link->len, .lkey = link->key };
	/* Only the fields that the verb reads: zeroing the rest would cost more than all of this. */
	wr->wr_id = id;
	wr->next = NULL;
	wr->sg_list = sge;
	wr->num_sge = 1;
	wr->opcode = opcode;
	wr->send_flags = IBV_SEND_SIGNALED | (is_inline ? IBV_SEND_INLINE : 0);
	wr->wr.rdma.remote_addr = link->remote_address;
	wr->wr.rdma.rkey = link->remote_key;
}

static inline void post(const struct link *link, enum ibv_wr_opcode opcode, uint64_t id)
{
	struct ibv_sge sge;
	struct ibv_send_wr wr, *bad;

	describe(link, opcode, id, &sge, &wr);
	if (ibv_post_send(link->qp, &wr, &bad))
		fail("post a send");
}

static inline int poll_once(const struct link *link, int most, struct ibv_wc *wc)
{
	int count = ibv_poll_cq(link->cq, most, wc);

	if (count < 0)
		fail("poll");
	for (int i = 0; i < count; i++)
		if (wc[i].status != IBV_WC_SUCCESS)
			fail("complete a request");
	return count;
}

/* Polls first, and arms and sleeps only if that finds nothing. The channel is blocking. */
static inline int await(struct link *link, struct ibv_wc *wc)
{
	for (;;) {
		struct ibv_cq *cq;
		void *context;
		int count = poll_once(link, POLL, wc);

		if (count)
			return count;
		if (!link->armed) {
			if (ibv_req_notify_cq(link->cq, 0))
				fail("arm");
			link->armed = true;
			continue;
		}
		if (ibv_get_cq_event(link->cq->channel, &cq, &context))
			fail("get an event");
		link->armed = false;
		if (++link->unacknowledged == ACK_EVERY) {
			ibv_ack_cq_events(cq, ACK_EVERY);
			link->unacknowledged = 0;
		}
	}
}

void finish(struct link *link, uint64_t unused)
{
	(void)unused;
	ibv_ack_cq_events(link->cq, link->unacknowledged);
}

void post_write(struct link *link, uint64_t id)
{
	post(link, IBV_WR_RDMA_WRITE, id);
}

void poll_write(struct link *link, uint64_t unused)
{
	struct ibv_wc wc;

	(void)unused;
	while (!poll_once(link, 1, &wc))
		;
}

static inline void in_flight(struct link *link, enum ibv_wr_opcode opcode, uint64_t count)
{
	struct ibv_wc wc[POLL];

	for (uint64_t posted = 0, done = 0; done < count; done += await(link, wc))
		while (posted < count && posted - done < link->depth)
			post(link, opcode, posted++);
}

void await_writes(struct link *link, uint64_t count)
{
	in_flight(link, IBV_WR_RDMA_WRITE, count);
}

void await_reads(struct link *link, uint64_t count)
{
	in_flight(link, IBV_WR_RDMA_READ, count);
}

/*
 * Transfers of scattered pages, in chains of 32 with the last of each signalled. `len` is that of the
 * memory at each end. The order is that of `one_sided.rs`.
 */
void write_pages(struct link *link, uint64_t transfers)
{
	enum { PAGES = 256, CHAIN = 32 };
	uint32_t page_len = link->len / PAGES;
	struct ibv_sge sge[CHAIN];
	struct ibv_send_wr wr[CHAIN], *bad;
	struct ibv_wc wc[POLL];

	while (transfers--)
		for (uint32_t posted = 0, done = 0; done < PAGES; done += CHAIN * await(link, wc))
			while (posted < PAGES && posted - done < link->depth) {
				for (int i = 0; i < CHAIN; i++, posted++) {
					describe(link, IBV_WR_RDMA_WRITE, posted, &sge[i], &wr[i]);
					sge[i].addr += posted * 7 % PAGES * page_len;
					sge[i].length = page_len;
					wr[i].wr.rdma.remote_addr += posted * 13 % PAGES * page_len;
					wr[i].next = i + 1 < CHAIN ? &wr[i + 1] : NULL;
					wr[i].send_flags = i + 1 < CHAIN ? 0 : IBV_SEND_SIGNALED;
				}
				if (ibv_post_send(link->qp, wr, &bad))
					fail("post pages");
			}
}

/* Tops up the receives with one call, once half are used. The buffer has room after the message. */
void post_receives(struct link *link, uint64_t unused)
{
	struct ibv_sge sge = { .addr = link->address + link->len, .length = link->len, .lkey = link->key };
	uint32_t count = link->depth - link->receives_posted;

	(void)unused;
	if (count < link->depth / 2)
		return;
	struct ibv_recv_wr wr[count], *bad;
	for (uint32_t i = 0; i < count; i++)
		wr[i] = (struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1, .next = i + 1 < count ? &wr[i + 1] : NULL };
	if (ibv_post_recv(link->qp, wr, &bad))
		fail("post receives");
	link->receives_posted = link->depth;
}

static inline void await_message(struct link *link)
{
	struct ibv_wc wc[POLL];

	for (bool arrived = false; !arrived;)
		for (int i = 0, count = await(link, wc); i < count; i++)
			arrived |= wc[i].opcode == IBV_WC_RECV;
	link->receives_posted--;
}

/* A managed message is signalled once in half a send queue, and so is this. */
static inline void send_message(struct link *link)
{
	static uint32_t sent;
	struct ibv_sge sge;
	struct ibv_send_wr wr, *bad;

	describe(link, IBV_WR_SEND, 0, &sge, &wr);
	if (++sent % 32)
		wr.send_flags &= ~IBV_SEND_SIGNALED;
	if (ibv_post_send(link->qp, &wr, &bad))
		fail("send");
	post_receives(link, 0);
}

void ping(struct link *link, uint64_t count)
{
	while (count--) {
		send_message(link);
		await_message(link);
	}
}

void pong(struct link *link, uint64_t count)
{
	while (count--) {
		await_message(link);
		send_message(link);
	}
}
