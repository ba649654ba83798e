/* Rails that are slower than in the snapshot given with --baseline, and which end is the cause. */
#include "cli/rules/rules.h"

#define TOLERATED_LOSS 0.10
/* A software device's speed is that of a CPU which has other work. */
#define SOFTWARE_TOLERATED_LOSS 0.50

/* A port's timed probes that have a figure in the baseline, as sender and as receiver. */
struct record {
	int kept[2], lost[2];
};

struct comparison {
	json_t *figures; /* the baseline's, by key */
	struct record *ports;
};

static bool is_timed(const struct mori_probe *probe)
{
	return probe->kind == MORI_BANDWIDTH && probe->figure > 0;
}

/* New text that is the same for a probe in both runs. */
static char *key_of(const struct mori_run *run, const struct mori_probe *probe, bool with_nodes)
{
	return mori_format("%s/%s %s/%s %d %d", with_nodes ? mori_port_node(run, probe->from) : "",
			   run->mesh.ports[probe->from].name,
			   with_nodes ? mori_port_node(run, probe->to) : "",
			   run->mesh.ports[probe->to].name, probe->gpu,
			   mori_probe_is_local(&run->mesh, probe));
}

static double old_figure(const struct mori_run *run, const struct comparison *comparison,
			 const struct mori_probe *probe)
{
	MORI_AUTO_FREE char *key = key_of(run, probe, !mori_both_have_one_node(run));

	return json_real_value(json_object_get(comparison->figures, key));
}

static double tolerance_of(const struct mori_mesh *mesh, const struct mori_probe *probe)
{
	return mesh->ports[probe->from].software ? SOFTWARE_TOLERATED_LOSS : TOLERATED_LOSS;
}

static struct comparison compare(const struct mori_run *run)
{
	const struct mori_mesh *old = &run->baseline->mesh, *mesh = &run->mesh;
	struct comparison comparison = { json_object(),
					 mori_alloc(mesh->port_count, sizeof(struct record)) };

	for (int i = 0; i < old->probe_count; i++) {
		MORI_AUTO_FREE char *key =
			key_of(run->baseline, &old->probes[i], !mori_both_have_one_node(run));

		if (is_timed(&old->probes[i]))
			mori_json_set_real(comparison.figures, key, old->probes[i].figure);
	}
	for (int i = 0; i < mesh->probe_count; i++) {
		const struct mori_probe *probe = &mesh->probes[i];
		double then = is_timed(probe) ? old_figure(run, &comparison, probe) : 0;
		bool lost = probe->figure < (1 - tolerance_of(mesh, probe)) * then;

		for (int end = 0; end < 2 && then > 0 && !probe->gpu; end++) {
			struct record *record = &comparison.ports[end ? probe->to : probe->from];

			record->lost[end] += lost;
			record->kept[end] += !lost;
		}
	}
	return comparison;
}

/* Negative if the port kept its speed with some partner; positive if it is slower with all. */
static int suspicion_of(const struct comparison *comparison, const struct mori_probe *rail, int end)
{
	const struct record *record = &comparison->ports[end ? rail->to : rail->from];

	if (rail->gpu)
		return 0;
	return record->kept[end] ? -1 : record->lost[end] > 1;
}

static void report_loss(struct mori_case *c, const struct comparison *comparison,
			const struct mori_probe *rail, double old)
{
	int sender = suspicion_of(comparison, rail, 0),
	    receiver = suspicion_of(comparison, rail, 1);
	int near = sender >= receiver ? rail->from : rail->to;
	int far = rail->from + rail->to - near;
	const char *verdict = "no other probe tells which end is the cause";

	if (sender != receiver)
		verdict = MAX(sender, receiver) > 0
				  ? "this end is slower with other partners too"
				  : "the other end kept its speed with other partners";
	else if (sender)
		verdict = sender < 0 ? "both ends kept their speed with other partners"
				     : "both ends are slower with other partners too";
	mori_case_at_port(c, near);
	mori_warn(c, "its rail %s %s/%s lost %.0f%%: from %.4g to %.4g Gb/s",
		  near == rail->from ? "to" : "from", mori_port_node(c->run, far),
		  c->run->mesh.ports[far].name, 100 * (1 - rail->figure / old), old, rail->figure);
	mori_warn(c, "%s", verdict);
	mori_name_culprit(c, sender != receiver ? "nic" : sender < 0 ? "pair" : "either-end");
}

static void judge_rail(struct mori_case *c, const struct comparison *comparison,
		       const struct mori_probe *rail)
{
	double old = old_figure(c->run, comparison, rail),
	       tolerance = tolerance_of(&c->run->mesh, rail);

	mori_case_at_port(c, rail->from);
	if (!old)
		mori_unknown(c, "the baseline has no figure for its rail");
	else if (!is_timed(rail))
		mori_unknown(c, "its rail carried %.4g Gb/s in the baseline, and has no figure now",
			     old);
	else if (rail->figure < (1 - tolerance) * old)
		report_loss(c, comparison, rail, old);
	else
		mori_pass(c, "its rail has not lost over %.0f%% since the baseline",
			  100 * tolerance);
}

static void rails_kept_their_speed(struct mori_case *c)
{
	const struct mori_mesh *mesh = &c->run->mesh;
	struct comparison comparison;
	bool any = false;

	if (!c->run->baseline || (!mesh->probe_count && !c->run->baseline->mesh.probe_count))
		return;
	if (mesh->probe_count && c->run->baseline->mesh.probe_count &&
	    (mesh->tcp != c->run->baseline->mesh.tcp ||
	     mesh->perftest != c->run->baseline->mesh.perftest)) {
		mori_unknown(c, "the baseline was measured with another transport or engine");
		return;
	}
	comparison = compare(c->run);
	for (int i = 0; i < mesh->probe_count; i++) {
		if (mesh->probes[i].kind == MORI_BANDWIDTH && mesh->probes[i].rail) {
			judge_rail(c, &comparison, &mesh->probes[i]);
			any = true;
		}
	}
	json_decref(comparison.figures);
	free(comparison.ports);
	if (!any)
		mori_skip(c,
			  "no rail was measured; 'mori check PEER --baseline FILE' compares them");
}

const struct mori_rule mori_fabric_baseline_rules[] = {
	{ "fabric.baseline", MORI_PER_RUN, rails_kept_their_speed,
	  "with --baseline: a rail can lose a tenth and still be above its floor",
	  "see what changed under host.baseline; if nothing did, check the rail's cables and switch "
	  "ports",
	  "pcie.link,nic.rate,nic.mtu" },
	{ 0 },
};
