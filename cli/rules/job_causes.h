/* What each event of a job's log means, whichever library reported it. */
#ifndef MORI_RULES_JOB_CAUSES_H
#define MORI_RULES_JOB_CAUSES_H

#include "cli/rules/rules.h"

/* What the rest of the log, or the event's own line, shows. */
enum mori_job_sign {
	MORI_JOB_ONE_NODE = 1 << 0, /* and nothing in the job asks for RDMA */
	MORI_JOB_SEVERAL_NODES = 1 << 1,
	MORI_JOB_VIA_NETWORK = 1 << 2,
	MORI_JOB_USES_RDMA = 1 << 3,
	MORI_JOB_USES_SOCKETS = 1 << 4,
	MORI_JOB_TCP_ASKED = 1 << 5,
	MORI_JOB_NEEDS_DEVICE = 1 << 6,
	MORI_JOB_NO_DEVICE = 1 << 7,
	MORI_JOB_NO_VERBS = 1 << 8,
	MORI_JOB_HCA_SET = 1 << 9,
	MORI_JOB_GID_CHANGED = 1 << 10,
	MORI_JOB_GPU_BUFFER = 1 << 11,
	MORI_JOB_NO_PEER_MEMORY = 1 << 12,
	MORI_JOB_NO_PASSTHROUGH = 1 << 13,
	MORI_JOB_WORKED = 1 << 14,     /* it got past its start */
	MORI_JOB_MOVED_DATA = 1 << 15, /* between its ranks */
	MORI_JOB_FINISHED = 1 << 16,
	MORI_JOB_TRANSFER_FAILED = 1 << 17,
	MORI_JOB_LOOPBACK = 1 << 18,
	MORI_JOB_LINK_LOCAL = 1 << 19,	    /* a GID */
	MORI_JOB_LOCAL_ADDRESS = 1 << 20,   /* the peer's is link-local, or Docker's bridge's */
	MORI_JOB_OTHER_SUBNET = 1 << 21,    /* the two GIDs' */
	MORI_JOB_LARGE = 1 << 22,	    /* an MR */
	MORI_JOB_RETRIED = 1 << 23,	    /* a call */
	MORI_JOB_FLAPPED = 1 << 24,	    /* a port fell again after it came back */
	MORI_JOB_RECOVERED = 1 << 25,	    /* every port that fell came back */
	MORI_JOB_FABRIC_PROVIDER = 1 << 26, /* the provider is of a vendor of fabric NICs */
	MORI_JOB_NEEDED_HERE = 1 << 27,	    /* as far as this node's facts show */
	MORI_JOB_UNUSED_HERE = 1 << 28,	    /* the NICs are this node's, and no fabric NICs */
	MORI_JOB_NO_RDMA_HERE = 1 << 29,
	MORI_JOB_FAILED = 1 << 30, /* its launcher or its process says so */
};

enum mori_job_role {
	MORI_JOB_CAUSE,
	MORI_JOB_EFFECT,  /* a cause, unless an earlier failure or another host's explains it */
	MORI_JOB_SUSPECT, /* working jobs print it too; it counts when a failure has no other cause
			   */
	MORI_JOB_NET_SUSPECT, /* the same, unless the job stays on one node */
	MORI_JOB_ECHO,	      /* it only says that something else has failed */
};

struct mori_job_cause {
	const char *event;
	enum mori_job_role role;
	enum mori_severity status; /* MORI_SKIP for what is not worth a note */
	const char *meaning;	   /* what happened */
	const char *reasons;	   /* why it can, if there are several; or NULL */
	const char *fix;
	const char *rules; /* rules whose warning on the node selects the reason */
	const char *brief; /* for the list of what followed from another cause */

	/* The row is for an event with one of these calls and codes, where the row has any. */
	const char *calls;
	int codes[4];
	/* It needs one of @when's signs, one of @and_when's, and none of @unless's. */
	unsigned int when, and_when, unless;
};

/* Each ends with an empty row. Of several that fit an event, the first counts. */
extern const struct mori_job_cause mori_job_rdma_causes[], mori_job_host_causes[];

/** mori_job_cause_of() - the row for @event; NULL if it only gives signs, or is the kernel's */
const struct mori_job_cause *mori_job_cause_of(const json_t *event, unsigned int signs);

/** mori_job_log_signs() - what the whole log of @node shows */
unsigned int mori_job_log_signs(const json_t *node);

/** mori_job_event_signs() - what @event shows of itself, beside @node's NICs */
unsigned int mori_job_event_signs(const json_t *node, const json_t *event);

/** mori_job_knows_event() - whether @event is one of a job's log that this mori can judge */
bool mori_job_knows_event(const json_t *event);

/** mori_job_log_is_of() - whether @host, which may be NULL, names @node */
bool mori_job_log_is_of(const json_t *node, const char *host);

#endif
