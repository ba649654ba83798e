/* Putting blame into words, for the rules that judge probes. */
#ifndef MORI_RULES_FAULTS_H
#define MORI_RULES_FAULTS_H

#include "cli/analysis/blame.h"
#include "cli/rules/rules.h"

struct mori_fault_rule {
	struct mori_inquiry inquiry;
	/* How serious a fault is; MORI_SKIP leaves it to another rule. With NULL, all fail. */
	enum mori_severity (*weigh)(const struct mori_case *c,
				    const struct mori_fabric_fault *fault);
	/* Reports on the case's port, which is blamed for nothing; may be NULL. */
	void (*otherwise)(struct mori_case *c, const struct mori_blame *blame, int port);
	bool needs_peer; /* without one, the rule reports that it is skipped */
};

#define MORI_FAULT_RULE(...)                                                                       \
	.data = &(const struct mori_fault_rule)                                                    \
	{                                                                                          \
		__VA_ARGS__                                                                        \
	}

/** mori_report_faults() - a row with MORI_FAULT_RULE() reports each fault, and each other port */
void mori_report_faults(struct mori_case *c);

/** mori_skip_unprobed() - if there are no probes (with @peers: between nodes), report why */
bool mori_skip_unprobed(struct mori_case *c, bool peers);

#endif
