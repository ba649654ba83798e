/* The engine that probes with the runtime's own transport, and compares what arrives. */
#include "cli/probe/prober.h"
#include "cli/probe/survey.h"

/* A batch of connected pairs. Direction 0 is out and 1 is back; each starts at its own agent. */
struct connections {
	struct mori_session *session;
	struct mori_pair **pairs;
	int count;
	bool one_agent;	   /* it has all of direction 0's endpoints, then direction 1's */
	const char **down; /* for each pair, why it is not connected; or NULL */
	json_t *kept;	   /* the replies that down points into */
	json_t *lists[2];  /* for the next request to both agents */
};

static struct mori_probe *probe_of(const struct connections *connections, int pair, int direction)
{
	return direction ? &connections->pairs[pair]->back : &connections->pairs[pair]->out;
}

static int endpoint_number(const struct connections *connections, int pair, int direction)
{
	return pair + (connections->one_agent && direction ? connections->count : 0);
}

static json_t *endpoint_result(const struct connections *connections, json_t *const replies[2],
			       int pair, int direction)
{
	return json_array_get(mori_json(replies[direction], "endpoints"),
			      endpoint_number(connections, pair, direction));
}

static json_t *keep(struct connections *connections, json_t *reply)
{
	json_array_append_new(connections->kept, reply);
	return reply;
}

static json_t *call(struct connections *connections, int direction, const char *operation,
		    json_t *request)
{
	return keep(connections, mori_peer_call(connections->session->members[direction]->peer,
						operation, request));
}

/* Both agents work at once, each on its list, which is then emptied. A single agent gets both. */
static void call_both(struct connections *connections, const char *operation, const json_t *common,
		      const char *key, json_t *replies[2])
{
	struct mori_member *const *members = connections->session->members;
	json_t *const *lists = connections->lists;

	if (connections->one_agent)
		json_array_extend(lists[0], lists[1]);
	for (int direction = 0; direction < (connections->one_agent ? 1 : 2); direction++) {
		json_t *request = common ? json_deep_copy(common) : json_object();

		json_object_set(request, key, lists[direction]);
		mori_peer_request(members[direction]->peer, operation, request);
	}
	replies[0] = replies[1] = keep(connections, mori_peer_reply(members[0]->peer));
	if (!connections->one_agent)
		replies[1] = keep(connections, mori_peer_reply(members[1]->peer));
	json_array_clear(lists[0]);
	json_array_clear(lists[1]);
}

static void add_endpoint(struct connections *connections, int pair, int direction, int bytes)
{
	json_array_append_new(connections->lists[direction],
			      json_pack("{sisi}", "endpoint",
					endpoint_number(connections, pair, direction), "bytes",
					bytes));
}

/* A port that cannot make a QP is at fault by itself, whatever the path is like. */
static void retire_port(struct connections *connections, int pair, int direction, const char *error)
{
	struct mori_port *port =
		&connections->session->mesh->ports[probe_of(connections, pair, direction)->from];

	if (error && !port->error)
		port->error = mori_format("%s", error);
}

static struct connections connect_pairs(struct mori_session *session, struct mori_pair **pairs,
					int count, int qps)
{
	struct connections connections = { session,
					   pairs,
					   count,
					   session->agents[0] == session->agents[1],
					   mori_alloc(count, sizeof(const char *)),
					   json_array(),
					   { json_array(), json_array() } };
	MORI_AUTO_JSON json_t *common = json_pack("{sisb}", "qps", qps, "gpu", pairs[0]->out.gpu);
	json_t *endpoints[2], *connected[2];

	for (int i = 0; i < count; i++) {
		mori_json_set_int(mori_json_append_object(connections.lists[0]), "port",
				  mori_port_number(session->mesh, pairs[i]->out.from));
		mori_json_set_int(mori_json_append_object(connections.lists[1]), "port",
				  mori_port_number(session->mesh, pairs[i]->back.from));
	}
	call_both(&connections, "prepare", common, "endpoints", endpoints);
	for (int direction = 0; direction < 2; direction++) {
		for (int i = 0; i < count; i++) {
			json_t *remote = endpoint_result(&connections, endpoints, i, !direction);

			retire_port(&connections, i, !direction,
				    mori_json_text(remote, "error", NULL));
			json_array_append(connections.lists[direction],
					  remote ? remote : json_null());
		}
	}
	call_both(&connections, "connect", NULL, "remotes", connected);
	for (int direction = 0; direction < 2; direction++)
		for (int i = 0; i < count; i++)
			connections.down[i] = mori_json_text(
				endpoint_result(&connections, connected, i, direction), "error",
				connections.down[i]);
	return connections;
}

static void release(struct connections *connections)
{
	json_decref(connections->kept);
	json_decref(connections->lists[0]);
	json_decref(connections->lists[1]);
	free(connections->down);
}

static bool is_conclusive(const struct connections *connections, int pair)
{
	const struct mori_port *ports = connections->session->mesh->ports;

	return !mori_session_is_lost(connections->session) &&
	       !ports[connections->pairs[pair]->out.from].error &&
	       !ports[connections->pairs[pair]->out.to].error;
}

static long sizes_arrived(const json_t *reached)
{
	return MIN(MAX(mori_json_int(reached, "arrived", 0), 0), MORI_REACH_SIZES);
}

static void settle_reach(struct mori_probe *probe, const json_t *reached, const json_t *verified)
{
	long sizes = sizes_arrived(reached);
	const char *error = mori_json_text(reached, "error", NULL);

	probe->largest_size = sizes && sizes < MORI_REACH_SIZES ? mori_reach_sizes[sizes - 1] : 0;
	if (mori_json_text(verified, "wrong", NULL))
		mori_probe_settle(probe, MORI_CORRUPT, mori_json_text(verified, "wrong", NULL));
	else if (sizes == MORI_REACH_SIZES)
		mori_probe_settle(probe, verified ? MORI_ARRIVED : MORI_NOT_RUN, NULL);
	else
		mori_probe_settle(probe, sizes ? MORI_SIZE_LIMIT : MORI_NO_PATH, error);
}

static void reach(struct mori_session *session, struct mori_pair **pairs, int count)
{
	struct connections connections = connect_pairs(session, pairs, count, 1);
	json_t *reached[2], *verified[2];

	for (int direction = 0; direction < 2; direction++)
		for (int i = 0; i < count; i++)
			if (!connections.down[i])
				add_endpoint(&connections, i, direction, 0);
	call_both(&connections, "reach", NULL, "endpoints", reached);
	for (int direction = 0; direction < 2; direction++) {
		for (int i = 0; i < count; i++) {
			int bytes = 0;

			for (long size = sizes_arrived(
				     endpoint_result(&connections, reached, i, !direction));
			     size--;)
				bytes += mori_reach_sizes[size];
			add_endpoint(&connections, i, direction, bytes);
		}
	}
	call_both(&connections, "verify", NULL, "endpoints", verified);
	for (int direction = 0; direction < 2; direction++) {
		for (int i = 0; i < count; i++) {
			if (!is_conclusive(&connections, i))
				continue;
			if (connections.down[i])
				mori_probe_settle(probe_of(&connections, i, direction),
						  MORI_NO_PATH, connections.down[i]);
			else
				settle_reach(
					probe_of(&connections, i, direction),
					endpoint_result(&connections, reached, i, direction),
					endpoint_result(&connections, verified, i, !direction));
		}
	}
	release(&connections);
}

static json_t *first_endpoint(const json_t *reply)
{
	return json_array_get(mori_json(reply, "endpoints"), 0);
}

/* The receiver is always asked afterwards: if it has died, the NICs are not to blame. */
static bool settle_timing(struct connections *connections, int direction, const json_t *result,
			  const char *unit)
{
	struct mori_probe *probe = probe_of(connections, 0, direction);
	const char *error = mori_json_text(result, "error", connections->down[0]);
	json_t *verified = first_endpoint(
		call(connections, !direction, "verify",
		     json_pack("{s[{sisI}]}", "endpoints", "endpoint",
			       endpoint_number(connections, 0, !direction), "bytes",
			       (json_int_t)(error ? 0 : mori_json_int(result, "bytes", 0)))));

	if (!is_conclusive(connections, 0) || !verified)
		return false;
	if (error)
		mori_probe_settle(probe, MORI_BROKE, error);
	else if (mori_json_text(verified, "wrong", NULL))
		mori_probe_settle(probe, MORI_CORRUPT, mori_json_text(verified, "wrong", NULL));
	else
		mori_probe_offer_figure(probe, mori_json_real(result, unit, 0));
	return !error;
}

static void time_pair(struct mori_session *session, struct mori_pair *pair, double seconds)
{
	bool latency = pair->out.kind == MORI_LATENCY;
	struct connections connections =
		connect_pairs(session, &pair, 1, latency ? 1 : MORI_PROBE_QPS);

	if (connections.down[0]) {
		settle_timing(&connections, 0, NULL, "");
	} else if (latency) {
		call(&connections, 1, "echo", json_pack("{si}", "endpoint", 0));
		settle_timing(&connections, 0,
			      call(&connections, 0, "ping",
				   json_pack("{sisf}", "endpoint", 0, "seconds", seconds)),
			      "usec");
	} else {
		for (int direction = 0, ok = true; direction < 2 && ok; direction++) {
			json_t *request = json_pack("{s[{si}]sf}", "endpoints", "endpoint",
						    endpoint_number(&connections, 0, direction),
						    "seconds", seconds);

			ok = settle_timing(
				&connections, direction,
				first_endpoint(call(&connections, direction, "stream", request)),
				"gbps");
		}
	}
	release(&connections);
}

const struct mori_engine mori_native_engine = { reach, time_pair, mori_session_count };
