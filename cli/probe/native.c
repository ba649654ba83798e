/* The engine that probes with the runtime's own transport, and compares what arrives. */
#include <stdlib.h>

#include "cli/probe/prober.h"
#include "cli/probe/survey.h"

/* A batch of pairs, connected. Way 0 is out and way 1 is back; each starts at its own agent. */
struct links {
	struct mori_session *session;
	struct mori_pair **pairs;
	int count;
	bool one_agent;	   /* it holds both ends: first all of way 0's, then way 1's */
	const char **down; /* for each pair, why it is not connected; or NULL */
	json_t *kept;	   /* the answers that those point into */
};

static struct mori_probe *probe_of(const struct links *links, int pair, int way)
{
	return way ? &links->pairs[pair]->back : &links->pairs[pair]->out;
}

static int end_number(const struct links *links, int pair, int way)
{
	return pair + (links->one_agent && way ? links->count : 0);
}

static json_t *end_result(const struct links *links, json_t *const answers[2], int pair, int way)
{
	return json_array_get(mori_json(answers[way], "ends"), end_number(links, pair, way));
}

static json_t *keep(struct links *links, json_t *answer)
{
	json_array_append_new(links->kept, answer);
	return answer;
}

/* Both agents work at once. Takes @lists, of which a single agent gets both as one. */
static void call_both(struct links *links, const char *operation, const json_t *common,
		      const char *key, json_t *lists[2], json_t *answers[2])
{
	int agents = links->one_agent ? 1 : 2;

	if (links->one_agent)
		json_array_extend(lists[0], lists[1]);
	for (int way = 0; way < agents; way++) {
		json_t *request = common ? json_deep_copy(common) : json_object();

		json_object_set(request, key, lists[way]);
		mori_peer_request(links->session->members[way]->peer, operation, request);
	}
	for (int way = 0; way < 2; way++) {
		answers[way] =
			way < agents
				? keep(links, mori_peer_reply(links->session->members[way]->peer))
				: answers[0];
		json_decref(lists[way]);
		lists[way] = NULL;
	}
}

static void add_to(json_t **list, json_t *item)
{
	if (!*list)
		*list = json_array();
	json_array_append_new(*list, item);
}

/* A port that cannot make a queue pair is at fault by itself, whatever the path is like. */
static void retire_port(struct links *links, int pair, int way, const char *error)
{
	struct mori_port *port = &links->session->mesh->ports[probe_of(links, pair, way)->from];

	if (error && !port->error)
		port->error = mori_format("%s", error);
}

static struct links connect_pairs(struct mori_session *session, struct mori_pair **pairs, int count,
				  int queues)
{
	struct links links = { session,
			       pairs,
			       count,
			       session->sides[0] == session->sides[1],
			       mori_alloc(count, sizeof(const char *)),
			       json_array() };
	json_t *common =
		keep(&links, json_pack("{sisb}", "queues", queues, "gpu", pairs[0]->out.gpu));
	json_t *lists[2] = { 0 }, *ends[2], *connected[2];

	for (int way = 0; way < 2; way++)
		for (int i = 0; i < count; i++)
			add_to(&lists[way],
			       json_pack("{si}", "port",
					 mori_port_number(session->mesh,
							  probe_of(&links, i, way)->from)));
	call_both(&links, "prepare", common, "ends", lists, ends);
	for (int way = 0; way < 2; way++) {
		for (int i = 0; i < count; i++) {
			json_t *remote = end_result(&links, ends, i, !way);

			retire_port(&links, i, !way, mori_json_text(remote, "error", NULL));
			add_to(&lists[way], remote ? json_incref(remote) : json_null());
		}
	}
	call_both(&links, "connect", NULL, "remotes", lists, connected);
	for (int way = 0; way < 2; way++)
		for (int i = 0; i < count; i++)
			links.down[i] = mori_json_text(end_result(&links, connected, i, way),
						       "error", links.down[i]);
	return links;
}

static void release(struct links *links)
{
	json_decref(links->kept);
	free(links->down);
}

static bool says_something(const struct links *links, int pair)
{
	const struct mori_port *ports = links->session->mesh->ports;

	return !mori_session_is_lost(links->session) &&
	       !ports[links->pairs[pair]->out.from].error &&
	       !ports[links->pairs[pair]->out.to].error;
}

static long sizes_arrived(const json_t *touched)
{
	return MIN(MAX(mori_json_int(touched, "arrived", 0), 0), MORI_TOUCH_SIZES);
}

static void settle_touch(struct mori_probe *probe, const json_t *touched, const json_t *verified)
{
	long sizes = sizes_arrived(touched);
	const char *error = mori_json_text(touched, "error", NULL);

	probe->largest_size = sizes && sizes < MORI_TOUCH_SIZES ? mori_touch_sizes[sizes - 1] : 0;
	if (mori_json_text(verified, "wrong", NULL))
		mori_probe_settle(probe, MORI_CORRUPT, mori_json_text(verified, "wrong", NULL));
	else if (sizes == MORI_TOUCH_SIZES)
		mori_probe_settle(probe, verified ? MORI_ARRIVED : MORI_NOT_RUN, NULL);
	else
		mori_probe_settle(probe, sizes ? MORI_SIZE_LIMIT : MORI_NO_PATH, error);
}

static void reach(struct mori_session *session, struct mori_pair **pairs, int count)
{
	struct links links = connect_pairs(session, pairs, count, 1);
	json_t *lists[2] = { json_array(), json_array() }, *touched[2], *verified[2];

	for (int way = 0; way < 2; way++)
		for (int i = 0; i < count; i++)
			if (!links.down[i])
				add_to(&lists[way],
				       json_pack("{si}", "end", end_number(&links, i, way)));
	call_both(&links, "touch", NULL, "ends", lists, touched);
	for (int way = 0; way < 2; way++) {
		for (int i = 0; i < count; i++) {
			int bytes = 0;

			for (long size = sizes_arrived(end_result(&links, touched, i, !way));
			     size--;)
				bytes += mori_touch_sizes[size];
			add_to(&lists[way], json_pack("{sisi}", "end", end_number(&links, i, way),
						      "bytes", bytes));
		}
	}
	call_both(&links, "verify", NULL, "ends", lists, verified);
	for (int way = 0; way < 2; way++) {
		for (int i = 0; i < count; i++) {
			if (!says_something(&links, i))
				continue;
			if (links.down[i])
				mori_probe_settle(probe_of(&links, i, way), MORI_NO_PATH,
						  links.down[i]);
			else
				settle_touch(probe_of(&links, i, way),
					     end_result(&links, touched, i, way),
					     end_result(&links, verified, i, !way));
		}
	}
	release(&links);
}

static json_t *call(struct links *links, int way, const char *operation, json_t *request)
{
	return keep(links, mori_peer_call(links->session->members[way]->peer, operation, request));
}

static json_t *first_end(const json_t *answer)
{
	return json_array_get(mori_json(answer, "ends"), 0);
}

/* The receiver is always asked afterwards: if it has died, the NICs are not to blame. */
static bool settle_timing(struct links *links, int way, const json_t *result, const char *unit)
{
	struct mori_probe *probe = probe_of(links, 0, way);
	const char *error = mori_json_text(result, "error", links->down[0]);
	json_t *verified = first_end(
		call(links, !way, "verify",
		     json_pack("{s[{sisI}]}", "ends", "end", end_number(links, 0, !way), "bytes",
			       (json_int_t)(error ? 0 : mori_json_int(result, "bytes", 0)))));

	if (!says_something(links, 0) || !verified)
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
	struct links links = connect_pairs(session, &pair, 1, latency ? 1 : MORI_PROBE_QUEUES);

	if (links.down[0]) {
		settle_timing(&links, 0, NULL, "");
	} else if (latency) {
		call(&links, 1, "echo", json_pack("{si}", "end", 0));
		settle_timing(
			&links, 0,
			call(&links, 0, "ping", json_pack("{sisf}", "end", 0, "seconds", seconds)),
			"usec");
	} else {
		for (int way = 0, well = true; way < 2 && well; way++) {
			json_t *request = json_pack("{s[{si}]sf}", "ends", "end",
						    end_number(&links, 0, way), "seconds", seconds);

			well = settle_timing(&links, way,
					     first_end(call(&links, way, "stream", request)),
					     "gbps");
		}
	}
	release(&links);
}

const struct mori_engine mori_native_engine = { reach, time_pair, mori_session_count };
