#include "cli/analysis/leaves.h"

#include "cli/analysis/cabling.h"

/* A leaf is still to blame if this many of its NICs fail for each that does not. */
#define MOSTLY 3
/* Two NICs that fail only each other may be one bad cable. */
#define FEWEST_UNWITNESSED 3
#define SEVERAL (-1)

struct nic {
	int next;		  /* the next port on its leaf, or -1 */
	bool cleared;		  /* it has a good edge */
	struct mori_edge mildest; /* of its bad edges: the others may be its partners' faults */
	bool fails_inside, fails_cleared;
	struct mori_edge cut; /* a bad edge to a cleared NIC on a leaf whose uplinks work */
	int cut_from;	      /* the node at the far end of such edges, or SEVERAL */
};

struct reach {
	int first; /* port */
	bool uplinks_work;
	bool may_get_out; /* one of its NICs works with one that is not known to be on it */
};

struct evidence {
	struct mori_leaves *leaves;
	const struct mori_mesh *mesh;
	struct nic *nics;
	struct reach *reaches;
	int cleared;
	int rail_failing[MORI_MAX_PORTS], rail_probed[MORI_MAX_PORTS];
};

#define each_port_on(port, evidence, leaf)                                                         \
	for (int(port) = (evidence)->reaches[leaf].first; (port) >= 0;                             \
	     (port) = (evidence)->nics[port].next)

/* New text: the port's switches, in the map's order whichever member each is on. */
static char *name_leaf(const struct mori_cabling *cabling, int node, const char *nic)
{
	struct mori_text name = { 0 };

	for (int last = -1, least = 0; least < INT_MAX; last = least) {
		least = INT_MAX;
		mori_each_cable(cable, cabling, node) if (cable->leaf > last &&
							  mori_fact_is(cable->nic, NIC_NAME, nic))
			least = MIN(least, cable->leaf);
		if (least < INT_MAX)
			mori_text_item(&name, " or ", "%s", cabling->switches[least]);
	}
	return name.data;
}

struct mori_leaves mori_leaves_of(const struct mori_run *run)
{
	const struct mori_mesh *mesh = &run->mesh;
	MORI_AUTO_CABLING struct mori_cabling cabling = mori_cabling_of(run);
	MORI_AUTO_JSON json_t *indexes = json_object();
	struct mori_leaves leaves = { .of_port = mori_alloc(mesh->port_count, sizeof(int)),
				      .explains = mori_alloc(mesh->port_count, sizeof(bool)) };

	for (int port = 0; port < mesh->port_count; port++) {
		MORI_AUTO_FREE char *name =
			name_leaf(&cabling, mesh->agents[mesh->ports[port].agent].node,
				  mesh->ports[port].name);

		if (name && !json_object_get(indexes, name)) {
			mori_json_set_int(indexes, name, leaves.count);
			leaves.items = mori_grow(leaves.items, leaves.count, sizeof(*leaves.items));
			leaves.items[leaves.count++] =
				(struct mori_leaf){ mori_format("%s", name) };
		}
		leaves.of_port[port] =
			name ? (int)json_integer_value(json_object_get(indexes, name)) : -1;
	}
	return leaves;
}

void mori_leaves_free(struct mori_leaves *leaves)
{
	for (int i = 0; i < leaves->count; i++)
		free(leaves->items[i].name);
	free(leaves->items);
	free(leaves->of_port);
	free(leaves->explains);
}

static int node_of(const struct mori_mesh *mesh, int port)
{
	return mesh->agents[mesh->ports[port].agent].node;
}

static int merge_nodes(int a, int b)
{
	return a == b ? a : SEVERAL;
}

static void note_good(struct evidence *evidence, int near, int far)
{
	int own = evidence->leaves->of_port[near], other = evidence->leaves->of_port[far];

	evidence->cleared += !evidence->nics[near].cleared;
	evidence->nics[near].cleared = true;
	if (own < 0 || own == other)
		return;
	evidence->reaches[own].may_get_out = true;
	evidence->reaches[own].uplinks_work |= other >= 0;
}

static void note_bad(struct evidence *evidence, struct mori_edge edge, int near, int far)
{
	int own = evidence->leaves->of_port[near], other = evidence->leaves->of_port[far];
	struct nic *nic = &evidence->nics[near];
	int node = node_of(evidence->mesh, far);

	if (!nic->mildest.probe || edge.badness < nic->mildest.badness)
		nic->mildest = edge;
	nic->fails_inside |= own == other;
	nic->fails_cleared |= evidence->nics[far].cleared;
	if (other < 0 || own == other || !evidence->nics[far].cleared ||
	    !evidence->reaches[other].uplinks_work)
		return;
	nic->cut_from = nic->cut.probe ? merge_nodes(nic->cut_from, node) : node;
	nic->cut = edge.badness > nic->cut.badness ? edge : nic->cut;
}

/* Whether its node fares as badly on all its other leaves, and has some. */
static bool fails_elsewhere_too(const struct evidence *evidence, int port, bool uplinks)
{
	const struct mori_mesh *mesh = evidence->mesh;
	const struct mori_mesh_agent *agent = &mesh->agents[mesh->ports[port].agent];
	const int *of_port = evidence->leaves->of_port;
	bool any = false;

	for (int other = agent->first_port; other < agent->first_port + agent->port_count;
	     other++) {
		if (of_port[other] == of_port[port] || (uplinks && of_port[other] < 0))
			continue;
		if (uplinks ? evidence->reaches[of_port[other]].uplinks_work
			    : evidence->nics[other].cleared)
			return false;
		any |= evidence->nics[other].mildest.probe != NULL;
	}
	return any;
}

/* A NIC that was not probed, or whose whole node fails, says nothing of its leaf. */
static bool is_witness(const struct evidence *evidence, int port)
{
	return evidence->nics[port].cleared ||
	       (evidence->nics[port].mildest.probe && !fails_elsewhere_too(evidence, port, false));
}

/* How the NIC fails with all its partners; MORI_NOT_RUN if it does not, or they may be the cause.
 */
static enum mori_outcome failure_of(const struct evidence *evidence, int port)
{
	const struct nic *nic = &evidence->nics[port];

	if (nic->cleared || !(nic->fails_inside || nic->fails_cleared) ||
	    !is_witness(evidence, port))
		return MORI_NOT_RUN;
	return nic->mildest.probe->outcome;
}

static enum mori_outcome commonest_failure(const struct evidence *evidence, int leaf)
{
	int counts[MORI_CORRUPT + 1] = { 0 };
	enum mori_outcome commonest = MORI_ARRIVED;

	each_port_on(port, evidence, leaf) counts[failure_of(evidence, port)]++;
	for (enum mori_outcome outcome = MORI_ARRIVED; outcome <= MORI_CORRUPT; outcome++)
		commonest = counts[outcome] > counts[commonest] ? outcome : commonest;
	return commonest;
}

/* Whether one of its rails fails on most nodes, and on other leaves too. */
static bool is_part_of_rail(const struct evidence *evidence, const int *failing_here)
{
	for (int rail = 0; rail < MORI_MAX_PORTS; rail++)
		if (failing_here[rail] &&
		    2 * evidence->rail_failing[rail] > evidence->rail_probed[rail] &&
		    failing_here[rail] <
			    MOSTLY * (evidence->rail_failing[rail] - failing_here[rail]))
			return true;
	return false;
}

static void judge_ports(const struct evidence *evidence, int index)
{
	enum mori_outcome failure = commonest_failure(evidence, index);
	struct mori_leaf leaf = { evidence->leaves->items[index].name, MORI_LEAF_PORTS };
	int by_rail[MORI_MAX_PORTS] = { 0 }, nodes = 0, last_node = -1, cleared = 0;
	bool witnessed = true;

	each_port_on(port, evidence, index)
	{
		const struct nic *nic = &evidence->nics[port];

		leaf.probed += is_witness(evidence, port);
		cleared += nic->cleared;
		if (failure_of(evidence, port) != failure)
			continue;
		leaf.failing++;
		leaf.worst = nic->mildest.badness > leaf.worst.badness ? nic->mildest : leaf.worst;
		by_rail[mori_port_number(evidence->mesh, port)]++;
		witnessed &= nic->fails_cleared;
		nodes += node_of(evidence->mesh, port) != last_node;
		last_node = node_of(evidence->mesh, port);
	}
	if (nodes < (witnessed ? 2 : FEWEST_UNWITNESSED) || cleared == evidence->cleared ||
	    leaf.failing < MOSTLY * (leaf.probed - leaf.failing) ||
	    is_part_of_rail(evidence, by_rail))
		return;
	evidence->leaves->items[index] = leaf;
	each_port_on(port, evidence, index) evidence->leaves->explains[port] =
		failure_of(evidence, port) == failure;
}

static void judge_uplinks(const struct evidence *evidence, int index)
{
	const struct mori_mesh *mesh = evidence->mesh;
	struct mori_leaf leaf = { evidence->leaves->items[index].name, MORI_LEAF_UPLINKS };
	int near = 0, far = 0;

	each_port_on(port, evidence, index)
	{
		const struct nic *nic = &evidence->nics[port];

		if (!nic->cleared || !nic->cut.probe || fails_elsewhere_too(evidence, port, true))
			continue;
		near = leaf.failing ? merge_nodes(near, node_of(mesh, port)) : node_of(mesh, port);
		far = leaf.failing ? merge_nodes(far, nic->cut_from) : nic->cut_from;
		leaf.failing++;
		leaf.worst = nic->cut.badness > leaf.worst.badness ? nic->cut : leaf.worst;
	}
	/* With one node at either end, that node's routes explain it as well. */
	if (near != SEVERAL || far != SEVERAL)
		return;
	evidence->leaves->items[index] = leaf;
	each_port_on(port, evidence, index) evidence->leaves->explains[port] =
		evidence->nics[port].cleared;
}

void mori_leaves_judge(struct mori_leaves *leaves, const struct mori_mesh *mesh,
		       const struct mori_edge *edges, int count)
{
	MORI_AUTO_FREE struct nic *nics = mori_alloc(mesh->port_count, sizeof(*nics));
	MORI_AUTO_FREE struct reach *reaches = mori_alloc(leaves->count, sizeof(*reaches));
	struct evidence evidence = { leaves, mesh, nics, reaches };

	for (const struct mori_edge *edge = edges; edge < edges + count; edge++) {
		if (edge->badness > 0)
			continue;
		note_good(&evidence, edge->probe->from, edge->probe->to);
		note_good(&evidence, edge->probe->to, edge->probe->from);
	}
	for (const struct mori_edge *edge = edges; edge < edges + count; edge++) {
		if (edge->badness == 0)
			continue;
		note_bad(&evidence, *edge, edge->probe->from, edge->probe->to);
		note_bad(&evidence, *edge, edge->probe->to, edge->probe->from);
	}
	for (int leaf = 0; leaf < leaves->count; leaf++)
		reaches[leaf].first = -1;
	for (int port = mesh->port_count; port--;) {
		bool counts = is_witness(&evidence, port);

		evidence.rail_probed[mori_port_number(mesh, port)] += counts;
		evidence.rail_failing[mori_port_number(mesh, port)] +=
			counts && !nics[port].cleared;
		if (leaves->of_port[port] < 0)
			continue;
		nics[port].next = reaches[leaves->of_port[port]].first;
		reaches[leaves->of_port[port]].first = port;
	}
	for (int leaf = 0; leaf < leaves->count; leaf++) {
		judge_ports(&evidence, leaf);
		if (!leaves->items[leaf].fault && !reaches[leaf].may_get_out)
			judge_uplinks(&evidence, leaf);
	}
}

/* Whether @group, which gives each port a number, has @number at an end of every pair. */
static bool is_in_all(const struct mori_edge *pairs, int count, const int *group, int number)
{
	for (int i = 0; i < count; i++)
		if (group[pairs[i].probe->from] != number && group[pairs[i].probe->to] != number)
			return false;
	return true;
}

int mori_leaves_judge_pairs(struct mori_leaves *leaves, const struct mori_mesh *mesh,
			    const struct mori_edge *pairs, int count)
{
	MORI_AUTO_FREE int *nodes = mori_alloc(mesh->port_count, sizeof(*nodes));
	int found = -1;

	if (count < FEWEST_UNWITNESSED || leaves->count < 2)
		return -1;
	for (int port = 0; port < mesh->port_count; port++)
		nodes[port] = node_of(mesh, port);
	for (int end = 0; end < 2; end++) {
		int port = end ? pairs->probe->to : pairs->probe->from,
		    leaf = leaves->of_port[port];

		if (is_in_all(pairs, count, nodes, nodes[port]))
			return -1;
		if (leaf < 0 || leaf == found || !is_in_all(pairs, count, leaves->of_port, leaf))
			continue;
		if (found >= 0)
			return -1;
		found = leaf;
	}
	if (found < 0 || leaves->items[found].fault)
		return -1;
	leaves->items[found] =
		(struct mori_leaf){ leaves->items[found].name, MORI_LEAF_PAIRS, *pairs, count };
	return found;
}
