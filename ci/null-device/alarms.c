/* Raising an armed queue's event when its entry is due. A thread does that, since the program may sleep. */
#include <errno.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "device.h"

/* The link's lock covers all three. */
static struct completion_queue *waiting;
static uint64_t timer_due = NEVER;
static int timer = -1;

void cancel_alarm(struct completion_queue *queue)
{
	struct completion_queue **link = &waiting;

	if (queue->arrivals.alarm == NEVER)
		return;
	while (*link != queue)
		link = &(*link)->arrivals.next_alarm;
	*link = queue->arrivals.next_alarm;
	queue->arrivals.alarm = NEVER;
}

static void fire(struct completion_queue *queue)
{
	cancel_alarm(queue);
	queue->armed = false;
	raise_event(queue);
}

/* Makes the timer expire no later than `due`. */
static void advance_timer(uint64_t due)
{
	struct itimerspec setting = { .it_value = { .tv_sec = due / 1000000000, .tv_nsec = due % 1000000000 } };

	if (due >= timer_due)
		return;
	timer_due = due;
	if (timerfd_settime(timer, TFD_TIMER_ABSTIME, &setting, NULL))
		fail("cannot set the timer");
}

static void fire_those_due(void)
{
	uint64_t time = now();
	struct completion_queue *next;

	timer_due = NEVER;
	for (struct completion_queue *queue = waiting; queue; queue = next) {
		next = queue->arrivals.next_alarm;
		if (queue->arrivals.alarm <= time)
			fire(queue);
		else
			advance_timer(queue->arrivals.alarm);
	}
}

static void *watch_timer(void *)
{
	uint64_t expirations;

	while (read(timer, &expirations, sizeof(expirations)) > 0 || errno == EINTR) {
		lock_link();
		fire_those_due();
		unlock_link();
	}
	fail("cannot read the timer");
}

static void start_timer(void)
{
	pthread_t thread;

	timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
	if (timer < 0 || pthread_create(&thread, NULL, watch_timer, NULL))
		fail("cannot start the timer");
	pthread_detach(thread);
}

/* The queue is armed. If it already has an earlier alarm, that one stands. */
void raise_event_at(struct completion_queue *queue, uint64_t due)
{
	if (due == AT_ONCE) {
		fire(queue);
		return;
	}
	if (due >= queue->arrivals.alarm)
		return;
	if (queue->arrivals.alarm == NEVER) {
		queue->arrivals.next_alarm = waiting;
		waiting = queue;
	}
	queue->arrivals.alarm = due;
	if (timer < 0)
		start_timer();
	advance_timer(due);
}
