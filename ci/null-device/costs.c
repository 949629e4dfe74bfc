/* The costs that a program can set, and the busy wait that stands for a doorbell's write to the bus. */
#include <time.h>

#include "device.h"

static uint32_t slowdown, doorbell_rounds;
static bool skips_copies;

uint64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000ull + time.tv_nsec;
}

/* Without this, the processor would hide a part of the wait behind the work on either side of it. */
static inline void finish_instructions(void)
{
#if defined(__x86_64__)
	__asm__ volatile("lfence" ::: "memory");
#elif defined(__aarch64__)
	__asm__ volatile("isb" ::: "memory");
#endif
}

/*
 * Reading a clock takes too large a part of a doorbell's time, so this counts multiplications. Each
 * needs the result of the one before, which makes their pace steady.
 */
__attribute__((noinline)) void busy_wait(uint32_t rounds)
{
	uint64_t product = rounds;

	finish_instructions();
	for (uint32_t i = 0; i < rounds; i++) {
		product *= product;
		__asm__ volatile("" : "+r"(product));
	}
	finish_instructions();
}

/* Returns the nanoseconds of one wait. It takes the best sample, since other work can only add time. */
static double time_wait(uint32_t rounds)
{
	enum { SAMPLES = 100, WAITS = 200 };
	uint64_t best = NEVER;

	for (int sample = 0; sample < SAMPLES; sample++) {
		uint64_t start = now();

		for (int i = 0; i < WAITS; i++)
			busy_wait(rounds);
		uint64_t time = now() - start;
		if (time < best)
			best = time;
	}
	return (double)best / WAITS;
}

/* A wait also has a fixed cost, so the first estimate is corrected a few times. */
static uint32_t calibrate(uint32_t ns)
{
	enum { CORRECTIONS = 5 };
	uint32_t rounds = ns;

	for (int i = 0; i < CORRECTIONS; i++)
		rounds = (double)rounds * ns / time_wait(rounds) + 0.5;
	return rounds;
}

/* Sets the costs of the queue pairs and domains that are made from now on. */
void null_device_set_costs(struct costs costs)
{
	/* Rows that are compared must wait equally long, so a calibration is kept. */
	static uint32_t calibrated_ns, calibrated_rounds;

	if (costs.doorbell_ns && costs.doorbell_ns != calibrated_ns) {
		calibrated_ns = costs.doorbell_ns;
		calibrated_rounds = calibrate(costs.doorbell_ns);
	}
	__atomic_store_n(&doorbell_rounds, costs.doorbell_ns ? calibrated_rounds : 0, __ATOMIC_RELAXED);
	__atomic_store_n(&slowdown, costs.slowdown, __ATOMIC_RELAXED);
	__atomic_store_n(&skips_copies, costs.skips_copies, __ATOMIC_RELAXED);
}

bool currently_skips_copies(void)
{
	return __atomic_load_n(&skips_copies, __ATOMIC_RELAXED);
}

uint32_t current_slowdown(void)
{
	return __atomic_load_n(&slowdown, __ATOMIC_RELAXED);
}

uint32_t current_doorbell_rounds(void)
{
	return __atomic_load_n(&doorbell_rounds, __ATOMIC_RELAXED);
}
