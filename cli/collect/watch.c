/* Sampling the counters twice, which a running job does not notice. */
#include <math.h>
#include <poll.h>

#include "cli/collect/node.h"
#include "cli/collect/setup_records.h"
#include "cli/util/command.h"
#include "cli/util/interrupt.h"
#include "runtime/base/clock.h"

#define NAP_SECONDS 0.05

struct sample {
	json_t *totals, *flaps;
	int64_t time;
	long uptime;
};

static struct sample take_sample(const struct mori_node_options *options, const json_t *nic)
{
	struct sample sample = { mori_counters_read(options, nic) };

	sample.time = mori_now();
	sample.uptime = mori_read_uptime(options->root);
	sample.flaps = mori_flaps_of(options->root, mori_fact_text(nic, DEVICE_PCI, ""));
	return sample;
}

static void free_sample(const struct sample *sample)
{
	json_decref(sample->totals);
	json_decref(sample->flaps);
}

/* Setup records a flap before its step, so one link loss may follow a record before the watch. */
static bool setup_made_the_falls(const struct sample *before, const struct sample *after)
{
	double falls = mori_fact_real(after->totals, COUNTER_LINK_DOWNS, -1) -
		       mori_fact_real(before->totals, COUNTER_LINK_DOWNS, INFINITY);
	double flaps = (double)mori_fact_count(after->flaps, FLAPS_COUNT) -
		       (double)mori_fact_count(before->flaps, FLAPS_COUNT);

	return falls > 0 && falls <= MAX(flaps, 1) &&
	       mori_fact_int(after->flaps, FLAPS_LAST, -1) >= before->uptime;
}

static void describe_rates(const struct sample *before, const struct sample *after, json_t *nic)
{
	double seconds = (double)(after->time - before->time) / MORI_SECOND;
	json_t *watch = mori_fact_set(nic, NIC_WATCH, json_object());

	mori_fact_set_real(nic, NIC_WATCH_SECONDS, seconds);
	if (setup_made_the_falls(before, after))
		mori_fact_set_bool(nic, NIC_WATCH_FLAPPED, true);
	for (enum mori_fact counter = COUNTER_TX_BYTES; counter <= COUNTER_RX_PRIORITY_7;
	     counter++) {
		long first = mori_fact_int(before->totals, counter, -1);
		long last = mori_fact_int(after->totals, counter, -1);

		if (last < first)
			mori_fact_set_unread(watch, counter, "the counter was reset or vanished");
		else if (first >= 0)
			mori_fact_set_real(watch, counter, (double)(last - first) / seconds);
	}
}

void mori_counters_watch_until(const struct mori_node_options *options, json_t *node,
			       void (*wait)(void *context), void *context)
{
	MORI_AUTO_FREE struct sample *samples =
		mori_alloc(json_array_size(mori_fact(node, NODE_NICS)), sizeof(*samples));

	mori_each_fabric_nic(nic, node)
		samples[nic_index] = take_sample(options, nic);
	if (mori_count_fabric_nics(node))
		wait(context);
	mori_each_fabric_nic(nic, node) {
		struct sample after = take_sample(options, nic);

		describe_rates(&samples[nic_index], &after, nic);
		free_sample(&samples[nic_index]);
		free_sample(&after);
	}
}

struct own_watch {
	int nics;
	double seconds;
};

/* Another thread may take the signal, so the wait looks for it. */
static void wait_here(void *context)
{
	const struct own_watch *watch = context;
	int64_t end = mori_deadline_in(watch->seconds);

	mori_interrupt_catch();
	mori_complain("watching %d NICs for %g s; Ctrl-C reports early", watch->nics,
		      watch->seconds);
	while (!mori_interrupts() && !mori_deadline_passed(end))
		poll(NULL, 0, mori_deadline_ms(MIN(end, mori_deadline_in(NAP_SECONDS))));
}

void mori_counters_watch(const struct mori_node_options *options, json_t *node, double seconds)
{
	mori_counters_watch_until(options, node, wait_here,
				  &(struct own_watch){ mori_count_fabric_nics(node), seconds });
}
