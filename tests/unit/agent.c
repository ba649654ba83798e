/* What an agent refuses to a coordinator that has only a token. */
#include <unistd.h>

#include "cli/probe/prober.h"
#include "runtime/base/clock.h"
#include "tests/unit/unit.h"

struct served {
	int fd;
	enum mori_agent_kind kind;
};

static void *serve(void *argument)
{
	const struct served *served = argument;

	mori_agent_serve(served->fd, served->fd, served->kind, &mori_probe_service);
	close(served->fd);
	return NULL;
}

/* Takes @request. Returns new text: why the agent refused it, or "" if it did not. */
static char *refusal_of(enum mori_agent_kind kind, const char *operation, json_t *request)
{
	struct mori_channel channel;
	struct served served = { mori_channel_open_pair(&channel), kind };
	struct mori_peer *peer;
	pthread_t thread;
	char *refusal;

	assert_int_equal(pthread_create(&thread, NULL, serve, &served), 0);
	peer = mori_peer_adopt("node", channel.in, mori_deadline_in(60));
	json_decref(mori_peer_call(peer, operation, request));
	refusal = mori_format("%s", peer->error ?: "");
	mori_peer_close(peer);
	pthread_join(thread, NULL);
	return refusal;
}

static json_t *with_absent_root(void)
{
	return json_pack("{ssss}", "action", "look", "root", "/dev/null/absent");
}

TEST(a_token_neither_changes_a_node_nor_names_a_folder)
{
	static const enum mori_agent_kind kinds[] = { MORI_AGENT_LISTENER, MORI_AGENT_RANK };

	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		MORI_AUTO_FREE char *setup = refusal_of(kinds[i], "setup", with_absent_root());
		MORI_AUTO_FREE char *facts = refusal_of(kinds[i], "facts", with_absent_root());

		assert_contains(setup, "a token is not enough to change this node");
		assert_contains(facts, "a token is not enough to name a folder");
	}
}

TEST(a_login_may_name_a_folder)
{
	MORI_AUTO_FREE char *refusal = refusal_of(MORI_AGENT_LOGIN, "facts", with_absent_root());

	assert_string_equal(refusal, "");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_token_neither_changes_a_node_nor_names_a_folder),
		cmocka_unit_test(a_login_may_name_a_folder),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
