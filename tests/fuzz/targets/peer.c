/*
 * The first line of an input is the role, and the others are what the far end says:
 * agent: the token, then requests. ssh: a login's output. check or perftest: answers, each for the
 * requests that have its "do", and taken in turn.
 */
#include <unistd.h>

#include "cli/probe/gather.h"
#include "cli/probe/prober.h"
#include "cli/remote/token.h"
#include "runtime/base/clock.h"
#include "tests/fuzz/fuzz.h"

#define MOST_PEERS 3

static struct fuzz_bytes script, unused;
static struct {
	int near, far;
} peers[MOST_PEERS];
static int peer_count;

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned int seed)
{
	return fuzz_mutate_json(data, size, room, seed);
}

/* In one thread, so that an input always takes the same way. */
WRAP(mori_parallel, void, int count, int width MORI_UNUSED, void (*work)(void *context, int index),
     void *context)
{
	for (int i = 0; i < count; i++)
		work(context, i);
}

/* The fuzzer keeps its own signals. */
WRAP(mori_interrupt_catch, void, void)
{
}

WRAP(mori_node_collect, json_t *, const struct mori_node_options *options MORI_UNUSED)
{
	return json_pack("{s[]}", "nics");
}

WRAP(mori_peer_open, struct mori_peer *, const char *name, const struct mori_reach *reach)
{
	char *banner = mori_format(MORI_BANNER "%s\n", mori_build_id);
	int near = mori_socket_dial(NULL, NULL);

	peers[peer_count].near = near;
	peers[peer_count].far = fuzz_dialled();
	fuzz_send(peers[peer_count++].far,
		  (struct fuzz_bytes){ (const uint8_t *)banner, strlen(banner) });
	free(banner);
	return mori_peer_adopt(name ? name : "here", near, reach->deadline);
}

static void answer(int far, const json_t *request)
{
	char *mark = mori_format("\"do\":\"%s\"", mori_json_text(request, "do", ""));
	struct fuzz_bytes line = { 0 };

	for (int ends = 0;
	     ends < 2 && !(line.size && memmem(line.at, line.size, mark, strlen(mark)));) {
		if (!unused.size) {
			unused = script;
			ends++;
		}
		line = fuzz_split(&unused, "\n");
	}
	fuzz_send(far, line);
	fuzz_send(far, (struct fuzz_bytes){ (const uint8_t *)"\n", 1 });
	/* Events are followed by further lines, up to the reply. */
	while (line.size && memmem(line.at, line.size, "\"event\"", strlen("\"event\""))) {
		line = fuzz_split(&unused, "\n");
		fuzz_send(far, line);
		fuzz_send(far, (struct fuzz_bytes){ (const uint8_t *)"\n", 1 });
	}
	free(mark);
}

WRAP(mori_channel_send, int, struct mori_channel *channel, const json_t *value, int64_t deadline)
{
	for (int i = 0; i < peer_count; i++) {
		if (peers[i].near == channel->out) {
			answer(peers[i].far, value);
			return 0;
		}
	}
	return real_mori_channel_send(channel, value, deadline);
}

WRAP(mori_peer_spawn, void, struct mori_peer *peer, const char *const *argv MORI_UNUSED,
     const struct mori_reach *reach MORI_UNUSED, bool as_invoker MORI_UNUSED)
{
	int login = fuzz_stream(script);

	peer->channel = mori_channel_open(login, login);
}

static void be_agent(void)
{
	struct fuzz_bytes requests = script, token = fuzz_split(&requests, "\n");
	char hello[MORI_TOKEN_HELLO_SIZE] = "";
	struct mori_token_listener listener;
	struct mori_text bytes = { 0 };
	int fd;

	memcpy(hello, token.at, MIN(token.size, sizeof(hello)));
	mori_text_append(&bytes, hello, sizeof(hello));
	mori_text_append(&bytes, requests.at, requests.size);
	fuzz_expect_call((struct fuzz_bytes){ (const uint8_t *)bytes.data, bytes.length });
	mori_text_free(&bytes);
	REQUIRE(!mori_token_listen(&listener, &(struct mori_endpoint){ 0 }, "token", 1));
	fd = mori_token_accept(&listener, mori_deadline_in(1));
	mori_listener_close(&listener.listener);
	GOAL(fd >= 0);
	if (fd < 0)
		return;
	REQUIRE(mori_same(hello, "token"));
	mori_agent_serve(fd, fd, MORI_AGENT_THREAD, &mori_probe_service);
	close(fd);
}

static void log_in(void)
{
	struct mori_reach reach = { .deadline = mori_deadline_in(300) };
	struct mori_peer *peer = real_mori_peer_open("node1", &reach);

	fuzz_require_printable(peer->error ? peer->error : "");
	mori_peer_close(peer);
}

static void check(const struct mori_engine *engine, int destinations)
{
	struct mori_gathering gathering = { (const char *[]){ "node1", "node2" }, NULL,
					    destinations, .reach.deadline = mori_deadline_in(300) };
	struct mori_run run;
	struct mori_survey survey = { &run, engine, .lock = PTHREAD_MUTEX_INITIALIZER };
	int count;

	mori_run_start(&run);
	mori_json_set_bool(mori_json(run.facts, "settings"), "incast", true);
	run.mesh.perftest = engine == &mori_perftest_engine;
	count = mori_gather_facts(&gathering, &survey);
	mori_gather_ports(&gathering, &survey, count);
	mori_survey_run(&survey);
	mori_survey_incast(&survey);
	mori_survey_soak(&survey, 3);
	mori_survey_selftest(&survey);
	mori_survey_gpus(&survey);
	mori_survey_rccl(&survey);
	mori_gather_end(&survey, count);
	GOAL(run.mesh.probe_count && run.mesh.probes[0].figure > 0);
	GOAL(mori_json(mori_run_node(&run, 0), "exercise.ranks"));
	GOAL(json_array_size(mori_fact(mori_run_node(&run, 0), SPEED_GPUS)));
	GOAL(json_array_size(mori_fact(mori_run_node(&run, 0), SOAK_DEVICES)) > 2);
	fuzz_report(&run);
	mori_run_free(&run);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_bytes role;

	script = (struct fuzz_bytes){ data, size };
	role = fuzz_split(&script, "\n");
	unused = script;
	peer_count = 0;
	fuzz_hurry();
	if (role.size && *role.at == 'a')
		be_agent();
	else if (role.size && *role.at == 's')
		log_in();
	else if (role.size)
		check(*role.at == 'p' ? &mori_perftest_engine : &mori_native_engine,
		      role.at[role.size - 1] == '3' ? 2 : 1);
	fuzz_hang_up();
	return 0;
}
