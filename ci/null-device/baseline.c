/*
 * The native benchmark's timed loops in plain C on libibverbs. Each does `count` WRITEs.
 *
 * They run on queues that the Rust side has set up, so both languages get the same attributes. As in
 * Rust, every request is built afresh, small ones go inline, and every status is checked.
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

/* The Rust rows have the same shapes, in ends.rs and pages.rs. */
enum { SMALL = 64, BATCH = 16, DEPTH = 64 };
enum { PAGE = 4096, TRANSFER_PAGES = 4096, PAGE_CHAIN = 32, PAGE_DEPTH = 128 };

/* The most completions to take in one poll. */
enum { POLL = 32 };

/* Mirrors `Page` in pages.rs. */
struct page {
	uint64_t local_offset, remote_offset;
};

/* Mirrors `Link` in c.rs. */
struct link {
	struct ibv_qp *qp;
	const struct page *pages;
	uint64_t address, remote_address;
	uint32_t key, remote_key;
};

static _Noreturn void fail(const char *step)
{
	fprintf(stderr, "the C baseline cannot %s\n", step);
	exit(1);
}

static inline void describe(const struct link *link, struct page place, uint32_t len, unsigned flags,
			    uint64_t id, struct ibv_sge *sge, struct ibv_send_wr *wr)
{
	*sge = (struct ibv_sge){ .addr = link->address + place.local_offset, .length = len, .lkey = link->key };
	/* Only the fields that the verb reads: zeroing the rest would cost more than all of this. */
	wr->wr_id = id;
	wr->next = wr + 1;
	wr->sg_list = sge;
	wr->num_sge = 1;
	wr->opcode = IBV_WR_RDMA_WRITE;
	wr->send_flags = flags;
	wr->wr.rdma.remote_addr = link->remote_address + place.remote_offset;
	wr->wr.rdma.rkey = link->remote_key;
}

/* Posts `len` requests with one doorbell, and signals the last. */
static inline void post_chain(const struct link *link, struct ibv_send_wr *wr, int len)
{
	struct ibv_send_wr *bad;

	wr[len - 1].next = NULL;
	wr[len - 1].send_flags |= IBV_SEND_SIGNALED;
	if (ibv_post_send(link->qp, wr, &bad))
		fail("post");
}

/* A request's id is the number of requests up to and including it. Returns how many have finished. */
static inline uint64_t poll_once(struct ibv_cq *cq, uint64_t done)
{
	struct ibv_wc wc[POLL];
	int count = ibv_poll_cq(cq, POLL, wc);

	if (count < 0)
		fail("poll");
	for (int i = 0; i < count; i++) {
		if (wc[i].status != IBV_WC_SUCCESS)
			fail("complete a request");
		done = wc[i].wr_id;
	}
	return done;
}

/* Posts a chain of small WRITEs and waits for its one completion, over and over. */
static inline __attribute__((always_inline)) void in_chains(const struct link link, uint64_t count, int len)
{
	struct ibv_cq *cq = link.qp->send_cq;
	struct ibv_sge sge[BATCH];
	struct ibv_send_wr wr[BATCH];
	struct ibv_wc wc;

	for (uint64_t id = 0; id < count; id += len) {
		int polled;

		for (int i = 0; i < len; i++)
			describe(&link, (struct page){ 0 }, SMALL, IBV_SEND_INLINE, id, &sge[i], &wr[i]);
		post_chain(&link, wr, len);
		while (!(polled = ibv_poll_cq(cq, 1, &wc)))
			;
		if (polled < 0 || wc.status != IBV_WC_SUCCESS)
			fail("complete a request");
	}
}

void baseline_singly(const struct link *link, uint64_t count)
{
	in_chains(*link, count, 1);
}

void baseline_in_batches(const struct link *link, uint64_t count)
{
	in_chains(*link, count, BATCH);
}

/* Keeps the send queue full. As with independent tasks, each WRITE has a doorbell and a completion. */
void baseline_in_flight(const struct link *shared, uint64_t count)
{
	const struct link link = *shared;
	struct ibv_cq *cq = link.qp->send_cq;
	struct ibv_sge sge;
	struct ibv_send_wr wr;

	for (uint64_t posted = 0, done = 0; done < count; done = poll_once(cq, done))
		for (uint64_t end = done + DEPTH < count ? done + DEPTH : count; posted < end;) {
			describe(&link, (struct page){ 0 }, SMALL, IBV_SEND_INLINE, ++posted, &sge, &wr);
			post_chain(&link, &wr, 1);
		}
}

/* Writes the first `count` pages, and waits until all have finished. */
static void transfer(const struct link link, uint64_t count)
{
	struct ibv_cq *cq = link.qp->send_cq;
	struct ibv_sge sge[PAGE_CHAIN];
	struct ibv_send_wr wr[PAGE_CHAIN];

	for (uint64_t posted = 0, done = 0; done < count; done = poll_once(cq, done))
		while (posted < count && posted - done + PAGE_CHAIN <= PAGE_DEPTH) {
			for (int i = 0; i < PAGE_CHAIN; i++, posted++)
				describe(&link, link.pages[posted], PAGE, 0, posted + 1, &sge[i], &wr[i]);
			post_chain(&link, wr, PAGE_CHAIN);
		}
}

void baseline_pages(const struct link *link, uint64_t count)
{
	for (; count > TRANSFER_PAGES; count -= TRANSFER_PAGES)
		transfer(*link, TRANSFER_PAGES);
	transfer(*link, count);
}
