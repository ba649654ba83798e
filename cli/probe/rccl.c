/* RCCL's collectives on each pair of nodes, in the environment that a job would have. */
#include <unistd.h>

#include "cli/analysis/class.h"
#include "cli/probe/teams.h"
#include "cli/util/progress.h"
#include "runtime/base/clock.h"

/* Once a rank has ended, the others on its node have only their own results left to send. */
#define GRACE_SECONDS 15
#define SEND_SECONDS 10
#define NETWORK_LINE "NCCL INFO Using network "
#define WARNING_LINE "NCCL WARN "

/* The node's own variables outrank those here, which outrank the report's exports. */
static json_t *make_environment(const struct mori_team *team, int member)
{
	json_t *env = json_deep_copy(team->context);

	json_object_update(env, mori_fact(mori_team_node(team, member), NODE_ENV));
	return env;
}

/* NCCL_HOSTID tells hosts apart, so one value must not reach them all. */
static void add_own_variables(json_t *env)
{
	for (char **entry = environ; *entry; entry++) {
		MORI_AUTO_FREE char *name = mori_format("%.*s", (int)strcspn(*entry, "="), *entry);

		if ((mori_starts_with(name, "NCCL_") || mori_starts_with(name, "RCCL_") ||
		     mori_list_has(MORI_RCCL_HSA_VARIABLES, name)) &&
		    !mori_same(name, "NCCL_HOSTID"))
			mori_json_set_text(env, name, getenv(name));
	}
}

/* The library tells which network it chose only in its log. */
static bool keep_line(json_t *rank, const char *line)
{
	const char *network = strstr(line, NETWORK_LINE), *warning = strstr(line, WARNING_LINE);

	if (network)
		mori_json_set_format(rank, "network", "%.64s", network + strlen(NETWORK_LINE));
	if (warning)
		mori_json_set_format(rank, "warning", "%.300s", warning + strlen(WARNING_LINE));
	return !strstr(line, "NCCL INFO");
}

/* A rank would wait for ever for one that cannot come, so they get the id only if all can. */
static void release_when_ready(struct mori_workers *workers, json_t *const *ranks)
{
	json_t *first = json_array_get(ranks[0], 0);
	MORI_AUTO_JSON json_t *message = json_object();
	bool ready = true;

	if (mori_json(first, "released"))
		return;
	for (int node = 0; node < workers->count; node++) {
		mori_each(rank, ranks[node]) {
			bool gone = mori_json(rank, "ended") || !workers->nodes[node].running;

			if (!gone && !mori_json(rank, "open"))
				return;
			ready &= !gone && mori_json(rank, "open.version");
		}
	}
	mori_json_set_text(message, "id", ready ? mori_json_text(first, "open.id", NULL) : NULL);
	json_object_del(mori_json(first, "open"), "id");
	mori_json_set_bool(first, "released", true);
	for (int node = 0; node < workers->count; node++)
		mori_workers_send(&workers->nodes[node], json_incref(message),
				  mori_deadline_in(SEND_SECONDS));
}

static void run_team(const struct mori_team *team)
{
	static const struct mori_rank_job job = { MORI_WORKLOAD_RCCL, NODE_RCCL,
						  GRACE_SECONDS,      .needs_gpus = true,
						  make_environment,   keep_line,
						  release_when_ready };

	mori_team_run_ranks(team, &job);
}

void mori_survey_rccl(struct mori_survey *survey)
{
	MORI_AUTO_JSON json_t *env = json_object();

	mori_progress("Running RCCL");
	mori_class_exports(survey->run, env);
	add_own_variables(env);
	mori_teams_run(survey,
		       &(struct mori_teamwork){ run_team, env, RCCL_SKIPPED, .needs_paths = true });
}
