#include "tests/fleet/world.h"

#include <math.h>
#include <stdlib.h>

#define HEALTHY_GBPS 385
#define HEALTHY_USEC 3
#define NOISE 0.05

struct world world;

static uint64_t next_random(uint64_t *state)
{
	uint64_t value = *state += UINT64_C(0x9e3779b97f4a7c15);

	value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
	return value ^ value >> 31;
}

static double uniform(uint64_t *state)
{
	return ((double)(next_random(state) >> 11) + 0.5) / 0x1p53;
}

bool fault_has_node(const struct fault *fault, int node)
{
	return node >= fault->node && node < fault->node + fault->size;
}

/* One fault must not hide another, or there would be no right answer. */
static bool clashes(const struct fault *a, const struct fault *b)
{
	if (a->place == RAIL || b->place == RAIL)
		return a->rail == b->rail || a->place == b->place;
	return a->node < b->node + b->size && b->node < a->node + a->size;
}

static bool add_fault(uint64_t *state)
{
	static const enum mori_outcome outcomes[] = { MORI_NO_PATH, MORI_NO_PATH,    MORI_ARRIVED,
						      MORI_ARRIVED, MORI_SIZE_LIMIT, MORI_CORRUPT };
	static const enum place places[] = { NIC,  NIC,	 NIC,  NIC,   NODE, NODE,
					     PAIR, PAIR, RAIL, SPLIT, LOST };
	static const enum place cabled_places[] = { LEAF, UPLINKS, SWAP };
	struct fault *fault = &world.faults[world.fault_count];

	fault->place = places[next_random(state) % ARRAY_SIZE(places)];
	fault->outcome = outcomes[next_random(state) % ARRAY_SIZE(outcomes)];
	fault->share = 0.05 + 0.5 * uniform(state);
	fault->rail = (int)(next_random(state) % RAILS);
	fault->size = fault->place == SPLIT  ? 4 + (int)(next_random(state) % (world.nodes / 16))
		      : fault->place == PAIR ? 2
					     : fault->place != RAIL;
	fault->node = (int)(next_random(state) % (world.nodes - fault->size + 1));
	if (world.cabled && fault->outcome != MORI_CORRUPT && next_random(state) % 4 == 0) {
		fault->place = cabled_places[next_random(state) % ARRAY_SIZE(cabled_places)];
		fault->size = fault->place == SWAP ? 1 : POD;
		fault->node = (int)(next_random(state) % (world.nodes / fault->size)) * fault->size;
		fault->crossed = fault->place == SWAP;
	}
	for (int i = 0; i < world.fault_count; i++)
		if (clashes(fault, &world.faults[i]))
			return false;
	return ++world.fault_count;
}

void world_make(uint64_t seed, int nodes, bool cabled)
{
	uint64_t state = seed;
	int wanted = (int)(next_random(&state) % (MAX_FAULTS + 1));

	free(world.busy);
	world = (struct world){ seed, nodes, next_random(&state) % 2, cabled };
	world.busy = mori_alloc((size_t)nodes * RAILS, sizeof(*world.busy));
	while (world.fault_count < wanted)
		add_fault(&state);
}

static bool lies_on(const struct fault *fault, int a, int b)
{
	bool has_a = fault_has_node(fault, a / RAILS), has_b = fault_has_node(fault, b / RAILS);
	bool rail_a = a % RAILS == fault->rail, rail_b = b % RAILS == fault->rail;

	switch (fault->place) {
	case NIC:
	case LEAF:
		return (has_a && rail_a) || (has_b && rail_b);
	case UPLINKS:
		return (has_a && rail_a) != (has_b && rail_b);
	case NODE:
		return has_a || has_b;
	case PAIR:
		return has_a && has_b && rail_a && rail_b;
	case RAIL:
		return rail_a || rail_b;
	case SPLIT:
		return has_a != has_b;
	default:
		return false;
	}
}

/* Returns the outcome between two ports, and sets @share to what is left of the healthy speed. */
static enum mori_outcome cross(const struct mori_probe *probe, bool timed, double *share)
{
	enum mori_outcome outcome = MORI_ARRIVED;

	*share = 1;
	if (world.rail_only && probe->from % RAILS != probe->to % RAILS)
		return MORI_NO_PATH;
	for (struct fault *fault = world.faults; fault < world.faults + world.fault_count;
	     fault++) {
		if (!lies_on(fault, probe->from, probe->to))
			continue;
		fault->crossed |= timed || fault->outcome != MORI_ARRIVED;
		if (fault->outcome == MORI_ARRIVED)
			*share = MIN(*share, fault->share);
		else if (outcome == MORI_ARRIVED || fault->outcome < outcome)
			outcome = fault->outcome;
	}
	return outcome;
}

static void lose_doomed(struct mori_session *session)
{
	for (struct fault *fault = world.faults; fault < world.faults + world.fault_count;
	     fault++) {
		for (int i = 0; i < 2 && session->agents[0] != session->agents[1]; i++) {
			if (fault->place != LOST || fault->node != session->agents[i])
				continue;
			mori_peer_lose(session->members[i]->peer, "start it again", "it died");
			fault->crossed = true;
		}
	}
}

static void reach(struct mori_session *session, struct mori_pair **pairs, int count)
{
	double share;

	lose_doomed(session);
	for (int i = 0; i < 2 * count && !mori_session_is_lost(session); i++) {
		struct mori_probe *probe = i % 2 ? &pairs[i / 2]->back : &pairs[i / 2]->out;
		enum mori_outcome outcome = cross(probe, false, &share);

		mori_probe_settle(probe, outcome, outcome == MORI_ARRIVED ? NULL : "simulated");
		probe->largest_size = outcome == MORI_SIZE_LIMIT ? 1024 : 0;
	}
}

static void time_probe(struct mori_probe *probe)
{
	/* The figure so far is part of the seed, so that timing it again gives other noise. */
	uint64_t state = world.seed ^
			 ((uint64_t)probe->from << 44 | (uint64_t)probe->to << 24 | probe->kind) ^
			 (uint64_t)(probe->figure * 1e4) << 1;
	double share, noise = 1 + NOISE * sqrt(-2 * log(uniform(&state))) *
					  cos(2 * M_PI * uniform(&state));

	cross(probe, probe->kind == MORI_BANDWIDTH, &share);
	mori_probe_offer_figure(
		probe, noise * (probe->kind == MORI_LATENCY ? HEALTHY_USEC : HEALTHY_GBPS * share));
}

static void time_pair(struct mori_session *session MORI_UNUSED, struct mori_pair *pair,
		      double seconds MORI_UNUSED)
{
	world.overlapped |= world.busy[pair->out.from]++ + world.busy[pair->out.to]++;
	time_probe(&pair->out);
	if (pair->out.kind == MORI_BANDWIDTH)
		time_probe(&pair->back);
	world.busy[pair->out.from]--;
	world.busy[pair->out.to]--;
}

const struct mori_engine world_engine = { reach, time_pair };
