/*
 * Ports are the vertices of a graph, and probed pairs its good or bad edges. One good edge clears a
 * port. A port with only bad edges is guilty if one of them leads to a port that is cleared.
 */
#include "cli/analysis/blame.h"

#include "cli/analysis/shape.h"

/* A NIC that works with a few partners is still to blame if it fails with this many times more. */
#define MOSTLY 3
#define FEWEST_ON_A_RAIL 3

const char *const mori_culprit_names[] = { "fabric", "leaf",	   "rail",  "node", "nic",
					   "leaf",   "either-end", "split", "pair" };

struct point {
	int group;		      /* leads to the root of the ports that good edges join */
	int group_agents, last_agent; /* at a root */
	struct mori_edge worst;
	bool fails_cleared, fails_unexplained, explained, split;
};

struct graph {
	const struct mori_mesh *mesh;
	struct mori_inquiry inquiry;
	bool rail_only, any_good;
	struct mori_blame *blame;
	struct point *points;
	struct mori_edge *bad;
	int bad_count;
	struct mori_edge *listed; /* for judging the leaves */
	int listed_count;
};

static int root_of(struct graph *graph, int port)
{
	while (graph->points[port].group != port)
		port = graph->points[port].group = graph->points[graph->points[port].group].group;
	return port;
}

static struct mori_edge weigh(const struct graph *graph, const struct mori_probe *probe)
{
	struct mori_edge edge = { probe, -1 };

	if (!probe)
		return edge;
	if (graph->inquiry.question == MORI_ASK_LOAD)
		edge.badness = probe->outcome == MORI_BROKE ? 1 : probe->figure > 0 ? 0 : -1;
	else if (graph->inquiry.question > MORI_ASK_LOAD && probe->outcome == MORI_BROKE)
		edge.badness = -1;
	else if (graph->inquiry.question > MORI_ASK_LOAD)
		edge.badness = mori_speed_badness(&graph->blame->thresholds, graph->mesh, probe);
	else if (graph->inquiry.question == MORI_ASK_DATA)
		edge.badness = probe->outcome == MORI_CORRUPT	? 1
			       : probe->outcome == MORI_ARRIVED ? 0
								: -1;
	else
		edge.badness =
			probe->outcome == MORI_NO_PATH ? 2 : probe->outcome == MORI_SIZE_LIMIT;
	return edge;
}

static bool has_floor(const struct graph *graph, const struct mori_probe *probe)
{
	struct mori_thresholds alone = { .min_gbps = graph->blame->thresholds.min_gbps };

	return mori_speed_limit(&alone, graph->mesh, probe).value > 0;
}

static void add_edge(struct graph *graph, struct mori_edge edge)
{
	struct mori_tally *tallies = graph->blame->tallies;

	for (int end = 0; end < 2; end++) {
		int port = end ? edge.probe->to : edge.probe->from;

		tallies[port].good += edge.badness == 0;
		tallies[port].measured += edge.badness == 0 && has_floor(graph, edge.probe);
		tallies[port].bad += edge.badness > 0;
		if (edge.badness > graph->points[port].worst.badness)
			graph->points[port].worst = edge;
	}
	if (edge.badness > 0) {
		graph->bad = mori_grow(graph->bad, graph->bad_count, sizeof(edge));
		graph->bad[graph->bad_count++] = edge;
	} else {
		int root = root_of(graph, edge.probe->to);

		graph->points[root_of(graph, edge.probe->from)].group = root;
		graph->any_good = true;
	}
}

typedef void edge_visitor(struct graph *graph, struct mori_edge edge);

static void visit_pair(struct graph *graph, const struct mori_probe *out,
		       const struct mori_probe *back, edge_visitor *visit)
{
	struct mori_edge there = weigh(graph, out), home = weigh(graph, back);
	struct mori_edge edge = there.badness >= home.badness ? there : home;

	if (edge.badness >= 0 &&
	    !(graph->rail_only && edge.probe->outcome == MORI_NO_PATH && !edge.probe->rail))
		visit(graph, edge);
}

static void visit_pair_test(struct graph *graph, const struct mori_pair_test *pair_test,
			    edge_visitor *visit)
{
	const struct mori_probe *probes = graph->mesh->probes + pair_test->first_probe;
	struct mori_grid out, back;

	for (int i = 0; i < pair_test->probe_count && !graph->inquiry.gpu; i++)
		if (probes[i].kind == MORI_LATENCY &&
		    (graph->inquiry.question == MORI_ASK_LATENCY ||
		     (graph->inquiry.question == MORI_ASK_LOAD && probes[i].outcome == MORI_BROKE)))
			visit_pair(graph, &probes[i], NULL, visit);
	if (graph->inquiry.question == MORI_ASK_LATENCY)
		return;
	out = mori_mesh_grid(graph->mesh, pair_test, false, graph->inquiry.gpu);
	back = mori_mesh_grid(graph->mesh, pair_test, true, graph->inquiry.gpu);
	for (int row = 0; row < out.rows; row++)
		for (int column = mori_pair_test_is_local(pair_test) ? row + 1 : 0;
		     column < out.columns; column++)
			visit_pair(graph, mori_grid_at(&out, row, column),
				   mori_grid_at(&back, column, row), visit);
	free(out.cells);
	free(back.cells);
}

static void visit_edges(struct graph *graph, edge_visitor *visit)
{
	for (int i = 0; i < graph->mesh->pair_test_count; i++)
		if (mori_pair_test_is_local(&graph->mesh->pair_tests[i]) == graph->inquiry.local)
			visit_pair_test(graph, &graph->mesh->pair_tests[i], visit);
}

static void add_fault(struct graph *graph, enum mori_culprit culprit, int port,
		      const struct mori_probe *worst, int size)
{
	struct mori_blame *blame = graph->blame;

	blame->faults = mori_grow(blame->faults, blame->fault_count, sizeof(*blame->faults));
	blame->faults[blame->fault_count++] =
		(struct mori_fabric_fault){ culprit, port, worst, size, -1 };
}

static bool has_only_bad_pairs(const struct graph *graph, int port)
{
	return graph->blame->tallies[port].bad && !graph->blame->tallies[port].good;
}

static void blame_port(struct graph *graph, enum mori_culprit culprit, int port, int size)
{
	add_fault(graph, culprit, port, graph->points[port].worst.probe, size);
	graph->points[port].explained = true;
}

/* Notes for each port what kind of ports its bad edges lead to. */
static void mark_partners(struct graph *graph)
{
	for (int port = 0; port < graph->mesh->port_count; port++)
		graph->points[port].fails_unexplained = false;
	for (int i = 0; i < 2 * graph->bad_count; i++) {
		const struct mori_probe *probe = graph->bad[i / 2].probe;
		int near = i % 2 ? probe->to : probe->from, far = i % 2 ? probe->from : probe->to;

		/* What it shows with a sound partner is its own fault, and not the partner's. */
		if (graph->blame->tallies[far].good &&
		    (!graph->points[near].fails_cleared ||
		     graph->bad[i / 2].badness > graph->points[near].worst.badness))
			graph->points[near].worst = graph->bad[i / 2];
		graph->points[near].fails_cleared |= graph->blame->tallies[far].good > 0;
		graph->points[near].fails_unexplained |= !graph->points[far].explained;
	}
}

static void list_edge(struct graph *graph, struct mori_edge edge)
{
	graph->listed = mori_grow(graph->listed, graph->listed_count, sizeof(edge));
	graph->listed[graph->listed_count++] = edge;
}

/* A switch cannot tell GPU memory from host memory, so the same probe must fail from both. */
static bool add_leaf_fault(struct graph *graph, int index)
{
	struct mori_blame *blame = graph->blame;
	struct mori_leaf *leaf = &blame->leaves.items[index];

	if (leaf->fault && graph->inquiry.gpu &&
	    weigh(graph, mori_mesh_twin(graph->mesh, leaf->worst.probe)).badness <= 0)
		leaf->fault = MORI_LEAF_SOUND;
	if (!leaf->fault)
		return false;
	add_fault(graph, MORI_CULPRIT_LEAF, leaf->worst.probe->from, leaf->worst.probe, 0);
	blame->faults[blame->fault_count - 1].leaf = index;
	return true;
}

static void blame_leaves(struct graph *graph)
{
	struct mori_blame *blame = graph->blame;

	visit_edges(graph, list_edge);
	mori_leaves_judge(&blame->leaves, graph->mesh, graph->listed, graph->listed_count);
	for (int leaf = 0; leaf < blame->leaves.count; leaf++)
		add_leaf_fault(graph, leaf);
	for (int port = 0; port < graph->mesh->port_count; port++) {
		int leaf = blame->leaves.of_port[port];

		if (!blame->leaves.explains[port] || !blame->leaves.items[leaf].fault)
			continue;
		add_fault(graph, MORI_CULPRIT_ON_LEAF, port, blame->leaves.items[leaf].worst.probe,
			  1);
		blame->faults[blame->fault_count - 1].leaf = leaf;
		graph->points[port].explained = true;
	}
}

static void blame_leaf_of_pairs(struct graph *graph)
{
	struct mori_blame *blame = graph->blame;
	int leaf;

	graph->listed_count = 0;
	for (int i = 0; i < blame->fault_count; i++)
		if (blame->faults[i].culprit == MORI_CULPRIT_PAIR)
			list_edge(graph, weigh(graph, blame->faults[i].worst));
	leaf = mori_leaves_judge_pairs(&blame->leaves, graph->mesh, graph->listed,
				       graph->listed_count);
	if (leaf < 0 || !add_leaf_fault(graph, leaf))
		return;
	for (int i = 0; i < blame->fault_count; i++)
		if (blame->faults[i].culprit == MORI_CULPRIT_PAIR)
			blame->faults[i].leaf = leaf;
}

static void blame_nodes(struct graph *graph)
{
	for (int s = 0; s < graph->mesh->agent_count; s++) {
		const struct mori_mesh_agent *agent = &graph->mesh->agents[s];
		int failing = 0, cleared = 0, guilty = -1;

		for (int port = agent->first_port; port < agent->first_port + agent->port_count;
		     port++) {
			failing += has_only_bad_pairs(graph, port);
			cleared += graph->blame->tallies[port].good > 0;
			if (guilty < 0 && graph->points[port].fails_cleared &&
			    !graph->points[port].explained)
				guilty = port;
		}
		if (failing < 2 || cleared || guilty < 0)
			continue;
		blame_port(graph, MORI_CULPRIT_NODE, guilty, 1);
		for (int i = 0; i < agent->port_count; i++)
			graph->points[agent->first_port + i].explained = true;
	}
}

static void blame_rail(struct graph *graph, int position)
{
	int failing = 0, probed = 0, first = -1;

	for (int pass = 0; pass < 2; pass++) {
		for (int s = 0; s < graph->mesh->agent_count; s++) {
			int port = graph->mesh->agents[s].first_port + position;

			if (position >= graph->mesh->agents[s].port_count ||
			    graph->points[port].explained)
				continue;
			if (pass) {
				graph->points[port].explained = has_only_bad_pairs(graph, port);
				continue;
			}
			failing += has_only_bad_pairs(graph, port);
			probed +=
				has_only_bad_pairs(graph, port) || graph->blame->tallies[port].good;
			first = first < 0 && has_only_bad_pairs(graph, port) ? port : first;
		}
		if (failing < FEWEST_ON_A_RAIL || 2 * failing <= probed)
			return;
	}
	blame_port(graph, MORI_CULPRIT_RAIL, first, failing);
}

static void blame_nics(struct graph *graph)
{
	const struct mori_tally *tallies = graph->blame->tallies;
	int count = graph->mesh->port_count;

	for (int port = 0; port < count; port++)
		if (!graph->points[port].explained && has_only_bad_pairs(graph, port) &&
		    graph->points[port].fails_cleared)
			blame_port(graph, MORI_CULPRIT_NIC, port, 1);
	mark_partners(graph);
	/* A port whose only partners are guilty is neither blamed nor cleared. */
	for (int port = 0; port < count; port++)
		if (!graph->points[port].explained && has_only_bad_pairs(graph, port) &&
		    graph->points[port].fails_unexplained)
			add_fault(graph, MORI_CULPRIT_EITHER_END, port,
				  graph->points[port].worst.probe, 1);
	for (int port = 0; port < count; port++)
		graph->points[port].explained |= !tallies[port].good;
}

static bool is_open(const struct graph *graph, const struct mori_probe *probe)
{
	return !graph->points[probe->from].explained && !graph->points[probe->to].explained;
}

static void blame_splits(struct graph *graph)
{
	struct point *points = graph->points;

	for (int port = 0; port < graph->mesh->port_count; port++) {
		struct point *root = &points[root_of(graph, port)];
		int agent = graph->mesh->ports[port].agent;

		root->group_agents += !root->group_agents || root->last_agent != agent;
		root->last_agent = agent;
	}
	for (int i = 0; i < graph->bad_count; i++) {
		const struct mori_probe *probe = graph->bad[i].probe;
		int a = root_of(graph, probe->from), b = root_of(graph, probe->to);
		int smaller = points[a].group_agents != points[b].group_agents
				      ? (points[a].group_agents < points[b].group_agents ? a : b)
				      : (points[a].last_agent > points[b].last_agent ? a : b);

		if (a == b || !is_open(graph, probe))
			continue;
		points[smaller].split = true;
		points[smaller].worst = graph->bad[i];
		graph->bad[i--] = graph->bad[--graph->bad_count];
	}
	for (int port = 0; port < graph->mesh->port_count; port++) {
		const struct point *root = &points[root_of(graph, port)];

		if (root->split)
			add_fault(graph, MORI_CULPRIT_SPLIT, port, root->worst.probe,
				  root->group_agents);
	}
}

static void blame_pairs(struct graph *graph)
{
	MORI_AUTO_FREE int *open = mori_alloc(graph->mesh->port_count, sizeof(*open));

	for (int i = 0; i < graph->bad_count; i++) {
		open[graph->bad[i].probe->from] += is_open(graph, graph->bad[i].probe);
		open[graph->bad[i].probe->to] += is_open(graph, graph->bad[i].probe);
	}
	for (int port = 0; port < graph->mesh->port_count; port++)
		if (open[port] && open[port] >= MOSTLY * graph->blame->tallies[port].good)
			blame_port(graph, MORI_CULPRIT_NIC, port, 1);
	for (int i = 0; i < graph->bad_count; i++) {
		const struct mori_probe *probe = graph->bad[i].probe;

		if (is_open(graph, probe))
			add_fault(graph, MORI_CULPRIT_PAIR, MIN(probe->from, probe->to), probe, 2);
	}
}

static int compare_faults(const void *first, const void *second)
{
	const struct mori_fabric_fault *a = first, *b = second;
	bool a_narrow = a->culprit > MORI_CULPRIT_RAIL, b_narrow = b->culprit > MORI_CULPRIT_RAIL;

	if (a_narrow != b_narrow)
		return a_narrow - b_narrow;
	return a->port != b->port ? a->port - b->port
				  : (a->worst > b->worst) - (a->worst < b->worst);
}

static void find_faults(struct graph *graph)
{
	bool fleet = mori_mesh_is_fleet(graph->mesh) && !graph->inquiry.local;

	if (!graph->any_good && graph->bad_count > 1) {
		const struct mori_edge *worst = graph->bad;

		for (int i = 1; i < graph->bad_count; i++)
			worst = graph->bad[i].badness > worst->badness ? &graph->bad[i] : worst;
		add_fault(graph, MORI_CULPRIT_ALL, worst->probe->from, worst->probe, 0);
		return;
	}
	if (graph->blame->leaves.count)
		blame_leaves(graph);
	mark_partners(graph);
	if (fleet)
		blame_nodes(graph);
	for (int position = 0; fleet && position < MORI_MAX_PORTS; position++)
		blame_rail(graph, position);
	blame_nics(graph);
	if (fleet)
		blame_splits(graph);
	blame_pairs(graph);
	if (graph->blame->leaves.count)
		blame_leaf_of_pairs(graph);
	if (graph->blame->fault_count)
		qsort(graph->blame->faults, graph->blame->fault_count,
		      sizeof(struct mori_fabric_fault), compare_faults);
}

static struct mori_blame find_blame(const struct mori_run *run, struct mori_inquiry inquiry,
				    bool with_leaves);

/*
 * If two NICs of a node fail with each other, blame the NIC that also fails with other nodes. A
 * whole node's or rail's fault has been named already.
 */
static void import_fabric_blame(const struct mori_run *run, struct graph *graph)
{
	struct mori_blame between =
		find_blame(run, (struct mori_inquiry){ graph->inquiry.question }, false);

	for (int port = 0; port < run->mesh.port_count; port++)
		graph->points[port].explained =
			between.tallies[port].bad && !between.tallies[port].good;
	for (int i = 0; i < between.fault_count; i++) {
		struct point *point = &graph->points[between.faults[i].port];

		if (between.faults[i].culprit == MORI_CULPRIT_NIC)
			*point = (struct point){ point->group, .worst = point->worst,
						 .fails_cleared = true };
	}
	mori_blame_free(&between);
}

static struct mori_blame find_blame(const struct mori_run *run, struct mori_inquiry inquiry,
				    bool with_leaves)
{
	const struct mori_mesh *mesh = &run->mesh;
	struct mori_blame blame = { mori_thresholds_of(run),
				    mori_alloc(mesh->port_count, sizeof(struct mori_tally)) };
	struct graph graph = { mesh, inquiry, .blame = &blame,
			       .points = mori_alloc(mesh->port_count, sizeof(struct point)) };

	if (inquiry.question == MORI_ASK_PATH && !inquiry.gpu)
		graph.rail_only = inquiry.local ? mori_fabric_read(mesh).design != MORI_SHAPE_FULL
						: mori_fabric_read(mesh).only_rails;
	if (inquiry.question == MORI_ASK_BANDWIDTH && !inquiry.local)
		blame.thresholds.fleet_share = mori_fleet_share(mesh, inquiry.gpu);
	for (int port = 0; port < mesh->port_count; port++)
		graph.points[port].group = port;
	visit_edges(&graph, add_edge);
	if (graph.bad_count && with_leaves)
		blame.leaves = mori_leaves_of(run);
	if (graph.bad_count && inquiry.local)
		import_fabric_blame(run, &graph);
	if (graph.bad_count)
		find_faults(&graph);
	free(graph.points);
	free(graph.bad);
	free(graph.listed);
	return blame;
}

struct mori_blame mori_blame(const struct mori_run *run, struct mori_inquiry inquiry)
{
	/* RoCE's own CRC covers a packet from NIC to NIC, so wrong bytes are no switch's doing. */
	return find_blame(run, inquiry, inquiry.question != MORI_ASK_DATA);
}

void mori_blame_free(struct mori_blame *blame)
{
	free(blame->tallies);
	free(blame->faults);
	mori_leaves_free(&blame->leaves);
}

static void accuse(const struct mori_mesh *mesh, enum mori_standing *standings, int port,
		   enum mori_standing standing)
{
	standings[mesh->ports[port].agent] = MAX(standings[mesh->ports[port].agent], standing);
}

enum mori_standing *mori_standings(const struct mori_run *run)
{
	const struct mori_mesh *mesh = &run->mesh;
	enum mori_standing *standings = mori_alloc(mesh->agent_count, sizeof(*standings));

	for (enum mori_question question = MORI_ASK_PATH; question <= MORI_ASK_LATENCY;
	     question++) {
		struct mori_blame blame = find_blame(run, (struct mori_inquiry){ question }, false);
		bool widespread = blame.fault_count && blame.faults[0].culprit <= MORI_CULPRIT_RAIL;

		for (int i = 0; i < blame.fault_count; i++) {
			const struct mori_fabric_fault *fault = &blame.faults[i];

			if (fault->culprit > MORI_CULPRIT_RAIL)
				accuse(mesh, standings, fault->port,
				       fault->culprit == MORI_CULPRIT_EITHER_END
					       ? MORI_STANDING_UNDECIDED
					       : MORI_STANDING_SUSPECT);
		}
		for (int port = 0; question == MORI_ASK_PATH && port < mesh->port_count; port++)
			if (!mesh->ports[port].error && !blame.tallies[port].good &&
			    !(widespread && blame.tallies[port].bad))
				accuse(mesh, standings, port, MORI_STANDING_UNDECIDED);
		mori_blame_free(&blame);
	}
	return standings;
}
