/* One run of `mori setup`, and its parts. docs/setup.md describes what it does. */
#ifndef MORI_SETUP_SETUP_H
#define MORI_SETUP_SETUP_H

#include "cli/analysis/class.h"
#include "cli/collect/vendors.h"
#include "cli/util/command.h"
#include "cli/util/jsonl.h"
#include "vendors/plan.h"

struct mori_desired;
struct mori_setup;

enum mori_setup_message {
	MORI_SETUP_INFO,
	MORI_SETUP_VERBATIM, /* a path or a file's text, with its own line ends */
	MORI_SETUP_PROGRESS,
	MORI_SETUP_WARNING,
	MORI_SETUP_ERROR,
};

/* Setup prints nothing itself, but a run takes minutes, so it reports as it goes. */
struct mori_setup_printer {
	void (*message)(const struct mori_setup *setup, enum mori_setup_message kind, char *text);
	void (*desired)(const struct mori_setup *setup, const struct mori_desired *desired);
	void (*plan)(const struct mori_setup *setup, const struct mori_plan *plan);
	void (*applied)(const struct mori_setup *setup, const struct mori_plan *plan);
};

struct mori_setup {
	const struct mori_setup_printer *printer;
	struct mori_target target;
	bool dry_run, force, persist, json;
	double wait_seconds;
	bool wait_given;
	bool at_boot; /* the profile is the boot unit's */

	/* Set only on a node of a fleet run. */
	struct mori_channel *coordinator;
	const char *fleet_run;
	const json_t *approved; /* the "class" and the "steps" that the coordinator has shown */
	bool rehearsal;		/* a dry run that refuses whatever the real run would */

	json_t *profile;
	json_t *node;	    /* the facts of the host and its NICs */
	json_t *tied_lists; /* if it is a tie which NICs are the fabric, each device list */
	size_t gpu_count;
	struct mori_reading reading;
	json_t *out;		 /* what --json prints */
	json_t *unrestored;	 /* the states of an unfinished run that --force went past */
	struct mori_setup *site; /* the whole fabric, if a device list names only a part of it */
	json_t *saved;		 /* at boot, the states that --persist saved; or NULL */
	json_t *links;		 /* by PCI address, the links of the NICs that steps have changed */
	int64_t fall_deadline;	 /* until then, a link that was flapped may still read as up */
	int tool_lock;		 /* a descriptor, or 0 */
	bool finished;		 /* the NICs are as the run leaves them, and can be judged */
	bool tool_was_left;	 /* a tool that was changing a NIC could not be ended */
};

/*
 * Settings that are wanted, or that were there before, are both "states": a JSON array with each
 * NIC's "pci", "name", "vendor", and those of its "settings" that are to change. In a journal, a
 * state also has its "link" if that was up, and "qos_unread" if its QoS was overwritten unseen.
 */

#define mori_each_read_nic(nic, setup)                                                             \
	for (const struct mori_vendor_nic *(nic) = (setup)->reading.nics;                          \
	     (nic) < (setup)->reading.nics + (setup)->reading.count; (nic)++)

/* machine.c */

/*
 * Collect the node's facts, and list its NICs without reading them; these return an exit status.
 * mori_setup_find_nics() also requires a fabric NIC, and every NIC that was named.
 */
int mori_setup_find_any_nics(struct mori_setup *setup);
int mori_setup_find_nics(struct mori_setup *setup);
/** mori_setup_read() - read the NICs afresh, and bring the facts up to date */
void mori_setup_read(struct mori_setup *setup);
/** mori_setup_read_site() - set @setup->site, if the fabric beyond a device list has a class */
void mori_setup_read_site(struct mori_setup *setup);
void mori_setup_free(struct mori_setup *setup);

/* preflight.c */

/* Netlink does not show QoS that niccli has set. A RoCE DSCP of 0 proves that there is none. */
static inline bool mori_nic_may_hide_qos(const struct mori_vendor_nic *nic)
{
	return nic->qos_never_set && (!nic->has_dcqcn || nic->dcqcn.roce_dscp);
}

/* The kind of a remark that --force overrides. */
static inline enum mori_remark_kind mori_setup_obstacle(const struct mori_setup *setup)
{
	return setup->force || (setup->dry_run && !setup->rehearsal) ? MORI_REMARK_NOTE
								     : MORI_REMARK_BLOCKER;
}

/** mori_setup_remark_on_nics() - remark on the fabric NICs and settings that are out of reach */
void mori_setup_remark_on_nics(const struct mori_setup *setup, struct mori_plan *plan);
/** mori_setup_propose() - check and print @plan, and return whether it may run */
bool mori_setup_propose(const struct mori_setup *setup, struct mori_plan *plan);

/* desired.c */

struct mori_desired {
	struct mori_policy policy;
	enum {
		MORI_DESIRED_PROFILE,
		MORI_DESIRED_SITE,
		MORI_DESIRED_DEFAULTS
	} source;
	struct mori_choice choice; /* with MORI_DESIRED_SITE, the site's class */
};

static inline struct mori_roce_class mori_desired_class(const struct mori_desired *desired)
{
	return (struct mori_roce_class){ desired->policy.roce_priority, desired->policy.roce_dscp };
}

/** mori_nic_is_sound() - whether @nic's QoS carries @roce well enough to stay, and to be copied */
bool mori_nic_is_sound(const struct mori_vendor_nic *nic, struct mori_roce_class roce);

/** mori_states_add() - add @nic's state with @settings to @states, and return it */
json_t *mori_states_add(json_t *states, const struct mori_vendor_nic *nic, json_t *settings);

/** mori_setup_desired() - what @vendor's NICs should have: from the profile, the site, or defaults
 */
struct mori_desired mori_setup_desired(const struct mori_setup *setup,
				       const struct mori_vendor_ops *vendor);

/** mori_setup_want() - new states @wanted and @before, of the NICs that depart from their desired
 * state */
void mori_setup_want(const struct mori_setup *setup, struct mori_plan *plan, json_t **wanted,
		     json_t **before);

/* apply.c */

/** mori_setup_plan() - add to @plan the steps from what was last read to @states */
void mori_setup_plan(const struct mori_setup *setup, json_t *states, struct mori_plan *plan);

/** mori_setup_defer_signals() - from now on, a signal only asks mori_setup_apply() to stop */
void mori_setup_defer_signals(void);

/** mori_setup_signals() - how many signals have come since then */
int mori_setup_signals(void);

/** mori_setup_reason_to_stop() - a signal since then, or a lost terminal, in words; or NULL */
const char *mori_setup_reason_to_stop(void);

/** mori_setup_apply() - run @plan and read back @wanted; false after a printed failure */
bool mori_setup_apply(struct mori_setup *setup, const struct mori_plan *plan, json_t *wanted);

/** mori_setup_restore() - go back to @states as far as possible; false after printing the rest */
bool mori_setup_restore(struct mori_setup *setup, json_t *states);

/* links.c */

/** mori_link_describe() - new JSON: what the NIC has to get back after a flap; NULL if down */
json_t *mori_link_describe(const json_t *facts);
/** mori_links_expect() - take the links that were up from a journal's @states */
void mori_links_expect(struct mori_setup *setup, json_t *states);
void mori_links_before_step(struct mori_setup *setup, const struct mori_step *step);
void mori_links_after_step(struct mori_setup *setup, const struct mori_step *step, bool done);
/** mori_links_seconds() - how long a link may take to return */
double mori_links_seconds(const struct mori_setup *setup);
/** mori_links_await() - wait for the links and record their flaps; false if one stays down */
bool mori_links_await(struct mori_setup *setup);

/* setup.c: messages go through @setup->printer. */

void mori_setup_print(const struct mori_setup *setup, enum mori_setup_message kind,
		      const char *format, ...) MORI_PRINTF(3, 4);
#define mori_setup_info(setup, ...) mori_setup_print(setup, MORI_SETUP_INFO, __VA_ARGS__)
#define mori_setup_warn(setup, ...) mori_setup_print(setup, MORI_SETUP_WARNING, __VA_ARGS__)
#define mori_setup_fail(setup, ...) mori_setup_print(setup, MORI_SETUP_ERROR, __VA_ARGS__)

static inline void mori_setup_set_result(const struct mori_setup *setup, const char *result)
{
	mori_json_set_text(setup->out, "result", result);
}

/** mori_setup_exports() - new object: the variables for jobs */
json_t *mori_setup_exports(const struct mori_setup *setup);

/* The rules that judge a finished run. */
#define MORI_SETUP_RULES "qos,dcqcn"

/** mori_setup_final_run() - start @run with the node as a job will see it after the exports */
void mori_setup_final_run(const struct mori_setup *setup, struct mori_run *run);

/* persist.c: false after a printed failure. */

bool mori_setup_persist(const struct mori_setup *setup);
/** mori_setup_guard_unit() - add a blocker if --persist would drop NICs from the boot unit */
void mori_setup_guard_unit(const struct mori_setup *setup, struct mori_plan *plan);

/* undo.c */

/** mori_setup_go_back() - restore @states and @class; false after printing what is left */
bool mori_setup_go_back(struct mori_setup *setup, json_t *states, const json_t *class);
/** mori_setup_report_unread() - name the NICs whose earlier QoS is lost; false if none is */
bool mori_setup_report_unread(const struct mori_setup *setup, json_t *states);
/** mori_setup_recover() - undo an unfinished run, if there is one; returns an exit status */
int mori_setup_recover(struct mori_setup *setup);

/* shell.c, actions.c and undo.c: each returns the exit status. */

int mori_setup_print_path(struct mori_setup *setup);
int mori_setup_print_env(struct mori_setup *setup);
int mori_setup_change(struct mori_setup *setup);
int mori_setup_undo(struct mori_setup *setup);

/** mori_setup_serve() - be a node of a fleet run, and answer one @request; see serve.c */
int mori_setup_serve(struct mori_setup *setup, struct mori_channel *coordinator,
		     const json_t *request);

/* What the class, the exports and the choice of NICs depend on, and sudo or ssh would drop. */
#define MORI_SETUP_VARIABLES                                                                       \
	"MORI_RDMA_TC,NCCL_IB_TC,NCCL_IB_HCA,MORI_RDMA_DEVICES,MORI_TOOL_TIMEOUT"

/** mori_own_path() - where this binary is; false after a printed failure */
bool mori_own_path(const struct mori_setup *setup, char path[PATH_MAX]);

#endif
