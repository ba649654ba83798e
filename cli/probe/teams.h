/* Work that a check gives to its nodes in pairs, or to each alone, and jobs of ranks on them. */
#ifndef MORI_PROBE_TEAMS_H
#define MORI_PROBE_TEAMS_H

#include "cli/probe/survey.h"
#include "cli/remote/workers.h"

/* An odd node out joins the last pair. */
#define MORI_MAX_TEAM 3

struct mori_team {
	struct mori_survey *survey;
	const int *agents;
	int count;
	void *context;
};

struct mori_teamwork {
	void (*run)(const struct mori_team *team);
	void *context;
	enum mori_fact skipped; /* receives the reason on a node that is left out */
	bool alone;		/* each node is a team */
	bool needs_paths;	/* a node whose NICs or paths have failed is left out */
};

/** mori_teams_run() - run all teams at once; nodes that are lost or in use are left out */
void mori_teams_run(struct mori_survey *survey, const struct mori_teamwork *work);

static inline struct mori_peer *mori_team_peer(const struct mori_team *team, int member)
{
	return team->survey->members[team->agents[member]].peer;
}

static inline json_t *mori_team_node(const struct mori_team *team, int member)
{
	return mori_run_node(team->survey->run, team->survey->members[team->agents[member]].node);
}

/* A job with a worker for each GPU. Workers report each step as an event "step". */
struct mori_rank_job {
	enum mori_workload workload;
	enum mori_fact fact; /* of each node; it has the keys of NODE_EXERCISE */
	double grace;	     /* as in mori_workers_start() */
	bool needs_gpus;
	json_t *(*make_environment)(const struct mori_team *team, int member);
	/* Each may be NULL. @ranks has a list for each node, and @keep_line sees stderr's lines. */
	bool (*keep_line)(json_t *rank, const char *line);
	void (*after_event)(struct mori_workers *workers, json_t *const *ranks);
};

void mori_team_run_ranks(const struct mori_team *team, const struct mori_rank_job *job);

/** mori_team_close_ports() - free the NICs' and GPUs' memory for workers; probes are then over */
void mori_team_close_ports(const struct mori_team *team);

/** mori_describe_exit() - new text on a worker's event "exit", or NULL if it ended well */
char *mori_describe_exit(const json_t *event, const struct mori_text *log);

#endif
