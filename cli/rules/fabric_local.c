/* Step 4: between a node's own NICs. */
#include "cli/analysis/shape.h"
#include "cli/rules/faults.h"

static void ports_open(struct mori_case *c)
{
	for (int port = 0; port < c->run->mesh.port_count; port++) {
		const struct mori_port *own = &c->run->mesh.ports[port];
		const char *error = own->error;

		if (!error)
			continue;
		if (mori_starts_with(error, own->name) && error[strlen(own->name)] == ':')
			error += strlen(own->name) + 1;
		mori_case_at_port(c, port);
		mori_fail(c, "it cannot send: %s", error + strspn(error, " "));
	}
}

static void nics_are_free(struct mori_case *c)
{
	for (int s = 0; s < c->run->mesh.agent_count; s++) {
		const struct mori_mesh_agent *agent = &c->run->mesh.agents[s];

		if (!agent->untimed)
			continue;
		mori_case_at_nic(c, mori_run_node(c->run, agent->node), NULL);
		mori_unknown(c, "%s, so only reachability was tested", agent->untimed);
		mori_fix(c, "run this when the node is idle, or add --force, which slows that job");
	}
}

static void reaches_siblings(struct mori_case *c, const struct mori_blame *blame, int port)
{
	if (blame->tallies[port].good)
		mori_pass(c, "it reaches other NICs of its node");
}

static void local_paths_exist(struct mori_case *c)
{
	const struct mori_mesh *mesh = &c->run->mesh;
	enum mori_shape design = mori_fabric_read(mesh).design;
	int probed = 0, missing = 0;

	if (mori_skip_unprobed(c, false))
		return;
	for (int i = 0; i < mesh->probe_count; i++) {
		bool local = mori_probe_is_local(mesh, &mesh->probes[i]);

		probed += local;
		missing += local && mesh->probes[i].outcome == MORI_NO_PATH;
	}
	if (!probed)
		mori_skip(c, "there are no two NICs on one node to send between");
	if (missing && design == MORI_SHAPE_RAIL_ONLY)
		mori_info(c,
			  "%d of %d ordered pairs have no path, as is normal on a rail-only fabric",
			  missing, probed);
	if (missing && design == MORI_SHAPE_UNKNOWN) {
		mori_unknown(
			c,
			"%d of %d ordered pairs have no path, which is normal only on a rail-only fabric",
			missing, probed);
		mori_fix(c, "a working peer tells which kind this is: mori check PEER");
	}
	mori_report_faults(c);
}

/* Jobs reach a node's other GPUs without its NICs, so by default only the rails can fail it. */
static enum mori_severity weigh_local_speed(const struct mori_case *c,
					    const struct mori_fabric_fault *fault MORI_UNUSED)
{
	return mori_thresholds_of(c->run).min_gbps > 0 ? MORI_FAIL : MORI_WARN;
}

static void is_fast_within_node(struct mori_case *c, const struct mori_blame *blame, int port)
{
	if (blame->tallies[port].measured)
		mori_pass(c, "it is fast enough to its node's other NICs");
}

const struct mori_rule mori_local_rules[] = {
	{ "fabric.open", MORI_PER_RUN, ports_open,
	  "a job cannot use a NIC on which it cannot register memory or make a queue pair",
	  "run 'mori diagnose' on that node", "nic,host.memlock,kernel" },
	{ "fabric.busy", MORI_PER_RUN, nics_are_free,
	  "timed probes would slow a running job, and its traffic would spoil their figures" },
	{ "fabric.local", MORI_PER_RUN, local_paths_exist,
	  "on a full fabric, a NIC that cannot reach its neighbours has a routing or cabling fault",
	  "check its cable, its switch port's VLAN and MTU, and this node's routes and ARP settings",
	  "fabric.reach,fabric.mtu,nic,host.arp",
	  MORI_FAULT_RULE({ MORI_ASK_PATH, .local = true }, NULL, reaches_siblings) },
	{ "fabric.local_data", MORI_PER_RUN, mori_report_faults,
	  "bytes that change on the way corrupt a job without an error",
	  "take the node out of service, and check the NIC's firmware and PCIe errors",
	  "fabric.data", MORI_FAULT_RULE({ MORI_ASK_DATA, .local = true }) },
	{ "fabric.local_load", MORI_PER_RUN, mori_report_faults,
	  "a NIC that breaks under load ends a job with 'retry exceeded'",
	  "check its cable and optic, and its switch port's error counters and PFC",
	  "fabric.load,nic,qos", MORI_FAULT_RULE({ MORI_ASK_LOAD, .local = true }) },
	{ "fabric.local_bandwidth", MORI_PER_RUN, mori_report_faults,
	  "a NIC that is slow to its neighbours is slow to everyone",
	  "check its PCIe link ('mori diagnose'), cable and switch port",
	  "fabric.bandwidth,pcie,nic",
	  MORI_FAULT_RULE({ MORI_ASK_BANDWIDTH, .local = true }, weigh_local_speed,
			  is_fast_within_node) },
	{ 0 },
};
