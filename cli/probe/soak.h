/* A soak: all rails and GPUs under load at once. soak.c has the coordinator's loop. */
#ifndef MORI_PROBE_SOAK_H
#define MORI_PROBE_SOAK_H

#include "cli/model/soak.h"
#include "cli/probe/teams.h"

#define MORI_SOAK_INTERVAL 1.0

/* A device's last rates. It has slowed only if all of them are low, so noise does not count. */
#define MORI_PACE_INTERVALS 3
struct mori_pace {
	double rates[MORI_PACE_INTERVALS], times[MORI_PACE_INTERVALS];
	double best; /* that it has kept up for so many intervals */
};

/* One NIC's writes to a NIC of the next node. Index 0 is the sender, and 1 the receiver. */
struct mori_flow {
	int members[2], ports[2], endpoints[2];
	json_t *devices[2]; /* their records of the SOAKED_ facts */
	bool up;
	bool guessed; /* no probe has found that the two are on one rail */
	bool dropped; /* that guess was wrong, or a node was lost */
	struct mori_pace pace;
};

/* One team's soak. */
struct mori_soak {
	const struct mori_team *team;
	int64_t start;
	struct mori_flow flows[MORI_MAX_TEAM * MORI_MAX_PORTS];
	int flow_count;
	bool from_gpus;
	int64_t reconnect_at;
	double reconnect_delay;
	json_t *requests[MORI_MAX_TEAM], *replies[MORI_MAX_TEAM];
};

/** mori_soak_call() - send the pending requests at once, and replace the replies */
void mori_soak_call(struct mori_soak *soak, const char *operation);

/** mori_soak_report() - note an event of a member's device, and print it if it is news */
void mori_soak_report(const struct mori_soak *soak, int member, json_t *device,
		      enum mori_soak_kind kind, double when, double amount, const char *detail);

/** mori_soak_count_interval() - add a verified interval's rate, and report if it has slowed */
void mori_soak_count_interval(const struct mori_soak *soak, int member, json_t *device,
			      struct mori_pace *pace, double rate);

double mori_soak_elapsed(const struct mori_soak *soak);

/** mori_flows_choose() - give each NIC a flow, and its record in its node's SOAK_DEVICES */
void mori_flows_choose(struct mori_soak *soak);

/** mori_flows_run() - send for one interval, and compare; false if no flow could send */
bool mori_flows_run(struct mori_soak *soak);

#endif
