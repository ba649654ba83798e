/* Rules turn facts into findings. They do no I/O, and what was not read is never a pass. */
#ifndef MORI_RULES_RULES_H
#define MORI_RULES_RULES_H

#include "cli/model/run.h"

/* From least to most serious. */
enum mori_severity {
	MORI_SKIP,
	MORI_PASS,
	MORI_INFO,
	MORI_UNKNOWN,
	MORI_WARN,
	MORI_FAIL
};

/* Where a rule's findings stand in the report. */
enum mori_section {
	MORI_SECTION_DEVICES,
	MORI_SECTION_QOS,
	MORI_SECTION_DCQCN,
	MORI_SECTION_LOCAL_BANDWIDTH,
	MORI_SECTION_PEER_BANDWIDTH,
	MORI_SECTION_LATENCY,
	MORI_SECTION_SOAK,
	MORI_SECTION_RUNTIME,
	MORI_SECTION_NODE,
	MORI_SECTION_AGREEMENT,
	MORI_SECTION_COUNT,
};

struct mori_finding {
	const struct mori_rule *rule;
	enum mori_section section;
	enum mori_severity status;
	const char *node, *device; /* borrowed from the run; either may be NULL */
	char *message, *fix;
	const json_t *gpu;   /* the device's facts, if it is a GPU; or NULL */
	bool everywhere;     /* it is about the run as a whole, and not its node */
	const char *culprit; /* for a fault between nodes, what kind of part is to blame; or NULL */
	const char *causes;  /* replaces its rule's causes; or NULL */
	const char *follows; /* the device whose finding of the same rule explains it; or NULL */
	bool names_itself;   /* the message names its node and device */
	bool needs_root;     /* it is unknown, and root could have read the fact */
	int cause;	     /* index of the finding that explains this one, or -1 */
};

struct mori_findings {
	struct mori_finding *items;
	int count;
};

/* The node and device that a rule judges. A rule may point it at another device, then report. */
struct mori_case {
	const struct mori_run *run;
	json_t *node, *nic;
	const json_t *gpu;	      /* in a rule for PCI devices, either this or @nic is set */
	const struct mori_path *path; /* and this is that device's */
	const char *device;

	const struct mori_rule *rule;
	enum mori_section section;
	struct mori_findings *findings;
	int first, latest; /* indexes: the first open finding, and the last reported or -1 */
	bool everywhere;
	json_t *words; /* keeps the results of mori_shell_word() */
	json_t *memo;  /* an object in which a rule caches results across its cases */
};

enum mori_rule_scope {
	MORI_PER_NIC,		    /* each fabric NIC that has an RDMA device */
	MORI_PER_PCI_DEVICE,	    /* each fabric NIC and GPU on the bus */
	MORI_PER_BARE_METAL_DEVICE, /* the same, outside a VM, on a node with a fabric NIC */
	MORI_PER_NODE,
	MORI_PER_RUN,
};

struct mori_rule {
	const char *id;
	enum mori_rule_scope scope;
	void (*judge)(struct mori_case *c);
	const char *why;    /* what goes wrong in a job when this does not hold */
	const char *fix;    /* for a warning or failure without mori_fix() */
	const char *causes; /* patterns of the rules whose failure explains this one's; or NULL */
	const void *data;   /* for a function that judges several rules */
	bool required;	    /* an unknown finding makes the run incomplete */
};

struct mori_rule_table {
	enum mori_section section;
	const struct mori_rule *rules; /* ends with an empty row */
};

/* In the report's order, and ending with an empty row. */
extern const struct mori_rule_table mori_rule_tables[];

extern const char *const mori_severity_names[];

/*
 * Report on the case's node and device. Of several reports on one device the most serious stays,
 * and equally serious reports are joined. A message leaves out the device's own name, so that the
 * text report can fold NICs that agree. A rule that reports nothing does not apply.
 */
void mori_find(struct mori_case *c, enum mori_severity status, const char *format, ...)
	MORI_PRINTF(3, 4);
#define mori_skip(c, ...) mori_find(c, MORI_SKIP, __VA_ARGS__)
#define mori_pass(c, ...) mori_find(c, MORI_PASS, __VA_ARGS__)
#define mori_info(c, ...) mori_find(c, MORI_INFO, __VA_ARGS__)
#define mori_unknown(c, ...) mori_find(c, MORI_UNKNOWN, __VA_ARGS__)
#define mori_warn(c, ...) mori_find(c, MORI_WARN, __VA_ARGS__)
#define mori_fail(c, ...) mori_find(c, MORI_FAIL, __VA_ARGS__)

static inline enum mori_severity mori_latest_status(const struct mori_case *c)
{
	return c->latest < 0 ? MORI_SKIP : c->findings->items[c->latest].status;
}

/** mori_fix() - give the remedy for the latest report */
void mori_fix(struct mori_case *c, const char *format, ...) MORI_PRINTF(2, 3);

/** mori_shell_word() - @text quoted for a command in a fix; lasts until the rule returns */
const char *mori_shell_word(struct mori_case *c, const char *text);

/** mori_known() - whether @record has @fact; if not, reports that @what is unknown, and why */
bool mori_known(struct mori_case *c, const json_t *record, enum mori_fact fact, const char *what);

/** mori_known_int() - the same for an integer, which it stores in @value */
bool mori_known_int(struct mori_case *c, const json_t *record, enum mori_fact fact,
		    const char *what, long *value) __attribute__((warn_unused_result));

/** mori_note_unread() - tell the latest finding that it is unknown for want of @fact */
void mori_note_unread(struct mori_case *c, const json_t *record, enum mori_fact fact);

/* Point the case at a NIC (or NULL for the node as a whole), or at a probed port. */
void mori_case_at_nic(struct mori_case *c, json_t *node, json_t *nic);
void mori_case_at_port(struct mori_case *c, int port);

/** mori_case_next() - close the earlier findings, so that later reports need not search them */
void mori_case_next(struct mori_case *c);

/** mori_name_culprit() - name the kind of part that the latest report blames; @culprit is static */
void mori_name_culprit(struct mori_case *c, const char *culprit);

/** mori_limit_causes() - only these rules can explain the latest report; @patterns is static */
void mori_limit_causes(struct mori_case *c, const char *patterns);

/* Patterns are comma-separated globs, and a family's name stands for all its rules. */
struct mori_rule_filter {
	const char *only, *skip;  /* either may be NULL */
	const char *out_of_scope; /* like skip, but without a finding that says so */
	const char *fail_on;	  /* their warnings are failures, and they are never out of scope */
	bool strict;		  /* a warning or an unknown counts against a node too */
};

bool mori_rule_matches(const char *id, const char *patterns);

/** mori_rule_is_waived() - whether --skip or the profile's SILENCE leaves out the rule @id */
bool mori_rule_is_waived(const struct mori_run *run, const struct mori_rule_filter *filter,
			 const char *id);

/**
 * mori_pattern_without_rule() - the first of @patterns that matches no rule, as new text; or NULL
 */
char *mori_pattern_without_rule(const char *patterns);

/** mori_judge() - apply every rule; the findings borrow from @run */
struct mori_findings mori_judge(const struct mori_run *run, const struct mori_rule_filter *filter);
void mori_findings_free(struct mori_findings *findings);

/* For a finding's node or device, either of which may be NULL. */
static inline bool mori_same_or_null(const char *a, const char *b)
{
	return a == b || mori_same(a, b);
}

#endif
