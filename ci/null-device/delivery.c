/*
 * Carrying out one request between peers.
 *
 * Its bytes are copied at once, and only its completions wait for the link. So a program that looks
 * at memory before it has a completion sees the bytes too early.
 */
#include <string.h>

#include "device.h"

static inline uint64_t later(uint64_t first, uint64_t second)
{
	return first > second ? first : second;
}

static inline unsigned char *local_bytes(const struct ibv_send_wr *request, const struct ibv_sge *segment)
{
	if (request->send_flags & IBV_SEND_INLINE)
		return (unsigned char *)(uintptr_t)segment->addr;
	return find_bytes(segment->addr, segment->lkey);
}

/* Copies bytes into a receive, after the `offset` that it already holds. */
static inline void scatter(const struct receive *receive, uint32_t offset, const unsigned char *bytes, uint32_t len)
{
	for (int i = 0; i < receive->count; i++) {
		const struct ibv_sge *segment = &receive->segments[i];

		if (offset >= segment->length) {
			offset -= segment->length;
			continue;
		}
		unsigned char *place = find_bytes(segment->addr, segment->lkey) + offset;
		uint32_t room = segment->length - offset;
		if (len <= room) {
			memcpy(place, bytes, len);
			return;
		}
		memcpy(place, bytes, room);
		bytes += room;
		len -= room;
		offset = 0;
	}
	fail("a message is longer than its receive");
}

/* Copies a SEND's bytes, and returns how many there are. */
static inline uint32_t copy_message(const struct ibv_send_wr *request, const struct receive *receive)
{
	uint32_t len = 0;

	for (int i = 0; i < request->num_sge; i++) {
		const struct ibv_sge *segment = &request->sg_list[i];

		if (segment->length)
			scatter(receive, len, local_bytes(request, segment), segment->length);
		len += segment->length;
	}
	return len;
}

/* Copies the bytes of a WRITE or a READ, and returns how many there are. */
static uint32_t copy_one_sided(const struct queue_pair *pair, const struct ibv_send_wr *request)
{
	uint32_t len = 0;

	for (int i = 0; i < request->num_sge; i++) {
		const struct ibv_sge *segment = &request->sg_list[i];

		/* An empty request needs no valid key. */
		if (!segment->length || pair->skips_copies) {
			len += segment->length;
			continue;
		}
		unsigned char *remote = find_bytes(request->wr.rdma.remote_addr + len, request->wr.rdma.rkey);
		if (request->opcode == IBV_WR_RDMA_READ)
			memcpy(local_bytes(request, segment), remote, segment->length);
		else
			memcpy(remote, local_bytes(request, segment), segment->length);
		len += segment->length;
	}
	return len;
}

/* Puts a request on the link, and notes when it completes. Returns when it reaches the peer. */
static uint64_t travel(struct queue_pair *pair, struct queue_pair *peer, bool is_read, uint32_t len)
{
	uint64_t arrival = cross_link(pair, now(), is_read ? 0 : len);
	uint64_t answer = is_read ? cross_link(peer, arrival, len) : arrival + one_way(pair);

	pair->send_due = later(pair->send_due, answer);
	return arrival;
}

void flush_receives(struct queue_pair *pair)
{
	struct receives *receives = &pair->receives;
	struct ibv_wc completion = { .status = IBV_WC_WR_FLUSH_ERR, .qp_num = pair->verbs.qp_num };

	while (receives->tail != receives->head) {
		completion.wr_id = receive_at(receives, receives->tail++)->id;
		add_arrival(pair->verbs.recv_cq, completion, pair->receive_due);
	}
}

/* The first request to find the peer gone fails the queue pair, and those after it are flushed. */
static __attribute__((noinline)) void fail_request(struct queue_pair *pair, const struct ibv_send_wr *request)
{
	struct ibv_wc completion = { .wr_id = request->wr_id, .qp_num = pair->verbs.qp_num };

	completion.status = pair->verbs.state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR;
	add_arrival(pair->verbs.send_cq, completion, pair->send_due);
	pair->verbs.state = IBV_QPS_ERR;
	pair->attributes.qp_state = IBV_QPS_ERR;
	flush_receives(pair);
}

static inline bool is_gone(const struct queue_pair *peer)
{
	return !peer || peer->verbs.state == IBV_QPS_ERR || peer->verbs.state == IBV_QPS_RESET;
}

/* Returns false, and does nothing, if the request must wait for the peer to connect or to post a receive. */
bool deliver(struct queue_pair *pair, const struct ibv_send_wr *request)
{
	struct queue_pair *peer = find_peer(pair);
	enum ibv_wr_opcode opcode = request->opcode;
	bool is_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
	bool is_read = opcode == IBV_WR_RDMA_READ;
	bool has_immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	const struct receive *receive = NULL;

	if (opcode > IBV_WR_RDMA_READ)
		fail("only SENDs, WRITEs and READs can go to a peer");
	if (pair->verbs.state == IBV_QPS_ERR || is_gone(peer)) {
		fail_request(pair, request);
		return true;
	}
	if (!peer->has_peer)
		return false;
	if (is_send || has_immediate) {
		if (peer->receives.tail == peer->receives.head)
			return false;
		receive = receive_at(&peer->receives, peer->receives.tail++);
	}

	uint32_t len = is_send ? copy_message(request, receive) : copy_one_sided(pair, request);
	uint64_t arrival = pair->slowdown ? travel(pair, peer, is_read, len) : AT_ONCE;

	if (receive) {
		struct ibv_wc completion = {
			.wr_id = receive->id, .qp_num = peer->verbs.qp_num, .byte_len = len,
			.opcode = is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
			.wc_flags = has_immediate ? IBV_WC_WITH_IMM : 0, .imm_data = request->imm_data,
		};

		peer->receive_due = arrival;
		add_arrival(peer->verbs.recv_cq, completion, arrival);
	}
	if (request->send_flags & IBV_SEND_SIGNALED || pair->creation.sq_sig_all) {
		struct ibv_wc completion = {
			.wr_id = request->wr_id, .qp_num = pair->verbs.qp_num, .byte_len = len,
			.opcode = is_send ? IBV_WC_SEND : is_read ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE,
		};

		add_arrival(pair->verbs.send_cq, completion, pair->send_due);
	}
	return true;
}
