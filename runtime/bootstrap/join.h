/*
 * Connecting the ranks. Each sends rank 0 a hello, so rank 0 knows who is missing. Its welcome
 * lists the leaders so far. A rank then calls its group's leader, or leads and calls the other
 * leaders.
 */
#ifndef MORI_BOOTSTRAP_JOIN_H
#define MORI_BOOTSTRAP_JOIN_H

#include "runtime/base/listener.h"
#include "runtime/bootstrap/state.h"

#define MORI_HELLO_SIZE 56
#define MORI_CREDENTIALS_SIZE offsetof(struct mori_rendezvous, root)
#define MORI_WELCOME "welcome"
#define MORI_LEADER_SIZE (sizeof(int32_t) + sizeof(struct mori_endpoint))
#define MORI_LEADERS_SIZE (MORI_BOOTSTRAP_GROUPS * MORI_LEADER_SIZE)
#define MORI_JOB_ID_ADVICE "; ranks that different processes start need the same MORI_JOB_ID"

/*
 * On the wire, it follows the rendezvous's magic and secret. Rank 0 then gets the endpoint at which
 * the rank listens, unless the rank is of the first group.
 */
struct mori_hello {
	int32_t rank, ranks, timeout_ms;
	int64_t age_ms, launcher_age_ms; /* 0 unless they tell jobs apart */
};

struct mori_leader {
	int rank; /* 0 in a later group: it has no leader yet */
	struct mori_endpoint at;
};

struct mori_join {
	struct mori_bootstrap *bootstrap;
	const struct mori_rendezvous *rendezvous;
	int64_t deadline;
	struct mori_bootstrap_outcome outcome;
	struct mori_listener listener;
	struct mori_endpoint own; /* where a rank other than 0 listens */
	bool saw_other_job;
	struct mori_leader leaders[MORI_BOOTSTRAP_GROUPS];
};

void mori_hello_encode(const struct mori_join *join, uint8_t bytes[MORI_HELLO_SIZE]);
struct mori_hello mori_hello_decode(uint8_t bytes[MORI_HELLO_SIZE]);
bool mori_hello_is_of_job(const struct mori_hello *hello, const struct mori_rendezvous *rendezvous);

/** mori_join_listen() - open the listener at @at, bound as the rendezvous says; 0 or -errno */
int mori_join_listen(struct mori_join *join, struct mori_endpoint *at);

/** mori_join_call_rank_0() - connect the link to rank 0, and leave the welcome in it */
void mori_join_call_rank_0(struct mori_join *join);
void mori_join_call_leader(struct mori_join *join, int group);

#endif
