/* Protection domains and memory regions. No access is checked against a region's bounds or rights. */
#include <stdlib.h>

#include "device.h"

struct region {
	struct ibv_mr verbs;
	/* What to add to an address in a request, to get the address in this process. */
	uintptr_t offset;
};

static struct table regions;

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct domain *domain = allocate(sizeof(*domain));

	domain->verbs = (struct ibv_pd){ .context = context, .handle = new_handle() };
	domain->counts = new_counts();
	domain->slowdown = current_slowdown();
	return &domain->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *domain)
{
	free(domain);
	return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *verbs, void *start, size_t len, uint64_t address, unsigned)
{
	struct domain *domain = (struct domain *)verbs;
	struct region *region = allocate(sizeof(*region));

	wait_for_registration(domain, len);
	region->verbs = (struct ibv_mr){ .context = verbs->context, .pd = verbs, .addr = start, .length = len };
	region->offset = (uintptr_t)start - address;
	lock_link();
	region->verbs.lkey = table_add(&regions, region);
	region->verbs.rkey = region->verbs.lkey;
	domain->counts->registrations++;
	unlock_link();
	return &region->verbs;
}

int ibv_dereg_mr(struct ibv_mr *region)
{
	wait_for_registration((struct domain *)region->pd, 0);
	lock_link();
	table_remove(&regions, region->lkey);
	unlock_link();
	free(region);
	return 0;
}

/* The caller holds the link's lock. */
unsigned char *find_bytes(uint64_t address, uint32_t key)
{
	const struct region *region = table_find(&regions, key);

	if (!region)
		fail("a request has a key that is not registered");
	return (unsigned char *)(address + region->offset);
}
