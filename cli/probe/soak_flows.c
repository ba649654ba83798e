/* A soak's traffic: each NIC writes along its rail to the team's next node, all at once. */
#include "cli/probe/prober.h"
#include "cli/probe/soak.h"
#include "cli/util/duration.h"
#include "runtime/base/clock.h"

/* Reconnecting pauses the team's other flows, so a rail that stays down is tried less and less. */
#define FIRST_DELAY 2.0
#define LONGEST_DELAY 120.0

enum {
	SENDER,
	RECEIVER
};

#define each_flow(flow, soak)                                                                      \
	for (struct mori_flow * (flow) = (soak)->flows;                                            \
	     (flow) < (soak)->flows + (soak)->flow_count; (flow)++)

static const struct mori_mesh *mesh_of(const struct mori_soak *soak)
{
	return &soak->team->survey->run->mesh;
}

static const struct mori_probe *find_probe(const struct mori_mesh *mesh, int from, int to, bool gpu)
{
	const struct mori_pair_test *test =
		mori_mesh_find_pair_test(mesh, mesh->ports[from].agent, mesh->ports[to].agent);

	for (int i = 0; test && i < test->probe_count; i++) {
		const struct mori_probe *probe = &mesh->probes[test->first_probe + i];

		if (probe->from == from && probe->to == to && probe->gpu == gpu &&
		    probe->kind == MORI_BANDWIDTH)
			return probe;
	}
	return NULL;
}

/*
 * Between nodes that had a pair test, that found the rails; otherwise they go by position. On a
 * lone node, neighbours write to each other if they can.
 */
static bool is_partner(const struct mori_mesh *mesh, int from, int to)
{
	int own = mori_port_number(mesh, from), other = mori_port_number(mesh, to);
	const struct mori_probe *probe = find_probe(mesh, from, to, false);
	int agent = mesh->ports[from].agent;

	if (mesh->ports[from].error || mesh->ports[to].error)
		return false;
	if (agent == mesh->ports[to].agent)
		return other == (own ^ 1) && probe && probe->outcome == MORI_ARRIVED;
	if (!mori_mesh_find_pair_test(mesh, agent, mesh->ports[to].agent))
		return own == other;
	return probe && probe->rail && probe->outcome == MORI_ARRIVED;
}

static json_t *device_of(const struct mori_soak *soak, int member, int port)
{
	return mori_soak_device(mori_fact(mori_team_node(soak->team, member), SOAK_DEVICES),
				mesh_of(soak)->ports[port].name);
}

static bool receives(struct mori_soak *soak, int port)
{
	each_flow(flow, soak) if (flow->ports[RECEIVER] == port) return true;
	return false;
}

/* A port has one receive buffer, so it takes one flow. With no partner, a lone node's loops back.
 */
static int choose_receiver(struct mori_soak *soak, int from, int next)
{
	const struct mori_mesh *mesh = mesh_of(soak);
	const struct mori_mesh_agent *agent = &mesh->agents[soak->team->agents[next]];

	for (int to = agent->first_port; to < agent->first_port + agent->port_count; to++)
		if (is_partner(mesh, from, to) && !receives(soak, to))
			return to;
	return soak->team->count == 1 && !mesh->ports[from].error && !receives(soak, from) ? from
											   : -1;
}

static bool works_from_gpus(const struct mori_mesh *mesh, int from, int to)
{
	const struct mori_probe *probe = find_probe(mesh, from, to, true);

	return mori_json(mesh->ports[from].gpu, "method") &&
	       mori_json(mesh->ports[to].gpu, "method") &&
	       (!probe || probe->outcome == MORI_ARRIVED);
}

static void add_flow(struct mori_soak *soak, int member, int from)
{
	const struct mori_mesh *mesh = mesh_of(soak);
	int next = (member + 1) % soak->team->count, to = choose_receiver(soak, from, next);
	json_t *device = device_of(soak, member, from);

	mori_fact_set_bool(device, SOAKED_IS_SOFTWARE, mesh->ports[from].software);
	if (to < 0) {
		mori_fact_set_text(device, SOAKED_IDLE,
				   mesh->ports[from].error
					   ?: "it has no working rail to its partner node");
		return;
	}
	mori_fact_set_text(device, SOAKED_PARTNER_NODE,
			   mori_port_node(soak->team->survey->run, to));
	mori_fact_set_text(device, SOAKED_PARTNER, mesh->ports[to].name);
	soak->from_gpus &= works_from_gpus(mesh, from, to);
	soak->flows[soak->flow_count++] =
		(struct mori_flow){ { member, next },
				    { from, to },
				    .devices = { device, device_of(soak, next, to) },
				    .guessed = from != to && !find_probe(mesh, from, to, false) };
}

void mori_flows_choose(struct mori_soak *soak)
{
	soak->from_gpus = true;
	for (int m = 0; m < soak->team->count; m++) {
		const struct mori_mesh_agent *agent = &mesh_of(soak)->agents[soak->team->agents[m]];

		for (int i = 0; i < agent->port_count; i++)
			add_flow(soak, m, agent->first_port + i);
	}
}

/* Takes @item, and returns its place in the member's next request. */
static int append(struct mori_soak *soak, int member, const char *key, json_t *item)
{
	json_t *list;

	if (!soak->requests[member])
		soak->requests[member] =
			json_pack("{s[]sisbsfsb}", key, "qps", MORI_PROBE_QPS, "gpu",
				  soak->from_gpus, "seconds", MORI_SOAK_INTERVAL, "clear", true);
	list = json_object_get(soak->requests[member], key);
	json_array_append_new(list, item ? item : json_null());
	return (int)json_array_size(list) - 1;
}

static int append_endpoint(struct mori_soak *soak, const struct mori_flow *flow, int end,
			   long bytes)
{
	return append(
		soak, flow->members[end], "endpoints",
		json_pack("{sisI}", "endpoint", flow->endpoints[end], "bytes", (json_int_t)bytes));
}

static json_t *result_at(const struct mori_soak *soak, int member, int index)
{
	return json_array_get(mori_json(soak->replies[member], "endpoints"), index);
}

static json_t *result_of(const struct mori_soak *soak, const struct mori_flow *flow, int end)
{
	return result_at(soak, flow->members[end], flow->endpoints[end]);
}

/* What happens while a node is lost is no evidence about the NICs. */
static bool is_lost(const struct mori_soak *soak, const struct mori_flow *flow)
{
	return mori_team_peer(soak->team, flow->members[SENDER])->error ||
	       mori_team_peer(soak->team, flow->members[RECEIVER])->error;
}

static void note_break(struct mori_soak *soak, struct mori_flow *flow, const char *error,
		       double when)
{
	json_t *device = flow->devices[SENDER];
	const char *node = mori_fact_text(device, SOAKED_PARTNER_NODE, "?");
	const char *nic = mori_fact_text(device, SOAKED_PARTNER, "?");
	MORI_AUTO_FREE char *detail =
		mori_format("its traffic to %s %s broke: %s", node, nic, error);

	flow->up = false;
	if (is_lost(soak, flow))
		return;
	flow->dropped = flow->guessed && !mori_fact_count(device, SOAKED_INTERVALS);
	if (flow->dropped)
		mori_fact_set_format(device, SOAKED_IDLE,
				     "it does not reach %s %s, which may be on another rail", node,
				     nic);
	else
		mori_soak_report(soak, flow->members[SENDER], device, MORI_SOAK_BROKE, when, 1,
				 detail);
}

static void note_if_failed(struct mori_soak *soak, struct mori_flow *flow, int end)
{
	const char *error = mori_json_text(result_of(soak, flow, end), "error", NULL);

	if (flow->up && (error || !result_of(soak, flow, end)))
		note_break(soak, flow, error ? error : "there was no answer",
			   mori_soak_elapsed(soak));
}

/* A port's first endpoint has the whole receive buffer, so the receivers come first. */
static void connect_flows(struct mori_soak *soak)
{
	for (int end = RECEIVER; end >= SENDER; end--)
		each_flow(flow, soak) flow->endpoints[end] =
			append(soak, flow->members[end], "endpoints",
			       json_pack("{si}", "port",
					 mori_port_number(mesh_of(soak), flow->ports[end])));
	mori_soak_call(soak, "prepare");
	for (int end = RECEIVER; end >= SENDER; end--)
		each_flow(flow, soak) append(soak, flow->members[end], "remotes",
					     json_incref(result_of(soak, flow, !end)));
	mori_soak_call(soak, "connect");
	each_flow(flow, soak)
	{
		flow->up = !flow->dropped && !is_lost(soak, flow);
		note_if_failed(soak, flow, SENDER);
		note_if_failed(soak, flow, RECEIVER);
		if (flow->up)
			append_endpoint(soak, flow, SENDER, 0);
	}
	mori_soak_call(soak, "reach");
	each_flow(flow, soak) note_if_failed(soak, flow, SENDER);
}

static void drop_lost_flows(struct mori_soak *soak)
{
	char time[MORI_DURATION_SIZE];

	each_flow(flow, soak)
	{
		if (flow->dropped || !is_lost(soak, flow))
			continue;
		flow->up = false;
		flow->dropped = true;
		if (!mori_team_peer(soak->team, flow->members[SENDER])->error)
			mori_fact_set_format(flow->devices[SENDER], SOAKED_IDLE,
					     "its partner node was lost after %s",
					     mori_duration_text(mori_soak_elapsed(soak), time));
	}
}

static bool is_any_down(struct mori_soak *soak)
{
	each_flow(flow, soak) if (!flow->up && !flow->dropped) return true;
	return false;
}

static void reconnect_if_due(struct mori_soak *soak)
{
	if (!is_any_down(soak) || !mori_deadline_passed(soak->reconnect_at))
		return;
	connect_flows(soak);
	soak->reconnect_delay =
		is_any_down(soak) ? MIN(MAX(2 * soak->reconnect_delay, FIRST_DELAY), LONGEST_DELAY)
				  : 0;
	soak->reconnect_at = mori_deadline_in(soak->reconnect_delay);
}

static void settle(struct mori_soak *soak, struct mori_flow *flow, const json_t *sent,
		   const json_t *compared, double began)
{
	const char *wrong = mori_json_text(compared, "wrong", NULL);
	MORI_AUTO_FREE char *detail = NULL;

	if (!sent || !compared || mori_json(sent, "error")) {
		note_break(soak, flow, mori_json_text(sent, "error", "there was no answer"), began);
	} else if (wrong) {
		detail = mori_format(
			"of what it sent to %s %s, %s",
			mori_fact_text(flow->devices[SENDER], SOAKED_PARTNER_NODE, "?"),
			mori_fact_text(flow->devices[SENDER], SOAKED_PARTNER, "?"), wrong);
		mori_soak_report(soak, flow->members[SENDER], flow->devices[SENDER],
				 MORI_SOAK_WRONG, began, 1, detail);
	} else {
		mori_soak_count_interval(soak, flow->members[SENDER], flow->devices[SENDER],
					 &flow->pace, mori_json_real(sent, "gbps", 0));
	}
}

bool mori_flows_run(struct mori_soak *soak)
{
	json_t *sent[ARRAY_SIZE(soak->flows)] = { 0 };
	int places[ARRAY_SIZE(soak->flows)] = { 0 };
	bool any = false;
	double began;

	drop_lost_flows(soak);
	reconnect_if_due(soak);
	began = mori_soak_elapsed(soak);
	for (int i = 0; i < soak->flow_count; i++) {
		if (soak->flows[i].up)
			places[i] = append_endpoint(soak, &soak->flows[i], SENDER, 0);
		any |= soak->flows[i].up;
	}
	mori_soak_call(soak, "stream");
	for (int i = 0; i < soak->flow_count; i++) {
		const struct mori_flow *flow = &soak->flows[i];

		if (!flow->up)
			continue;
		sent[i] = json_incref(result_at(soak, flow->members[SENDER], places[i]));
		places[i] = append_endpoint(soak, flow, RECEIVER,
					    mori_json(sent[i], "error")
						    ? 0
						    : MAX(mori_json_int(sent[i], "bytes", 0), 0));
	}
	mori_soak_call(soak, "verify");
	for (int i = 0; i < soak->flow_count; i++) {
		struct mori_flow *flow = &soak->flows[i];

		if (flow->up)
			settle(soak, flow, sent[i],
			       result_at(soak, flow->members[RECEIVER], places[i]), began);
		json_decref(sent[i]);
	}
	return any;
}
