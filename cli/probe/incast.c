/* Many NICs sending to one: the only way for hosts to see what a full switch queue does. */
#include <poll.h>

#include "cli/analysis/class.h"
#include "cli/analysis/shape.h"
#include "cli/probe/prober.h"
#include "cli/probe/survey.h"
#include "cli/util/parallel.h"
#include "cli/util/progress.h"

/* Nodes work in groups of about this many, all groups at once, each NIC the target in turn. */
#define GROUP_NODES 4
#define MAX_GROUP_NODES (2 * GROUP_NODES)
#define MAX_SENDERS 16
/* Some drivers refresh their statistics only once a second. */
#define SETTLE_MS 1200
#define SECONDS 0.25
#define SOFTWARE_SECONDS 0.5

struct group {
	struct mori_survey *survey;
	const struct mori_mesh *mesh;
	bool full_fabric;
	const int *agents;
	int size;
};

/* The target has an endpoint for every sender, and each sending NIC has one for the target. */
struct burst {
	const struct group *group;
	int target, target_member;
	struct sender {
		int port, member, endpoint;
		bool connected;
	} senders[MAX_SENDERS];
	int sender_count;
	json_t *requests[MAX_GROUP_NODES], *replies[MAX_GROUP_NODES];
};

static struct mori_peer *peer_of(const struct group *group, int member)
{
	return group->survey->members[group->agents[member]].peer;
}

static void append(struct burst *burst, int member, const char *key, json_t *item)
{
	if (!burst->requests[member])
		burst->requests[member] = json_pack("{s[]si}", key, "qps", MORI_PROBE_QPS);
	json_array_append_new(json_object_get(burst->requests[member], key),
			      item ? item : json_null());
}

/* Sends the pending requests at once. Returns false if a member is lost. */
static bool call_members(struct burst *burst, const char *operation)
{
	const struct group *group = burst->group;
	bool all_there = true;

	for (int m = 0; m < group->size; m++)
		if (burst->requests[m])
			mori_peer_request(peer_of(group, m), operation, burst->requests[m]);
	for (int m = 0; m < group->size; m++) {
		json_decref(burst->replies[m]);
		burst->replies[m] = burst->requests[m] ? mori_peer_reply(peer_of(group, m)) : NULL;
		all_there &= !burst->requests[m] || burst->replies[m];
		burst->requests[m] = NULL;
	}
	return all_there;
}

static json_t *reply_for(const struct burst *burst, int member, const char *key, int index)
{
	return json_array_get(mori_json(burst->replies[member], key), index);
}

/* For two nodes that had a pair test, its probes decide; otherwise the kind of fabric does. */
static bool should_reach(const struct group *group, int from, int to)
{
	const struct mori_mesh *mesh = group->mesh;
	const struct mori_pair_test *pair_test =
		mori_mesh_find_pair_test(mesh, mesh->ports[from].agent, mesh->ports[to].agent);

	for (int i = 0; pair_test && i < pair_test->probe_count; i++) {
		const struct mori_probe *probe = &mesh->probes[pair_test->first_probe + i];

		if (probe->from == from && probe->to == to)
			return probe->outcome == MORI_ARRIVED;
	}
	return !pair_test &&
	       (group->full_fabric || mori_port_number(mesh, from) == mori_port_number(mesh, to));
}

/* The target's own rail goes first, from every node, and then the others. */
static void choose_senders(struct burst *burst)
{
	const struct group *group = burst->group;
	int rail = mori_port_number(group->mesh, burst->target), endpoints[MAX_GROUP_NODES] = { 0 };

	for (int step = 0; step < MORI_MAX_PORTS; step++) {
		for (int m = 0; m < group->size && burst->sender_count < MAX_SENDERS; m++) {
			const struct mori_mesh_agent *agent =
				&group->mesh->agents[group->agents[m]];
			int port = agent->first_port + (rail + step) % agent->port_count;

			if (m != burst->target_member && step < agent->port_count &&
			    !peer_of(group, m)->error && !group->mesh->ports[port].error &&
			    should_reach(group, port, burst->target))
				burst->senders[burst->sender_count++] =
					(struct sender){ port, m, endpoints[m]++ };
		}
	}
}

static bool connect_senders(struct burst *burst)
{
	const struct mori_mesh *mesh = burst->group->mesh;
	int own = burst->target_member;

	for (struct sender *s = burst->senders; s < burst->senders + burst->sender_count; s++) {
		append(burst, s->member, "endpoints",
		       json_pack("{si}", "port", mori_port_number(mesh, s->port)));
		append(burst, own, "endpoints",
		       json_pack("{si}", "port", mori_port_number(mesh, burst->target)));
	}
	call_members(burst, "prepare");
	for (int i = 0; i < burst->sender_count; i++) {
		const struct sender *s = &burst->senders[i];

		append(burst, s->member, "remotes",
		       json_incref(reply_for(burst, own, "endpoints", i)));
		append(burst, own, "remotes",
		       json_incref(reply_for(burst, s->member, "endpoints", s->endpoint)));
	}
	if (!call_members(burst, "connect"))
		return false;
	for (int i = 0; i < burst->sender_count; i++) {
		struct sender *s = &burst->senders[i];

		s->connected =
			!mori_json_text(reply_for(burst, own, "endpoints", i), "error", NULL) &&
			!mori_json_text(reply_for(burst, s->member, "endpoints", s->endpoint),
					"error", NULL);
	}
	return true;
}

/* A sender with no path at all would look like packet loss, and another rule reports it. */
static bool drop_pathless(struct burst *burst)
{
	for (struct sender *s = burst->senders; s < burst->senders + burst->sender_count; s++)
		if (s->connected)
			append(burst, s->member, "endpoints",
			       json_pack("{si}", "endpoint", s->endpoint));
	if (!call_members(burst, "reach"))
		return false;
	for (struct sender *s = burst->senders; s < burst->senders + burst->sender_count; s++)
		s->connected &= mori_json_int(reply_for(burst, s->member, "endpoints", s->endpoint),
					      "arrived", 0) > 0;
	return true;
}

static bool count(struct burst *burst)
{
	burst->requests[burst->target_member] = json_object();
	for (struct sender *s = burst->senders; s < burst->senders + burst->sender_count; s++)
		if (!burst->requests[s->member])
			burst->requests[s->member] = json_object();
	return call_members(burst, "count");
}

static bool send_all(struct burst *burst, json_t *result)
{
	double seconds =
		burst->group->mesh->ports[burst->target].software ? SOFTWARE_SECONDS : SECONDS;
	int senders = 0, broken = 0;
	double bytes = 0;

	for (struct sender *s = burst->senders; s < burst->senders + burst->sender_count; s++) {
		if (!s->connected)
			continue;
		append(burst, s->member, "endpoints", json_pack("{si}", "endpoint", s->endpoint));
		mori_json_set_real(burst->requests[s->member], "seconds", seconds);
	}
	if (!call_members(burst, "stream"))
		return false;
	for (int m = 0; m < burst->group->size; m++) {
		mori_each(stream, mori_json(burst->replies[m], "endpoints")) {
			senders++;
			broken += !!mori_json_text(stream, "error", NULL);
			bytes += mori_json_real(stream, "bytes", 0);
		}
	}
	if (!burst->group->mesh->ports[burst->target].software)
		poll(NULL, 0, SETTLE_MS);
	mori_json_set_int(result, "senders", senders);
	mori_json_set_int(result, "broken", broken);
	mori_json_set_real(result, "bytes", bytes);
	return true;
}

static void record_counts(const struct burst *burst, json_t *result)
{
	const struct mori_mesh *mesh = burst->group->mesh;
	json_t *sent = mori_json_add_object(result, "at_senders");

	mori_counts_add(mori_json_add_object(result, "at_target"),
			reply_for(burst, burst->target_member, "ports",
				  mori_port_number(mesh, burst->target)));
	for (const struct sender *s = burst->senders; s < burst->senders + burst->sender_count; s++)
		mori_counts_add(sent, reply_for(burst, s->member, "ports",
						mori_port_number(mesh, s->port)));
}

static void flood(const struct group *group, int member, int target)
{
	struct burst burst = { group, target, member };
	json_t *node =
		mori_run_node(group->survey->run, group->mesh->agents[group->agents[member]].node);
	MORI_AUTO_JSON json_t *result = json_pack(
		"{si}", "priority", mori_class_for_probes(group->survey->run, node).service_level);

	mori_progress("Incast: %s %s", mori_fact_text(node, NODE_NAME, "?"),
		      group->mesh->ports[target].name);
	choose_senders(&burst);
	if (connect_senders(&burst) && drop_pathless(&burst) && count(&burst) &&
	    send_all(&burst, result) && count(&burst)) {
		record_counts(&burst, result);
		group->mesh->ports[target].incast = json_incref(result);
	}
	for (int m = 0; m < group->size; m++)
		json_decref(burst.replies[m]);
}

static void flood_group(void *everyone, int index)
{
	struct group group = *(const struct group *)everyone;
	int left = group.size - index * GROUP_NODES;

	group.agents += (size_t)index * GROUP_NODES;
	group.size = left < 2 * GROUP_NODES ? left : GROUP_NODES;
	for (int m = 0; m < group.size; m++) {
		const struct mori_mesh_agent *agent = &group.mesh->agents[group.agents[m]];

		for (int port = agent->first_port; port < agent->first_port + agent->port_count;
		     port++)
			if (!group.mesh->ports[port].error)
				flood(&group, m, port);
	}
}

void mori_survey_incast(struct mori_survey *survey)
{
	const struct mori_mesh *mesh = &survey->run->mesh;
	MORI_AUTO_FREE int *agents = mori_alloc(mesh->agent_count, sizeof(*agents));
	struct group everyone = { survey, mesh, mori_fabric_read(mesh).design == MORI_SHAPE_FULL,
				  agents };

	for (int agent = 0; agent < mesh->agent_count; agent++)
		if (!survey->members[agent].peer->error && !mesh->agents[agent].untimed &&
		    mesh->agents[agent].port_count)
			agents[everyone.size++] = agent;
	if (everyone.size > 1)
		mori_parallel(MAX(everyone.size / GROUP_NODES, 1), mesh->agent_count, flood_group,
			      &everyone);
}
