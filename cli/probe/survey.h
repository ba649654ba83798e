/* Measuring a fabric: the schedule (survey.c), and one pair test (pair_test.c). */
#ifndef MORI_PROBE_SURVEY_H
#define MORI_PROBE_SURVEY_H

#include "cli/model/run.h"
#include "cli/remote/peer.h"

/* The connection to an agent of the mesh. */
struct mori_member {
	struct mori_peer *peer;
	int node;
	char *address; /* where others reach its control ports */
	char *unable;  /* why its engine could not run, or NULL */
};

struct mori_survey {
	struct mori_run *run;
	const struct mori_engine *engine;
	struct mori_member *members; /* one for each agent */
	bool full;		     /* test every pair of agents */
	pthread_mutex_t lock;	     /* over the mesh's probes */
};

/* Two ports, and the probe in each direction. Latency has only the outward one. */
struct mori_pair {
	struct mori_probe out, back;
};

/* A running pair test. Its agents are in no other test at the time. */
struct mori_session {
	struct mori_survey *survey;
	struct mori_mesh *mesh;
	int agents[2]; /* the same one twice for a node's own NICs */
	struct mori_member *members[2];
};

/*
 * What sends the probes. A pair's outward probe starts on the session's first agent. Results from
 * while a peer is lost are no evidence about the NICs, and are dropped.
 */
struct mori_engine {
	/* Tries @pairs, which are of one memory, at the same time. */
	void (*reach)(struct mori_session *session, struct mori_pair **pairs, int count);
	/* Times @pair alone, for about @seconds each way, and keeps the better figures. */
	void (*time)(struct mori_session *session, struct mori_pair *pair, double seconds);
	/* Called before and after the timed probes; may be NULL. */
	void (*count)(struct mori_session *session, bool after);
};

extern const struct mori_engine mori_native_engine, mori_perftest_engine;

/** mori_survey_run() - fill the run's mesh, whose agents and ports are there, with probes */
void mori_survey_run(struct mori_survey *survey);

/** mori_survey_incast() - send from many NICs to one, and note the counters at each port */
void mori_survey_incast(struct mori_survey *survey);

/** mori_survey_soak() - load all rails and GPUs for @seconds or until Ctrl-C; gives NODE_SOAK */
void mori_survey_soak(struct mori_survey *survey, double seconds);

/* These end the probes, and give each node the fact NODE_GPU_SPEED, NODE_EXERCISE or NODE_RCCL. */
void mori_survey_gpus(struct mori_survey *survey);
void mori_survey_selftest(struct mori_survey *survey);
void mori_survey_rccl(struct mori_survey *survey);

/** mori_session_run() - run the pair test of agents @a and @b, and add its probes to the mesh */
void mori_session_run(struct mori_survey *survey, int a, int b);

/**
 * mori_rails_choose() - mark the pairs that are rails, by what is reachable and never by name
 * @pairs: @rows times @columns, by row
 *
 * Every port that reaches anything is in a rail that works. Ports that reach nothing are paired
 * with each other, as the rails that should be there.
 */
void mori_rails_choose(const struct mori_mesh *mesh, struct mori_pair *pairs, int rows,
		       int columns);

/* For engines. */
void mori_session_count(struct mori_session *session, bool after);
void mori_counts_add(json_t *totals, json_t *counts);
void mori_probe_settle(struct mori_probe *probe, enum mori_outcome outcome, const char *detail);
void mori_probe_offer_figure(struct mori_probe *probe, double figure);

static inline bool mori_session_is_lost(const struct mori_session *session)
{
	return session->members[0]->peer->error || session->members[1]->peer->error;
}

#endif
