/* Steps 5 and 6: between nodes. */
#include "cli/analysis/shape.h"
#include "cli/rules/faults.h"
#include "cli/rules/links.h"

/* A few packets in a million are resent on a healthy fabric too. */
#define TOLERATED_RESENDS 10

static void peers_stayed(struct mori_case *c)
{
	mori_each_fact(problem, c->run->facts, RUN_PROBLEMS) {
		mori_case_at_nic(c, problem, NULL);
		mori_unknown(c, "%s", mori_fact_text(problem, PROBLEM_MESSAGE, "it was lost"));
		mori_fix(c, "%s", mori_fact_text(problem, PROBLEM_FIX, "run this again"));
	}
}

static void shape_is_sound(struct mori_case *c)
{
	const char *expected = mori_fact_text(c->run->facts, RUN_FABRIC, NULL);
	struct mori_fabric fabric = mori_fabric_read(&c->run->mesh);
	const char *design = mori_shape_names[fabric.design];

	if (mori_skip_unprobed(c, true))
		return;
	if (fabric.state == MORI_SHAPE_UNKNOWN) {
		mori_unknown(c, "no pair of NICs could be tried");
	} else if (fabric.state == MORI_SHAPE_DEAD) {
		mori_fail(c, "the fabric is dead: no NIC reaches another node");
	} else if (expected && fabric.design != MORI_SHAPE_UNKNOWN && strcmp(expected, design)) {
		mori_fail(c, "the fabric is %s, and the profile expects %s", design, expected);
		mori_fix(
			c,
			"check the links and routes between the rails' switches, or correct FABRIC in the profile");
	} else if (fabric.state == MORI_SHAPE_PARTIAL) {
		/* The rules that name the culprit do the failing. */
		mori_info(c, "the fabric is partial%s%s",
			  fabric.design == MORI_SHAPE_UNKNOWN ? "" : ": but for its faults it is ",
			  fabric.design == MORI_SHAPE_UNKNOWN ? "" : design);
	} else if (fabric.state == MORI_SHAPE_RAIL_ONLY) {
		mori_info(
			c, "the fabric is rail-only: each NIC reaches only its own rail%s",
			c->run->mesh.tcp
				? ""
				: ". Jobs must export MORI_ENABLE_RAIL_ONLY=1 and MORI_IO_RAIL_AFFINITY=1");
	} else {
		mori_pass(c, "the fabric is full: every NIC reaches every NIC of the other node");
	}
}

struct cabling {
	bool straight;
	const struct mori_probe *crossed;
};

static void rails_run_straight(struct mori_case *c)
{
	const struct mori_mesh *mesh = &c->run->mesh;
	struct cabling *ports;

	if (mori_fabric_read(mesh).design != MORI_SHAPE_RAIL_ONLY)
		return;
	ports = mori_alloc(mesh->port_count, sizeof(*ports));
	for (const struct mori_probe *probe = mesh->probes;
	     probe < mesh->probes + mesh->probe_count; probe++) {
		const struct mori_mesh_agent *from = &mesh->agents[mesh->ports[probe->from].agent];
		const struct mori_mesh_agent *to = &mesh->agents[mesh->ports[probe->to].agent];
		bool same_position = probe->from - from->first_port == probe->to - to->first_port;

		/*
		 * Sharing a rail with a NIC that is down, or a NIC too few, is another rule's
		 * matter.
		 */
		if (from == to || from->port_count != to->port_count ||
		    probe->outcome != MORI_ARRIVED)
			continue;
		ports[probe->from].straight |=
			same_position ||
			!mesh->ports[to->first_port + probe->from - from->first_port].reached;
		ports[probe->from].crossed = probe;
	}
	for (int port = 0; port < mesh->port_count; port++) {
		if (ports[port].straight || !ports[port].crossed)
			continue;
		mori_case_at_port(c, port);
		mori_warn(c, "it is on the rail of %s %s, and not of the NIC in its own position",
			  mori_port_node(c->run, ports[port].crossed->to),
			  mesh->ports[ports[port].crossed->to].name);
	}
	free(ports);
}

/* A node that was lost has a finding of its own, which covers a lone partner too. */
static bool was_cut_short(const struct mori_case *c)
{
	json_t *problems = mori_fact(c->run->facts, RUN_PROBLEMS);

	if (mori_mesh_is_fleet(&c->run->mesh))
		return mori_fact_find(c->run->facts, RUN_PROBLEMS, PROBLEM_NODE,
				      mori_fact_text(c->node, NODE_NAME, NULL));
	return json_array_size(problems);
}

static enum mori_severity if_no_path(const struct mori_case *c MORI_UNUSED,
				     const struct mori_fabric_fault *fault)
{
	return fault->worst->outcome == MORI_NO_PATH ? MORI_FAIL : MORI_SKIP;
}

static void has_paths(struct mori_case *c, const struct mori_blame *blame, int port)
{
	if (blame->tallies[port].good)
		mori_pass(c, "its writes arrive at the other node");
	else if (!was_cut_short(c))
		mori_unknown(c, "no NIC that works is at the other end of its rail");
}

static enum mori_severity if_size_limit(const struct mori_case *c MORI_UNUSED,
					const struct mori_fabric_fault *fault)
{
	return fault->worst->outcome == MORI_SIZE_LIMIT ? MORI_FAIL : MORI_SKIP;
}

static void sends_true_bytes(struct mori_case *c, const struct mori_blame *blame, int port)
{
	if (blame->tallies[port].good)
		mori_pass(c, "the bytes that arrive are the ones sent");
}

static void bytes_are_right(struct mori_case *c)
{
	if (c->run->mesh.perftest)
		mori_skip(c, "perftest does not compare the bytes that arrive");
	else
		mori_report_faults(c);
}

/* If so, fabric.gpu_bandwidth fails a rail that is slow from GPU memory. */
static bool was_timed_from_gpu(const struct mori_case *c, const struct mori_fabric_fault *fault)
{
	const struct mori_mesh *mesh = &c->run->mesh;
	const struct mori_probe *twin = mori_mesh_twin(mesh, fault->worst);

	for (int port = 0; fault->culprit <= MORI_CULPRIT_NODE && port < mesh->port_count; port++)
		if (!mori_json(mesh->ports[port].gpu, "method"))
			return false;
	return twin && twin->figure > 0;
}

static bool is_slow(const struct mori_case *c, const struct mori_probe *probe)
{
	struct mori_thresholds thresholds = mori_thresholds_of(c->run);

	return mori_speed_badness(&thresholds, &c->run->mesh, probe) > 0;
}

/* Returns whether the port was timed. Reports a port that was reached but not timed. */
static bool was_timed(struct mori_case *c, const struct mori_blame *blame, int port,
		      const char *what)
{
	if (!blame->tallies[port].good && !was_cut_short(c) && c->run->mesh.ports[port].reached)
		mori_unknown(c, "its %s was not measured", what);
	return blame->tallies[port].good;
}

static enum mori_severity weigh_bandwidth(const struct mori_case *c,
					  const struct mori_fabric_fault *fault)
{
	/* Between software devices, one slow pair is more likely a busy CPU than a fault. */
	if (c->run->mesh.ports[fault->port].software && mori_thresholds_of(c->run).min_gbps <= 0 &&
	    fault->culprit != MORI_CULPRIT_NIC && fault->culprit != MORI_CULPRIT_NODE)
		return MORI_INFO;
	/* Jobs send from GPU memory, so where that was timed it carries the threshold. */
	return was_timed_from_gpu(c, fault) &&
			       !is_slow(c, mori_mesh_twin(&c->run->mesh, fault->worst))
		       ? MORI_WARN
		       : MORI_FAIL;
}

static void has_bandwidth(struct mori_case *c, const struct mori_blame *blame, int port)
{
	const struct mori_port *own = &c->run->mesh.ports[port];

	if (!was_timed(c, blame, port, "bandwidth"))
		return;
	if (blame->thresholds.min_gbps > 0)
		mori_pass(c, "its rail carries at least %g Gb/s", blame->thresholds.min_gbps);
	else if (own->software)
		mori_info(c, "a software device's bandwidth is judged only with --min-bw");
	else if (!blame->tallies[port].measured)
		mori_unknown(
			c,
			"its rail's rate is unknown, so its bandwidth is judged only with --min-bw");
	else
		mori_pass(c,
			  "its rail carries at least 75%% of what the ports and PCIe links allow");
}

/* Whether the port's rail carried, one way or the other, under half of what others did both ways.
 */
static bool lags_behind(const struct mori_case *c, int port)
{
	const struct mori_mesh *mesh = &c->run->mesh;
	int agent = mesh->ports[port].agent;
	double sent = 0, received = 0, others[2] = { 0 };

	for (int m = mesh->agents[agent].last_pair_test; m >= 0;) {
		const struct mori_pair_test *pair_test = &mesh->pair_tests[m];

		for (int i = 0; i < pair_test->probe_count; i++) {
			const struct mori_probe *probe = &mesh->probes[pair_test->first_probe + i];
			double *best = &others[mesh->ports[probe->from].agent == agent];

			if (!probe->rail || probe->kind != MORI_BANDWIDTH)
				continue;
			if (probe->from == port)
				sent = MAX(sent, probe->figure);
			else if (probe->to == port)
				received = MAX(received, probe->figure);
			else
				*best = MAX(*best, probe->figure);
		}
		m = pair_test->earlier[pair_test->agents[1] == agent];
	}
	return MIN(sent, received) > 0 && 2 * MIN(sent, received) < MIN(others[0], others[1]);
}

static void judge_counters(struct mori_case *c, int index)
{
	/* A partner's fault moves the counters that only warn, too. */
	static const struct {
		enum mori_fact counter;
		const char *words;
		double tolerated;
		enum mori_severity status;
	} kinds[] = {
		{ COUNTER_RETRANSMITS, "retransmits", TOLERATED_RESENDS, MORI_WARN },
		{ COUNTER_RESENT_PACKETS, "resent packets", TOLERATED_RESENDS, MORI_WARN },
		{ COUNTER_OUT_OF_SEQUENCE, "packets out of sequence", TOLERATED_RESENDS,
		  MORI_WARN },
		{ COUNTER_RETRIES_EXHAUSTED, "transfers that ran out of retries", 0, MORI_WARN },
		{ COUNTER_DROPS, "dropped packets", TOLERATED_RESENDS, MORI_WARN },
		{ COUNTER_LINK_ERRORS, "link errors", TOLERATED_RESENDS, MORI_FAIL },
		{ COUNTER_FEC_UNCORRECTABLE, "uncorrectable FEC blocks", TOLERATED_RESENDS,
		  MORI_FAIL },
		{ COUNTER_LINK_RECOVERIES, "link error recoveries", 0, MORI_FAIL },
		{ COUNTER_INTEGRITY_ERRORS, "link integrity errors", 0, MORI_FAIL },
		{ COUNTER_LINK_DOWNS, "link flaps", 0, MORI_FAIL },
	};
	const struct mori_port *port = &c->run->mesh.ports[index];
	enum mori_severity status = MORI_INFO;
	MORI_AUTO_TEXT struct mori_text moved = { 0 };
	bool any_read = false, slow;

	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		double rise = mori_fact_real(port->counters, kinds[i].counter, -1);

		any_read |= rise >= 0;
		if (rise <= 0)
			continue;
		mori_text_item(&moved, ", ", "%.0f %s", rise, kinds[i].words);
		status = MAX(status, rise > kinds[i].tolerated	    ? kinds[i].status
				     : kinds[i].status == MORI_FAIL ? MORI_WARN
								    : MORI_INFO);
	}
	/* A software device resends whenever its CPU is late, which is as often on every rail. */
	slow = port->software && status >= MORI_WARN && lags_behind(c, index);
	if (port->software)
		status = slow ? MORI_WARN : MORI_INFO;
	if (moved.length)
		mori_find(c, status, "during the timed probes it counted %s%s", moved.data,
			  slow ? ", and its rail carried under half of another's" : "");
	else if (json_array_size(mori_fact(c->nic, NIC_SATURATED)))
		mori_unknown(c, "a counter that has stopped at its limit shows no new errors");
	else if (any_read)
		mori_pass(c, "no error or retransmit counter moved");
	else
		mori_unknown(c, "its driver shows no error counter that is known");
	if (status == MORI_FAIL) {
		mori_fix(c, "clean and reseat, or replace, its cable and optics");
		mori_limit_causes(c, "kernel.link," MORI_LINK_QUALITY_RULES);
	}
}

static void counters_stayed(struct mori_case *c)
{
	for (int port = 0; port < c->run->mesh.port_count; port++) {
		if (!c->run->mesh.ports[port].counters || c->run->mesh.ports[port].error)
			continue;
		if (mori_mesh_is_fleet(&c->run->mesh))
			mori_case_next(c);
		mori_case_at_port(c, port);
		judge_counters(c, port);
	}
}

const struct mori_rule mori_bandwidth_rules[] = {
	{ "fabric.peer", MORI_PER_RUN, peers_stayed,
	  "a node that was not reached, or was lost, has not been checked", .required = true },
	{ "fabric.shape", MORI_PER_RUN, shape_is_sound,
	  "a job that connects NICs between which there is no path hangs as it starts",
	  "check what all paths share: the switches, VLANs, routes and firewall", "fabric.reach",
	  .required = true },
	{ "fabric.rails", MORI_PER_RUN, rails_run_straight,
	  "on a rail-only fabric, a job sends each NIC's traffic to the NIC in the same position",
	  "plug its cable into the switch of its own rail", "fabric.cabling" },
	{ "fabric.reach", MORI_PER_RUN, mori_report_faults,
	  "one NIC without a path hangs a whole job",
	  "check its cable, its switch port's VLAN, and its address, routes and ARP settings",
	  "nic,qos,host.arp",
	  MORI_FAULT_RULE({ MORI_ASK_PATH }, if_no_path, has_paths, .needs_peer = true) },
	{ "fabric.mtu", MORI_PER_RUN, mori_report_faults,
	  "a path that drops large packets passes a ping and hangs a job",
	  "raise the MTU of the switch ports on that path to the NICs' (at least 4200)", "nic.mtu",
	  MORI_FAULT_RULE({ MORI_ASK_PATH }, if_size_limit) },
	{ "fabric.data", MORI_PER_RUN, bytes_are_right,
	  "bytes that change on the way corrupt a job without an error",
	  "take the node out of service, and check the NIC's firmware and PCIe errors",
	  MORI_FAULT_RULE({ MORI_ASK_DATA }, NULL, sends_true_bytes) },
	{ "fabric.load", MORI_PER_RUN, mori_report_faults,
	  "a path that breaks under load ends a job with 'retry exceeded'",
	  "check its cable and optic, and its switch port's error counters and PFC", "nic,qos",
	  MORI_FAULT_RULE({ MORI_ASK_LOAD }) },
	{ "fabric.bandwidth", MORI_PER_RUN, mori_report_faults,
	  "collectives run at the pace of the slowest rail",
	  "check its PCIe link ('mori diagnose'), cable, optic and switch port", "pcie,nic,qos",
	  MORI_FAULT_RULE({ MORI_ASK_BANDWIDTH }, weigh_bandwidth, has_bandwidth,
			  .needs_peer = true) },
	{ "fabric.counters", MORI_PER_RUN, counters_stayed,
	  "packets that are lost on an idle fabric will be lost far more often in a job",
	  "check its cable and optic, and its switch port's error counters and PFC",
	  "fabric.bandwidth,qos," MORI_LINK_QUALITY_RULES },
	{ 0 },
};

static enum mori_severity weigh_latency(const struct mori_case *c,
					const struct mori_fabric_fault *fault MORI_UNUSED)
{
	return mori_thresholds_of(c->run).max_usec > 0 ? MORI_FAIL : MORI_WARN;
}

static void has_low_latency(struct mori_case *c, const struct mori_blame *blame, int port)
{
	if (!was_timed(c, blame, port, "latency"))
		return;
	if (blame->thresholds.max_usec > 0)
		mori_pass(c, "its rail's latency is at most %g us", blame->thresholds.max_usec);
	else if (c->run->mesh.ports[port].software)
		mori_info(c, "a software device's latency is judged only with --max-lat");
	else
		mori_pass(c, "its rail's latency is at most 10 us");
}

const struct mori_rule mori_latency_rules[] = {
	{ "fabric.latency", MORI_PER_RUN, mori_report_faults,
	  "decoding waits for a round trip in every layer",
	  "check its switch port's queues and the route that it takes, and the CPU's power saving",
	  "fabric.bandwidth",
	  MORI_FAULT_RULE({ MORI_ASK_LATENCY }, weigh_latency, has_low_latency,
			  .needs_peer = true) },
	{ 0 },
};
