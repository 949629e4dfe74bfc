/* What all of the device's objects need: memory, a handle and counters. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

/* Counters are never freed, so the totals include the objects that have been destroyed. */
static struct record {
	struct counts counts;
	struct record *next;
} *records;
static pthread_mutex_t records_lock = PTHREAD_MUTEX_INITIALIZER;

void fail(const char *reason)
{
	fprintf(stderr, "null device: %s\n", reason);
	abort();
}

/* Returns zeroed memory that shares no cache line with any other. */
void *allocate(size_t size)
{
	size_t rounded = (size + SEPARATION - 1) / SEPARATION * SEPARATION;
	void *memory = aligned_alloc(SEPARATION, rounded);

	if (!memory)
		fail("out of memory");
	return memset(memory, 0, rounded);
}

uint32_t new_handle(void)
{
	/* Queue pairs 0 and 1 are InfiniBand's own. */
	static uint32_t next = 2;

	return __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED);
}

/* Gives the object a handle whose slot is free, and returns that. */
uint32_t table_add(struct table *table, void *object)
{
	for (int tries = 0; tries < TABLE_SIZE; tries++) {
		uint32_t handle = new_handle();

		if (table->slots[handle % TABLE_SIZE].object)
			continue;
		table->slots[handle % TABLE_SIZE].handle = handle;
		table->slots[handle % TABLE_SIZE].object = object;
		return handle;
	}
	fail("there are too many objects");
}

void *table_find(const struct table *table, uint32_t handle)
{
	if (table->slots[handle % TABLE_SIZE].handle != handle)
		return NULL;
	return table->slots[handle % TABLE_SIZE].object;
}

void table_remove(struct table *table, uint32_t handle)
{
	table->slots[handle % TABLE_SIZE].object = NULL;
}

struct counts *new_counts(void)
{
	struct record *record = allocate(sizeof(*record));

	pthread_mutex_lock(&records_lock);
	record->next = records;
	records = record;
	pthread_mutex_unlock(&records_lock);
	return &record->counts;
}

/* Adds up every object's counters. What other threads are doing meanwhile may be left out. */
struct counts null_device_counts(void)
{
	struct counts total = { 0 };

	pthread_mutex_lock(&records_lock);
	for (const struct record *record = records; record; record = record->next) {
		total.looped_requests += record->counts.looped_requests;
		total.doorbells += record->counts.doorbells;
		total.entries += record->counts.entries;
		total.interrupts += record->counts.interrupts;
		total.registrations += record->counts.registrations;
	}
	pthread_mutex_unlock(&records_lock);
	return total;
}
