/* The coordinator's side of a soak. Agents load the GPUs and read the sensors by themselves. */
#include "cli/probe/soak.h"

#include <math.h>
#include <poll.h>

#include "cli/probe/workloads.h"
#include "cli/util/command.h"
#include "cli/util/duration.h"
#include "cli/util/interrupt.h"
#include "cli/util/progress.h"
#include "runtime/base/clock.h"

#define RAIL_SHARE 0.7
#define GPU_SHARE 0.8
#define LOG_LINE_SECONDS 60
/* A fault of a whole cluster must not flood the terminal. The report has every event. */
#define MAX_PRINTED 100
#define MAX_DEVICES (MORI_MAX_PORTS + 2 * MORI_MAX_LOADED_GPUS)

/* What all teams share. */
struct plan {
	double seconds;
	pthread_mutex_t lock; /* over the rest */
	int events;
	double shown_at;
};

double mori_soak_elapsed(const struct mori_soak *soak)
{
	return (double)(mori_now() - soak->start) / MORI_SECOND;
}

void mori_soak_call(struct mori_soak *soak, const char *operation)
{
	const struct mori_team *team = soak->team;

	for (int m = 0; m < team->count; m++)
		if (soak->requests[m])
			mori_peer_request(mori_team_peer(team, m), operation, soak->requests[m]);
	for (int m = 0; m < team->count; m++) {
		json_decref(soak->replies[m]);
		soak->replies[m] =
			soak->requests[m] ? mori_peer_reply(mori_team_peer(team, m)) : NULL;
		soak->requests[m] = NULL;
	}
}

void mori_soak_report(const struct mori_soak *soak, int member, json_t *device,
		      enum mori_soak_kind kind, double when, double amount, const char *detail)
{
	struct plan *plan = soak->team->context;
	MORI_AUTO_FREE char *words = NULL;
	char time[MORI_DURATION_SIZE];

	if (!mori_soak_note(device, kind, when, amount, detail) ||
	    mori_soak_kinds[kind].is_routine ||
	    (kind == MORI_SOAK_SLOW && mori_fact_true(device, SOAKED_IS_SOFTWARE)))
		return;
	words = mori_soak_describe(device, kind);
	pthread_mutex_lock(&plan->lock);
	if (plan->events++ < MAX_PRINTED) {
		mori_progress_end();
		mori_complain("after %s, %s %s: %s", mori_duration_text(when, time),
			      mori_fact_text(mori_team_node(soak->team, member), NODE_NAME, "?"),
			      mori_fact_text(device, SOAKED_NAME, "?"), words);
	}
	pthread_mutex_unlock(&plan->lock);
}

void mori_soak_count_interval(const struct mori_soak *soak, int member, json_t *device,
			      struct mori_pace *pace, double rate)
{
	long count = mori_fact_count(device, SOAKED_INTERVALS);
	double mean = mori_fact_real(device, SOAKED_RATE, rate), low = rate, high = rate;
	bool gpu = mori_fact_true(device, SOAKED_IS_GPU);
	MORI_AUTO_FREE char *detail = NULL;

	pace->rates[count % MORI_PACE_INTERVALS] = rate;
	pace->times[count++ % MORI_PACE_INTERVALS] = mori_soak_elapsed(soak);
	mori_fact_set_int(device, SOAKED_INTERVALS, count);
	mori_fact_set_real(device, SOAKED_RATE, mean + (rate - mean) / (double)count);
	for (int i = 0; i < MORI_PACE_INTERVALS; i++) {
		low = MIN(low, pace->rates[i]);
		high = MAX(high, pace->rates[i]);
	}
	pace->best = MAX(pace->best, low);
	if (high >= (gpu ? GPU_SHARE : RAIL_SHARE) * pace->best)
		return;
	detail = gpu ? mori_format("its memory slowed from %.0f to %.0f GB/s", pace->best, high)
		     : mori_format("its rail to %s %s slowed from %.3g to %.3g Gb/s",
				   mori_fact_text(device, SOAKED_PARTNER_NODE, "?"),
				   mori_fact_text(device, SOAKED_PARTNER, "?"), pace->best, high);
	mori_soak_report(soak, member, device, MORI_SOAK_SLOW,
			 pace->times[count % MORI_PACE_INTERVALS], 1 - high / pace->best, detail);
}

/* A peer cannot make the list grow without end. */
static json_t *find_device(const struct mori_soak *soak, int member, const char *name)
{
	json_t *devices = mori_fact(mori_team_node(soak->team, member), SOAK_DEVICES);

	return json_array_size(devices) < MAX_DEVICES ? mori_soak_device(devices, name) : NULL;
}

static void take_readings(const struct mori_soak *soak, int member, const json_t *seen)
{
	json_t *device = find_device(soak, member, mori_fact_text(seen, SOAKED_NAME, "?"));

	if (!device)
		return;
	if (mori_fact_true(seen, SOAKED_IS_GPU))
		mori_fact_set_bool(device, SOAKED_IS_GPU, true);
	/* Counts add up, so only the last read covers the whole soak. */
	if (mori_fact(seen, SOAKED_COUNTED))
		mori_fact_set_bool(device, SOAKED_COUNTED, mori_fact_true(seen, SOAKED_COUNTED));
	if (mori_fact_real(seen, SOAKED_CELSIUS, -INFINITY) >
	    mori_fact_real(device, SOAKED_CELSIUS, -INFINITY))
		mori_fact_set_real(device, SOAKED_CELSIUS,
				   mori_fact_real(seen, SOAKED_CELSIUS, -1));
	if (mori_fact_count(seen, SOAKED_NO_CELSIUS) > 0)
		mori_fact_set_int(device, SOAKED_NO_CELSIUS,
				  mori_fact_count(device, SOAKED_NO_CELSIUS) +
					  MIN(mori_fact_count(seen, SOAKED_NO_CELSIUS), INT_MAX));
	for (enum mori_soak_kind kind = 0; kind < MORI_SOAK_KINDS; kind++) {
		json_t *event = mori_soak_event(seen, kind);

		if (event)
			mori_soak_report(soak, member, device, kind,
					 mori_fact_real(event, SEEN_FIRST, mori_soak_elapsed(soak)),
					 MIN(mori_fact_real(event, SEEN_AMOUNT, 1), 1e18),
					 mori_fact_text(event, SEEN_DETAIL, NULL));
	}
}

static void take_gpu(const struct mori_soak *soak, int member, const json_t *record,
		     struct mori_pace *pace)
{
	json_t *device = find_device(soak, member, mori_fact_text(record, SPEED_PCI, "?"));
	const char *idle =
		mori_fact_text(record, SPEED_BUSY, mori_fact_text(record, SPEED_UNOPENED, NULL));

	if (!device)
		return;
	mori_fact_set_bool(device, SOAKED_IS_GPU, true);
	if (idle)
		mori_fact_set_text(device, SOAKED_IDLE, idle);
	if (mori_fact(record, SPEED_WRONG))
		mori_soak_report(soak, member, device, MORI_SOAK_WRONG, mori_soak_elapsed(soak), 1,
				 mori_fact_text(record, SPEED_WRONG, "?"));
	if (mori_fact(record, SPEED_ERROR))
		mori_soak_report(soak, member, device, MORI_SOAK_FAILED, mori_soak_elapsed(soak), 1,
				 mori_fact_text(record, SPEED_ERROR, "?"));
	if (mori_fact_real(record, SPEED_MEMORY, -1) > 0)
		mori_soak_count_interval(soak, member, device, pace,
					 mori_fact_real(record, SPEED_MEMORY, -1));
}

/* Returns whether any node is left. */
static bool sample(struct mori_soak *soak, const char *operation,
		   struct mori_pace (*paces)[MORI_MAX_LOADED_GPUS])
{
	bool any = false;

	for (int m = 0; m < soak->team->count; m++)
		soak->requests[m] = json_object();
	mori_soak_call(soak, operation);
	for (int m = 0; m < soak->team->count; m++) {
		json_t *node = mori_team_node(soak->team, m), *reply = soak->replies[m];

		if (!reply)
			continue;
		any = true;
		mori_fact_set_real(node, SOAK_SECONDS, mori_soak_elapsed(soak));
		if (mori_json(reply, "no_gpus"))
			mori_fact_set_text(node, SOAK_NO_GPUS,
					   mori_json_text(reply, "no_gpus", "?"));
		mori_each(seen, mori_json(reply, "devices"))
			take_readings(soak, m, seen);
		mori_each(event, mori_json(reply, "gpus"))
			take_gpu(soak, m, mori_json(event, "record"),
				 &paces[m][(size_t)mori_json_int(event, "worker", 0) %
					   MORI_MAX_LOADED_GPUS]);
	}
	return any;
}

/* Whichever team comes first shows it. A log gets a line now and then. */
static void show_progress(const struct mori_soak *soak)
{
	struct plan *plan = soak->team->context;
	char done[MORI_DURATION_SIZE], total[MORI_DURATION_SIZE];
	bool shown = mori_progress_is_shown();
	double elapsed = mori_soak_elapsed(soak);

	pthread_mutex_lock(&plan->lock);
	if (elapsed >= plan->shown_at + (shown ? MORI_SOAK_INTERVAL : LOG_LINE_SECONDS)) {
		plan->shown_at = elapsed;
		(shown ? mori_progress : mori_complain)("%s of %s soaked, %d event%s so far",
							mori_duration_text(elapsed, done),
							mori_duration_text(plan->seconds, total),
							plan->events, plan->events == 1 ? "" : "s");
	}
	pthread_mutex_unlock(&plan->lock);
}

static void soak_team(const struct mori_team *team)
{
	MORI_AUTO_FREE struct mori_soak *soak = mori_alloc(1, sizeof(*soak));
	struct mori_pace paces[MORI_MAX_TEAM][MORI_MAX_LOADED_GPUS] = { 0 };
	const struct plan *plan = team->context;

	soak->team = team;
	soak->start = mori_now();
	for (int m = 0; m < team->count; m++) {
		mori_fact_set_int(mori_team_node(team, m), SOAK_START, time(NULL));
		mori_fact_set_real(mori_team_node(team, m), SOAK_WANTED, plan->seconds);
		mori_fact_set(mori_team_node(team, m), SOAK_DEVICES, json_array());
	}
	mori_flows_choose(soak);
	for (bool any = sample(soak, "soak-start", paces);
	     any && !mori_interrupts() && mori_soak_elapsed(soak) < plan->seconds;
	     any = sample(soak, "soak-sample", paces)) {
		if (!mori_flows_run(soak))
			poll(NULL, 0, (int)(MORI_SOAK_INTERVAL * 1000));
		show_progress(soak);
	}
	sample(soak, "soak-stop", paces);
	for (int m = 0; m < team->count; m++)
		json_decref(soak->replies[m]);
}

void mori_survey_soak(struct mori_survey *survey, double seconds)
{
	struct plan plan = { seconds, PTHREAD_MUTEX_INITIALIZER };
	char total[MORI_DURATION_SIZE];

	mori_interrupt_catch();
	mori_progress_end();
	mori_complain("soaking for %s; Ctrl-C reports early", mori_duration_text(seconds, total));
	mori_teams_run(survey, &(struct mori_teamwork){ soak_team, &plan, SOAK_SKIPPED });
}
