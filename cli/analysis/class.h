/* The service level and traffic class for a node's traffic, worked out from its facts. */
#ifndef MORI_ANALYSIS_CLASS_H
#define MORI_ANALYSIS_CLASS_H

#include "cli/model/qos.h"
#include "cli/model/run.h"

/* The two low bits of a traffic class are ECN's. */
#define MORI_DSCP_SHIFT 2
#define MORI_DEFAULT_DSCP 26
#define MORI_DEFAULT_PRIORITY 3

struct mori_class {
	int service_level, traffic_class;
};

/** mori_class_for_probes() - the SL and TC of the probes from @node */
struct mori_class mori_class_for_probes(const struct mori_run *run, const json_t *node);

/** mori_class_exports() - add to @env the variables that put a job on the right class and NICs */
void mori_class_exports(const struct mori_run *run, json_t *env);

/* A lossless class. Where packets go by their VLAN tag, @dscp is only the customary one. */
struct mori_roce_class {
	int priority, dscp;
};

/** mori_class_lands_on() - the priority that @class gets under @qos, or MORI_UNSET if unknown */
int mori_class_lands_on(const struct mori_qos *qos, struct mori_class class);

static inline struct mori_class mori_class_of_roce(struct mori_roce_class roce)
{
	return (struct mori_class){ roce.priority, roce.dscp << MORI_DSCP_SHIFT };
}

/** mori_roce_class_is_carried() - whether @roce's packets get its priority under @qos, and PFC */
bool mori_roce_class_is_carried(const struct mori_qos *qos, struct mori_roce_class roce);

static inline bool mori_roce_class_equal(struct mori_roce_class a, struct mori_roce_class b)
{
	return a.priority == b.priority && a.dscp == b.dscp;
}

/* Why a lossless DSCP is taken for a node's class, from the weakest reason to the strongest. */
enum mori_evidence {
	MORI_EVIDENCE_MOST_NICS,
	MORI_EVIDENCE_WEAK_RECORD, /* setup recorded a guess, or most NICs have lost the class */
	MORI_EVIDENCE_MOVED,
	MORI_EVIDENCE_DCQCN,
	MORI_EVIDENCE_NCCL_IB_TC,
	MORI_EVIDENCE_MORI_RDMA_TC,
	MORI_EVIDENCE_RECORD,
	MORI_EVIDENCE_PROFILE,
	MORI_EVIDENCE_FORCED,
};

struct mori_choice {
	bool found; /* false if no NIC whose QoS is known has a lossless class */
	struct mori_roce_class roce;
	enum mori_evidence evidence;
	bool guess;	     /* no evidence prefers @roce to the other @candidates */
	uint64_t candidates; /* the DSCPs that are lossless on most NICs */
	int carriers,
		lossless_nics; /* how many NICs carry @roce, and how many have any lossless class */
};

/**
 * mori_class_choose() - the class of @node, for check, setup, the exports and the fleet report
 * @profile: may be NULL
 */
struct mori_choice mori_class_choose(const json_t *profile, const json_t *node);

/** mori_class_of_run() - the choice that most nodes make */
struct mori_choice mori_class_of_run(const struct mori_run *run);

/** mori_class_of_nic() - the choice of a node that had only @nic, and no other evidence */
struct mori_choice mori_class_of_nic(const json_t *nic);

/** mori_choice_reason() - the evidence as a phrase, such as "the profile states it" */
const char *mori_choice_reason(const struct mori_choice *choice);

/** mori_choice_doubt() - new sentence: that @choice is a guess, and among what */
char *mori_choice_doubt(const struct mori_choice *choice);

#define MORI_SETTLE_GUESS "state the switches' class in the profile, as ROCE_DSCP and ROCE_PRIO"

/** mori_forced_dscp() - the DSCP that the driver forces on most of @node's NICs, or MORI_UNSET */
int mori_forced_dscp(const json_t *node);

/** mori_variable_dscp() - the DSCP of @node's variable PREFIX_TC, or MORI_UNSET */
int mori_variable_dscp(const json_t *node, const char *prefix);

/** mori_roce_class_recorded() - the class that setup recorded on @node; false if there is none */
bool mori_roce_class_recorded(const json_t *node, struct mori_roce_class *roce);

/** mori_class_with_variables() - @class, with PREFIX_SL and PREFIX_TC where they are valid */
struct mori_class mori_class_with_variables(const json_t *node, const char *prefix,
					    struct mori_class class);

/**
 * mori_class_of_job() - the class that a job on @node gets from its variables and the last setup
 * @prefix: "MORI_IO" lets the IO engine's variables outrank the others; or "MORI_RDMA"
 */
struct mori_class mori_class_of_job(const json_t *node, const char *prefix);

/** mori_class_variable() - the text of @node's variable PREFIX_SUFFIX, or NULL */
const char *mori_class_variable(const json_t *node, const char *prefix, const char *suffix);

#endif
