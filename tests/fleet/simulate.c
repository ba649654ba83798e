/*
 * Surveys and judges made-up clusters, and compares the blame with the faults that were put there.
 * usage: fleet_simulate [--cabled] NODES FIRST_SEED SEEDS [SNAPSHOT]
 */
#include <stdlib.h>
#include <sys/resource.h>

#include "cli/probe/gather.h"
#include "cli/report/report.h"
#include "runtime/base/clock.h"
#include "tests/fleet/world.h"

static const char *const place_names[] = { "nic",  "node", "pair", "rail", "split",
					   "lost", "leaf", "leaf", "nic" };

#define LEAF_NAME "pod%d-rail%d"

static bool is_swapped(const struct fault *fault, int node, int rail)
{
	return fault->place == SWAP && fault->node == node && (fault->rail | 1) == (rail | 1);
}

static void add_cable(json_t *nic, int node, int rail)
{
	json_t *lldp = mori_json_append_object(mori_fact_set(nic, NIC_LLDP, json_array()));
	int leaf = rail;

	for (int i = 0; i < world.fault_count; i++)
		leaf ^= is_swapped(&world.faults[i], node, rail);
	mori_fact_set_format(lldp, LLDP_NETDEV, "eth%d", rail);
	mori_fact_set_format(lldp, LLDP_CHASSIS, LEAF_NAME, node / POD, leaf);
	mori_fact_set_format(lldp, LLDP_PORT, "swp%d", node % POD);
}

static void add_node(struct mori_survey *survey, int index)
{
	json_t *node = json_object(), *nics = mori_json_add_array(node, "nics");

	mori_json_set_format(node, "name", "node%04d", index);
	mori_mesh_add_agent(&survey->run->mesh, index);
	for (int rail = 0; rail < RAILS; rail++) {
		json_t *nic = json_pack("{sbsbsssisisisi}", "fabric", true, "has_device", true,
					"state", "ACTIVE", "gbps", 400, "rate_gbps", 400,
					"allowed_gbps", 400, "mtu", 4096);

		mori_json_set_format(nic, "name", "ionic_%d", rail);
		if (world.cabled)
			add_cable(nic, index, rail);
		mori_mesh_add_port(&survey->run->mesh, nic);
		json_array_append_new(nics, nic);
	}
	mori_run_add_node(survey->run, node, "");
	survey->members[index] = (struct mori_member){ mori_peer_adopt("", -1, 0), index };
}

static bool names(const struct mori_finding *finding, const struct fault *fault)
{
	int node = finding->node ? (int)strtol(finding->node + strlen("node"), NULL, 10) : -1;
	bool of_leaf = fault->place == LEAF || fault->place == UPLINKS;
	char text[48];

	if (fault->place == LOST)
		return node == fault->node && mori_same(finding->rule->id, "fabric.peer");
	if (!mori_same(finding->culprit, place_names[fault->place]))
		return false;
	if (fault->place == SWAP)
		return mori_same(finding->rule->id, "fabric.cabling") &&
		       is_swapped(fault, node, finding->device[strlen("ionic_")] - '0');
	snprintf(text, sizeof(text), "switch " LEAF_NAME ":", fault->node / POD, fault->rail);
	if (of_leaf)
		return mori_starts_with(finding->message, text);
	snprintf(text, sizeof(text), "ionic_%d", fault->rail);
	if (fault->place == RAIL)
		return strstr(finding->message, text);
	return fault_has_node(fault, node) &&
	       (fault->place != NIC || mori_same(finding->device, text));
}

/* A lost node had no pair test, so only its own step 4 shows its NIC on a faulty rail. */
static bool is_on_rail(const struct mori_finding *finding, const struct fault *fault)
{
	return fault->place == RAIL && mori_starts_with(finding->rule->id, "fabric.local") &&
	       finding->device && finding->device[strlen("ionic_")] - '0' == fault->rail;
}

static bool follows_from_leaf(const struct mori_findings *findings,
			      const struct mori_finding *finding, const struct fault *fault)
{
	return finding->cause >= 0 && !findings->items[finding->cause].node &&
	       names(&findings->items[finding->cause], fault) &&
	       (!finding->node ||
		fault_has_node(fault, (int)strtol(finding->node + strlen("node"), NULL, 10)));
}

static int count_mistakes(const struct mori_findings *findings)
{
	bool named[MAX_FAULTS] = { 0 };
	int mistakes = world.overlapped;

	for (const struct mori_finding *finding = findings->items;
	     finding < findings->items + findings->count; finding++) {
		bool explained = finding->status < MORI_WARN;

		for (int i = 0; i < world.fault_count && finding->status >= MORI_UNKNOWN; i++) {
			named[i] |= names(finding, &world.faults[i]);
			explained |= names(finding, &world.faults[i]) ||
				     is_on_rail(finding, &world.faults[i]) ||
				     follows_from_leaf(findings, finding, &world.faults[i]);
		}
		if (!explained && mistakes++ < 5)
			printf("blamed wrongly: %s %s %s: %s\n", finding->rule->id,
			       finding->node ? finding->node : "",
			       finding->device ? finding->device : "", finding->message);
	}
	for (int i = 0; i < world.fault_count; i++)
		mistakes += world.faults[i].crossed && !named[i];
	for (int i = 0; mistakes && i < world.fault_count; i++)
		printf("%s: %s at node %d (%d) rail %d, %s\n", named[i] ? "named" : "missed",
		       place_names[world.faults[i].place], world.faults[i].node,
		       world.faults[i].size, world.faults[i].rail,
		       mori_outcome_names[world.faults[i].outcome]);
	return mistakes;
}

static int simulate(uint64_t seed, int nodes, bool cabled, const char *snapshot)
{
	static const struct mori_rule_filter filter = { .only = "fabric,nic.rate,nic.mtu" };
	struct mori_run run;
	struct mori_survey survey = { &run, &world_engine,
				      mori_alloc(nodes, sizeof(struct mori_member)),
				      .lock = PTHREAD_MUTEX_INITIALIZER };
	int64_t start = mori_now();
	struct mori_report report;
	struct rusage usage;
	int mistakes;

	world_make(seed, nodes, cabled);
	mori_run_start(&run);
	for (int i = 0; i < nodes; i++)
		add_node(&survey, i);
	mori_survey_run(&survey);
	mori_gather_end(&survey, nodes);
	mori_report_make(&report, &run, &filter, NULL);
	mistakes = count_mistakes(&report.findings);
	getrusage(RUSAGE_SELF, &usage);
	printf("seed %llu: %d nodes, %s, %d faults, %d probes, %d mistakes, %.2f s, %ld MB\n",
	       (unsigned long long)seed, nodes, world.rail_only ? "rail-only" : "full",
	       world.fault_count, run.mesh.probe_count, mistakes, (mori_now() - start) / 1e9,
	       usage.ru_maxrss / 1024);
	if (snapshot && !mori_run_save(&run, snapshot))
		mistakes++;
	mori_report_free(&report);
	mori_run_free(&run);
	return mistakes;
}

int main(int argc, char **argv)
{
	bool cabled = argc > 1 && !strcmp(argv[1], "--cabled");
	long nodes, first, count;
	int failed = 0;

	argc -= cabled;
	argv += cabled;
	if (argc < 4 || mori_parse_long(argv[1], 64, 16384, &nodes) ||
	    mori_parse_long(argv[2], 0, INT_MAX, &first) ||
	    mori_parse_long(argv[3], 1, INT_MAX, &count)) {
		fputs("usage: fleet_simulate [--cabled] NODES FIRST_SEED SEEDS [SNAPSHOT], with at least 64 nodes\n",
		      stderr);
		return 64;
	}
	for (long seed = first; seed < first + count; seed++)
		failed += !!simulate(seed, (int)nodes, cabled, argv[4]);
	return !!failed;
}
