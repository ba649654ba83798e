/* One run of `mori setup` across nodes, on the coordinator. serve.c is each node's end. */
#ifndef MORI_SETUP_FLEET_H
#define MORI_SETUP_FLEET_H

#include "cli/remote/targets.h"
#include "cli/setup/setup.h"

struct mori_fleet_node {
	const char *name;
	struct mori_peer *peer;
	json_t *out;	 /* its element of "nodes" in --json */
	json_t *look;	 /* its reply to "look" */
	json_t *class;	 /* from mori_fleet_describe_class(); or NULL */
	json_t *profile; /* the coordinator's with the fleet's class added; or NULL */
	json_t *facts;	 /* after its change; or NULL */
	int status;
	bool is_coordinator, has_other_profile;
};

#define MORI_RUN_ID_SIZE 32

struct mori_fleet {
	struct mori_setup *setup; /* the options, the profile, and what --json prints */
	const struct mori_targets *targets;
	bool undo;
	const char *run; /* the id of this run, or of the one to undo; or NULL */
	int at_once;

	struct mori_reach reach;
	struct mori_fleet_node *nodes, *end;
	int count;
	char attempt[MORI_RUN_ID_SIZE]; /* new for each command; without --undo, the run's id */
	long time;
	bool leaves_out_coordinator; /* although that has GPUs and fabric NICs */
	bool ready;		     /* every node has a plan that it would carry out */
	bool finished;		     /* and has carried it out */
};

static inline bool mori_fleet_node_is(const struct mori_fleet_node *node, const char *results)
{
	return mori_list_has(results, mori_json_text(node->out, "result", "unknown"));
}

/* In this order. The first two return an exit status. */

/** mori_fleet_plan() - reach the nodes, and get a plan for one class from each; changes nothing */
int mori_fleet_plan(struct mori_fleet *fleet);
/** mori_fleet_change() - carry out the plans, until one node fails */
int mori_fleet_change(struct mori_fleet *fleet);
/** mori_fleet_end() - close the connections, and complete what --json prints */
void mori_fleet_end(struct mori_fleet *fleet);
/** mori_fleet_final_run() - start @run with the nodes as a finished run has left them */
void mori_fleet_final_run(const struct mori_fleet *fleet, struct mori_run *run);
void mori_fleet_free(struct mori_fleet *fleet);

/** mori_fleet_names() - new array: the nodes whose result is in the list @results */
json_t *mori_fleet_names(const struct mori_fleet *fleet, const char *results);

/* fleet_request.c */

/**
 * mori_fleet_ask() - send @node a request of serve.c
 * Return: the reply as new JSON; or NULL, with the reason among the node's errors.
 */
json_t *mori_fleet_ask(const struct mori_fleet *fleet, struct mori_fleet_node *node,
		       const char *action);
/** mori_fleet_take_reply() - make @reply's status, result, steps and remarks the node's */
void mori_fleet_take_reply(struct mori_fleet_node *node, const json_t *reply);
/** mori_fleet_change_seconds() - the longest that one node's change may take */
double mori_fleet_change_seconds(const struct mori_fleet *fleet);

/** mori_fleet_fail() - add an error to @node, and raise its status; a @result of NULL stays */
void mori_fleet_fail(struct mori_fleet_node *node, int status, const char *result,
		     const char *format, ...) MORI_PRINTF(4, 5);
/** mori_fleet_remark() - add a remark of the @kind "note" or "gap" to @node */
void mori_fleet_remark(struct mori_fleet_node *node, const char *kind, const char *format, ...)
	MORI_PRINTF(3, 4);

/* fleet_class.c */

/** mori_fleet_describe_class() - new JSON: the class that a node, once read, would choose alone */
json_t *mori_fleet_describe_class(const struct mori_setup *setup);

/**
 * mori_fleet_choose_class() - give a profile to each node that would not choose the fleet's class
 * @own: the coordinator, whose class is taken if no node has one; or NULL
 * Return: false after a printed failure.
 */
bool mori_fleet_choose_class(struct mori_fleet *fleet, struct mori_setup *own);

/** mori_fleet_has_one_class() - whether the nodes' plans agree; false after a printed failure */
bool mori_fleet_has_one_class(const struct mori_fleet *fleet);

/* fleet_undo.c */

/** mori_fleet_choose_run() - set @fleet->run, and skip the nodes that have no change of it */
bool mori_fleet_choose_run(struct mori_fleet *fleet);

/** mori_fleet_undo_command() - new text: what undoes the run on the nodes @names */
char *mori_fleet_undo_command(const struct mori_fleet *fleet, json_t *names);

#endif
