/* What the counters show after many NICs have sent to one. */
#include "cli/rules/faults.h"

#define PRIORITIES 8
/* Acknowledgements and congestion notices may take other priorities. */
#define MOST 0.9
/* A counter is of bytes or of frames, which carry half of this at most. */
#define MOST_BYTES_PER_COUNT 8192

static void each_target(struct mori_case *c,
			void (*judge)(struct mori_case *c, const struct mori_port *port))
{
	const struct mori_mesh *mesh = &c->run->mesh;

	if (!mori_fact_true(c->run->facts, RUN_INCAST) || mori_skip_unprobed(c, true))
		return;
	for (int port = 0; port < mesh->port_count; port++) {
		if (mori_mesh_is_fleet(mesh))
			mori_case_next(c);
		mori_case_at_port(c, port);
		if (mori_json_int(mesh->ports[port].incast, "senders", 0) > 0)
			judge(c, &mesh->ports[port]);
		else if (!mesh->ports[port].error)
			mori_unknown(c, "no NIC of an idle node could send to it");
	}
}

/* A counter that was not read shows no rise; judge_loss() asks whether enough were read. */
static double rise_of(const struct mori_port *port, const char *where, enum mori_fact counter)
{
	return MAX(mori_fact_real(mori_json(port->incast, where), counter, -1), 0);
}

#define at_target(port, counter) rise_of(port, "at_target", counter)
#define at_senders(port, counter) rise_of(port, "at_senders", counter)

static void list_losses(const struct mori_port *port, struct mori_text *text)
{
	const struct {
		double count;
		const char *words;
	} signs[] = {
		{ mori_json_real(port->incast, "broken", 0), "transfers failed" },
		{ at_target(port, COUNTER_OUT_OF_SEQUENCE), "packets arrived after a gap" },
		{ at_target(port, COUNTER_DROPS), "packets were dropped by the NIC" },
		/* A software device also resends when its CPU is late. */
		{ port->software ? 0 : at_senders(port, COUNTER_RETRANSMITS), "were resent" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(signs); i++)
		if (signs[i].count > 0)
			mori_text_item(text, ", ", "%.0f %s", signs[i].count, signs[i].words);
}

static void judge_loss(struct mori_case *c, const struct mori_port *port)
{
	bool paused =
		at_senders(port, COUNTER_PAUSE_RECEIVED) + at_target(port, COUNTER_PAUSE_SENT) > 0;
	bool marked = at_senders(port, COUNTER_CNP_RECEIVED) + at_target(port, COUNTER_CNP_SENT) +
			      at_target(port, COUNTER_ECN_MARKS) >
		      0;
	long senders = mori_json_int(port->incast, "senders", 0);
	MORI_AUTO_TEXT struct mori_text losses = { 0 };

	list_losses(port, &losses);
	if (losses.length)
		mori_fail(c, "packets are lost when %ld NICs send to it: %s; %s", senders,
			  losses.data,
			  paused ? "pause frames did not prevent it" : "no pause frame was seen");
	/* Adaptive retransmission also resends what a pause has only delayed. */
	else if (at_senders(port, COUNTER_RESENT_PACKETS) > 0)
		mori_warn(
			c,
			"%.0f packets were resent when %ld NICs sent to it, though no loss was counted",
			at_senders(port, COUNTER_RESENT_PACKETS), senders);
	else if (!mori_fact(mori_json(port->incast, "at_target"), COUNTER_OUT_OF_SEQUENCE) &&
		 !mori_fact(mori_json(port->incast, "at_senders"), COUNTER_RETRANSMITS))
		mori_unknown(c, "no counter that would show a loss could be read");
	else if (!paused && !marked)
		mori_unknown(
			c,
			"nothing was lost, but no congestion was seen, so the switch was not put to the test");
	else
		mori_pass(c, "nothing was lost under congestion, which %s held back",
			  paused && marked ? "pause frames and ECN"
			  : paused	   ? "pause frames"
					   : "ECN");
}

static void judge_priority(struct mori_case *c, const struct mori_port *port)
{
	long intended = mori_json_int(port->incast, "priority", 0), busiest = 0;
	double received[PRIORITIES], total = 0;

	if (mori_fact_true(c->nic, NIC_INFINIBAND))
		return;
	for (int priority = 0; priority < PRIORITIES; priority++) {
		total += received[priority] = at_target(port, COUNTER_RX_PRIORITY_0 + priority);
		busiest = received[priority] > received[busiest] ? priority : busiest;
	}
	if (total <= 0)
		mori_unknown(c, "its driver does not count traffic by priority");
	else if (total < mori_json_real(port->incast, "bytes", 0) / MOST_BYTES_PER_COUNT)
		mori_unknown(c, "its counters by priority did not count this traffic");
	else if (busiest == intended && received[busiest] >= MOST * total)
		mori_pass(c, "the traffic arrived on priority %ld", intended);
	else
		mori_fail(
			c,
			"%.0f%% of the traffic arrived on priority %ld, and all of it was sent for priority %ld",
			100 * received[busiest] / total, busiest, intended);
}

static void nothing_is_lost(struct mori_case *c)
{
	each_target(c, judge_loss);
}

static void priority_is_kept(struct mori_case *c)
{
	each_target(c, judge_priority);
}

const struct mori_rule mori_incast_rules[] = {
	{ "fabric.incast_priority", MORI_PER_RUN, priority_is_kept,
	  "a switch that rewrites the DSCP moves RoCE to a priority that drops packets",
	  "make every switch port on the way trust DSCP and leave it as it is", "qos" },
	{ "fabric.incast", MORI_PER_RUN, nothing_is_lost,
	  "dispatch sends many to one, and a switch that drops packets then stalls or ends the job",
	  "turn on PFC and ECN for the RoCE priority on its switch port and the uplinks; 'mori setup --dry-run' prints the settings",
	  "fabric.incast_priority,qos" },
	{ 0 },
};
