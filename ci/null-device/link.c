/*
 * The link between two peers: 400 Gb/s in each direction, with a round trip of 5 microseconds.
 *
 * It runs many times slower than life, and so does registering. The processor is then as good as
 * free, so a time divided by the slowdown is the best that a protocol could do on a NIC.
 */
#include <errno.h>
#include <sched.h>
#include <time.h>

#include "device.h"

/* link.rs has the same rate. A NIC starts no more than one request in `REQUEST_NS`. */
enum { BYTES_PER_NS = 50, ONE_WAY_NS = 2500, REQUEST_NS = 5 };
enum { REGISTRATION_NS = 50000, PAGE_NS = 40, PAGE = 4096 };

static bool is_locked;

/* A request touches both ends, so one lock covers them all. Like a provider's, it takes one atomic. */
void lock_link(void)
{
	while (__atomic_exchange_n(&is_locked, true, __ATOMIC_ACQUIRE))
		sched_yield();
}

void unlock_link(void)
{
	__atomic_store_n(&is_locked, false, __ATOMIC_RELEASE);
}

uint64_t one_way(const struct queue_pair *pair)
{
	return (uint64_t)ONE_WAY_NS * pair->slowdown;
}

/* Queues `len` bytes that are ready to leave at `start`, and returns when the last of them arrives. */
uint64_t cross_link(struct queue_pair *from, uint64_t start, uint32_t len)
{
	double ns = (double)len / BYTES_PER_NS;

	if (device_of(from->verbs.context) == SLOW_DEVICE)
		ns *= 4;
	if (ns < REQUEST_NS)
		ns = REQUEST_NS;
	if (from->link_free < start)
		from->link_free = start;
	from->link_free += ns * from->slowdown;
	return (uint64_t)from->link_free + one_way(from);
}

/* Takes as long as pinning `len` bytes does. Deregistering takes as long as pinning none. */
void wait_for_registration(const struct domain *domain, size_t len)
{
	uint64_t ns = (REGISTRATION_NS + len / PAGE * PAGE_NS) * domain->slowdown;
	struct timespec left = { .tv_sec = ns / 1000000000, .tv_nsec = ns % 1000000000 };

	while (ns && nanosleep(&left, &left) && errno == EINTR)
		;
}
