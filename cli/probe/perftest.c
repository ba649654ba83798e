/* The engine that probes with ib_write_bw and ib_write_lat, for a second opinion. */
#include "cli/probe/prober.h"
#include "cli/probe/survey.h"

/* More perftests at once fail on paths that are good. */
#define AT_ONCE 8
#define SMALL_BYTES 256
#define LARGE_BYTES 16384
#define FEWEST_ITERATIONS 5

struct test {
	long size, iterations, qps;
};

static json_t *describe(const struct mori_session *session, const struct mori_probe *probe,
			int port, const struct test *test, const char *server)
{
	return json_pack("{sisbsbsbsIsIsI}", "port", mori_port_number(session->mesh, port), "ipv6",
			 !!strchr(server, ':'), "latency", probe->kind == MORI_LATENCY, "gpu",
			 probe->gpu, "size", (json_int_t)test->size, "iterations",
			 (json_int_t)test->iterations, "qps", (json_int_t)test->qps);
}

/* Most builds of perftest cannot use GPU memory, which leaves only that pass unknown. */
static void note_unable(struct mori_session *session, int member, int port, bool gpu,
			const json_t *result)
{
	const char *why = mori_json_text(result, "unable", NULL);
	struct mori_port *own = &session->mesh->ports[port];

	if (why && gpu) {
		json_object_del(own->gpu, "method");
		mori_json_set_format(own->gpu, "unknown", "perftest cannot use GPU memory: %s",
				     why);
	} else if (why && !session->members[member]->unable) {
		session->members[member]->unable = mori_format("%s", why);
	}
}

/* Runs @probes at once, from member @direction. Returns a new array of results. */
static json_t *run(struct mori_session *session, int direction, struct mori_probe **probes,
		   int count, const struct test *test)
{
	struct mori_member *client = session->members[direction],
			   *server = session->members[!direction];
	const char *address = client == server ? "127.0.0.1" : server->address;
	json_t *tests = json_array(), *results;
	MORI_AUTO_JSON json_t *served = NULL, *ran = NULL;

	for (int i = 0; i < count; i++)
		json_array_append_new(tests,
				      describe(session, probes[i], probes[i]->to, test, address));
	served = mori_peer_call(server->peer, "perftest-serve", json_pack("{so}", "tests", tests));
	tests = json_array();
	for (int i = 0; i < count; i++) {
		json_t *one = describe(session, probes[i], probes[i]->from, test, address);
		json_t *listening = json_array_get(mori_json(served, "tests"), i);

		note_unable(session, !direction, probes[i]->to, probes[i]->gpu, listening);
		mori_json_set_int(one, "socket", mori_json_int(listening, "socket", 0));
		json_array_append_new(tests, one);
	}
	ran = mori_peer_call(client->peer, "perftest-run",
			     json_pack("{soss}", "tests", tests, "server", address));
	/* An empty request stops the servers, and shows whether their node is still there. */
	json_decref(mori_peer_call(server->peer, "perftest-serve", NULL));
	results = mori_session_is_lost(session) ? NULL : json_incref(mori_json(ran, "tests"));
	for (int i = 0; i < count; i++)
		note_unable(session, direction, probes[i]->from, probes[i]->gpu,
			    json_array_get(results, i));
	return results;
}

static void reach_batch(struct mori_session *session, int direction, struct mori_probe **probes,
			int count)
{
	json_t *results = run(session, direction, probes, count,
			      &(struct test){ LARGE_BYTES, FEWEST_ITERATIONS, 1 });
	int failed = 0;

	for (int i = 0; i < count; i++) {
		json_t *result = json_array_get(results, i);

		if (mori_json(result, "figure"))
			mori_probe_settle(probes[i], MORI_ARRIVED, NULL);
		if (!mori_json(result, "error"))
			continue;
		mori_probe_settle(probes[i], MORI_NO_PATH, mori_json_text(result, "error", NULL));
		probes[failed++] = probes[i];
	}
	json_decref(results);
	if (!failed)
		return;
	results = run(session, direction, probes, failed,
		      &(struct test){ SMALL_BYTES, FEWEST_ITERATIONS, 1 });
	for (int i = 0; i < failed; i++) {
		if (!mori_json(json_array_get(results, i), "figure"))
			continue;
		probes[i]->outcome = MORI_SIZE_LIMIT;
		probes[i]->largest_size = SMALL_BYTES;
	}
	json_decref(results);
}

static bool is_able(const struct mori_session *session)
{
	return !session->members[0]->unable && !session->members[1]->unable;
}

static void reach(struct mori_session *session, struct mori_pair **pairs, int count)
{
	for (int first = 0; first < count; first += AT_ONCE) {
		for (int direction = 0; direction < 2 && is_able(session); direction++) {
			struct mori_probe *probes[AT_ONCE];
			int size = MIN(count - first, AT_ONCE);

			for (int i = 0; i < size; i++)
				probes[i] = direction ? &pairs[first + i]->back
						      : &pairs[first + i]->out;
			reach_batch(session, direction, probes, size);
		}
	}
}

static void time_pair(struct mori_session *session, struct mori_pair *pair,
		      double seconds MORI_UNUSED)
{
	bool software = session->mesh->ports[pair->out.from].software;
	bool latency = pair->out.kind == MORI_LATENCY;
	struct test bandwidth = { MORI_MESSAGE_BYTES, software ? 16 : 5000, MORI_PROBE_QPS };
	struct test pings = { 2, software ? 100 : 1000 };

	for (int direction = 0; direction < (latency ? 1 : 2) && is_able(session); direction++) {
		struct mori_probe *probe = direction ? &pair->back : &pair->out;
		MORI_AUTO_JSON json_t *results =
			run(session, direction, &probe, 1, latency ? &pings : &bandwidth);
		json_t *result = json_array_get(results, 0);

		if (mori_json(result, "error"))
			mori_probe_settle(probe, MORI_BROKE, mori_json_text(result, "error", NULL));
		else
			mori_probe_offer_figure(probe, mori_json_real(result, "figure", 0));
	}
}

const struct mori_engine mori_perftest_engine = { reach, time_pair, mori_session_count };
