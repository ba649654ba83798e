/* Applying, from the lock to the exit status. */
#include "cli/collect/setup_records.h"
#include "cli/setup/boot.h"
#include "runtime/base/root.h"

static bool choose_desired(const struct mori_setup *setup, struct mori_desired *desired)
{
	const struct mori_vendor_nic *nics = setup->reading.nics;

	*desired = mori_setup_desired(setup, nics[0].vendor);
	for (size_t i = 1; i < setup->reading.count; i++) {
		struct mori_policy other = mori_setup_desired(setup, nics[i].vendor).policy;

		if (other.roce_dscp == desired->policy.roce_dscp &&
		    other.roce_priority == desired->policy.roce_priority)
			continue;
		mori_setup_fail(
			setup,
			"%s gives the %s and %s NICs different classes, and a job has only one; "
			"use the keys without IONIC_. Nothing was changed",
			mori_json_text(setup->profile, "path", "the profile"), nics[0].vendor->name,
			nics[i].vendor->name);
		return false;
	}
	setup->printer->desired(setup, desired);
	return true;
}

struct change {
	struct mori_desired desired;
	struct mori_plan plan;
	json_t *wanted, *before;
	bool class_was_there; /* before this run, on most NICs */
};

static size_t count_carriers(const struct mori_setup *setup, struct mori_roce_class roce)
{
	size_t count = 0;

	mori_each_read_nic(nic, setup)
		count += nic->has_qos && mori_roce_class_is_carried(&nic->qos, roce);
	return count;
}

/* The class's CLASS_ORIGIN. NULL means that setup made it, so a later profile may replace it. */
static const char *origin_of(const struct mori_setup *setup, const struct change *change,
			     struct mori_roce_class roce)
{
	const char *earlier =
		mori_fact_text(mori_fact(setup->node, HOST_RECORDED_CLASS), CLASS_ORIGIN, NULL);
	const struct mori_desired *desired = &change->desired;
	bool confirmed = desired->source == MORI_DESIRED_PROFILE
				 ? !setup->at_boot
				 : desired->source == MORI_DESIRED_SITE && !desired->choice.guess;
	struct mori_roce_class recorded;

	if (mori_roce_class_recorded(setup->node, &recorded) &&
	    mori_roce_class_equal(recorded, roce))
		return confirmed && earlier ? "site" : earlier;
	if (desired->source == MORI_DESIRED_SITE)
		return confirmed ? "site" : "guess";
	return change->class_was_there ? "site" : NULL;
}

/* Only a class that the NICs were seen to carry is recorded for jobs. */
static bool record_class(const struct mori_setup *setup, const struct change *change)
{
	struct mori_choice now = mori_class_choose(setup->profile, setup->node);
	struct mori_roce_class roce = now.evidence == MORI_EVIDENCE_FORCED
					      ? now.roce
					      : mori_desired_class(&change->desired);
	struct mori_class class = mori_class_of_roce(roce);
	const char *origin = origin_of(setup, change, roce);
	json_t *record;

	if (!count_carriers(setup, roce))
		return true;
	record = mori_class_record(class.service_level, class.traffic_class);
	if (origin)
		mori_fact_set_text(record, CLASS_ORIGIN, origin);
	return mori_store_record_class(setup,
				       mori_fact_set(setup->node, HOST_RECORDED_CLASS, record));
}

static void roll_back(struct mori_setup *setup, const struct change *change, const json_t *class)
{
	if (!mori_setup_go_back(setup, change->before, class) || !mori_journal_close(setup, NULL))
		return;
	if (mori_setup_report_unread(setup, change->before)) {
		mori_setup_set_result(setup, "not-restored");
		return;
	}
	mori_setup_set_result(setup, "rolled-back");
	mori_setup_fail(setup, "rolled back: every NIC is as it was before");
}

/* The boot unit only repeats an earlier run, whose journal must stay the one to undo. */
static bool execute(struct mori_setup *setup, const struct change *change)
{
	MORI_AUTO_JSON json_t *class = json_incref(mori_fact(setup->node, HOST_RECORDED_CLASS));
	bool begun, done;

	mori_setup_defer_signals();
	begun = mori_journal_begin(setup, change->before);
	done = begun && mori_setup_apply(setup, &change->plan, change->wanted) &&
	       record_class(setup, change) &&
	       (setup->at_boot ? mori_journal_close(setup, NULL) : mori_journal_commit(setup));
	if (begun && !done)
		roll_back(setup, change, class);
	if (!done)
		return false;
	mori_setup_set_result(setup, "applied");
	mori_setup_info(setup, "Applied and read back%s.",
			setup->at_boot ? "" : "; 'mori setup --undo' takes it back");
	setup->printer->applied(setup, &change->plan);
	return true;
}

/* With no step on a NIC, the run counts for --undo only if it changes the boot files. */
static bool only_persist(struct mori_setup *setup, const struct change *change)
{
	MORI_AUTO_JSON json_t *before = mori_boot_files(setup), *no_states = json_array();
	MORI_AUTO_JSON json_t *after = NULL;
	bool begun = mori_journal_begin(setup, no_states);
	bool done = begun && record_class(setup, change) && mori_setup_persist(setup);

	after = mori_boot_files(setup);
	if (begun)
		done &= json_equal(before, after) ? mori_journal_close(setup, NULL)
						  : mori_journal_commit(setup);
	return done;
}

static void remind_of_boot(const struct mori_setup *setup)
{
	if (!setup->at_boot)
		mori_setup_info(
			setup,
			mori_root_exists(setup->target.node.root, MORI_UNIT)
				? "The boot unit still has its earlier profile; --persist renews it."
				: "A reboot loses these settings, unless you add --persist.");
}

static int finish(struct mori_setup *setup, const struct change *change)
{
	bool has_gap = mori_plan_has_remark(&change->plan, MORI_REMARK_GAP), done = true;
	int status = has_gap ? MORI_EXIT_INCOMPLETE : MORI_EXIT_OK;

	if (setup->dry_run) {
		mori_setup_set_result(setup, "planned");
		mori_setup_info(setup, "This was a dry run; nothing was changed.");
		return setup->persist && !mori_setup_persist(setup) ? MORI_EXIT_FAILED : status;
	}
	if (!change->plan.step_count) {
		mori_setup_set_result(setup, "unchanged");
		if (setup->persist && setup->reading.count)
			done = only_persist(setup, change);
		else
			done = setup->persist ? mori_setup_persist(setup)
					      : record_class(setup, change);
	} else if (!execute(setup, change)) {
		return MORI_EXIT_FAILED;
	} else if (setup->persist) {
		done = mori_setup_persist(setup);
	} else {
		remind_of_boot(setup);
	}
	done &= mori_links_await(setup);
	setup->finished = true;
	return done ? status : MORI_EXIT_FAILED;
}

static bool fabric_is_certain(const struct mori_setup *setup)
{
	if (!json_array_size(setup->tied_lists))
		return true;
	mori_setup_fail(setup, "it is a tie which NICs form the fabric, so nothing was changed. "
			       "Choose one of:");
	mori_each(choice, setup->tied_lists)
		mori_setup_fail(setup, "  mori setup --devices %s", mori_json_text(choice, "", ""));
	return false;
}

static void remark_on_class(const struct mori_setup *setup, struct change *change)
{
	const struct mori_desired *desired = &change->desired;
	struct mori_roce_class recorded;
	MORI_AUTO_FREE char *doubt = NULL;

	if (desired->source == MORI_DESIRED_DEFAULTS &&
	    mori_roce_class_recorded(setup->node, &recorded) &&
	    mori_roce_class_equal(recorded, mori_desired_class(desired)))
		mori_plan_remark(&change->plan, MORI_REMARK_NOTE, NULL,
				 "the last setup here ended with DSCP %d on priority %d, so that "
				 "class is used again; a profile can state another",
				 recorded.dscp, recorded.priority);
	if (desired->source != MORI_DESIRED_SITE || !desired->choice.guess)
		return;
	doubt = mori_choice_doubt(&desired->choice);
	mori_plan_remark(&change->plan, MORI_REMARK_NOTE, NULL, "%s; " MORI_SETTLE_GUESS, doubt);
}

/* Minutes may pass between a fleet's plan and this node's turn. */
static bool is_as_approved(const struct mori_setup *setup)
{
	static const char *const keys[] = { "class.roce_dscp", "class.roce_priority", "steps" };

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
		const json_t *approved = mori_json(setup->approved, keys[i]);

		if (approved && !json_equal(approved, mori_json(setup->out, keys[i]))) {
			mori_setup_fail(
				setup,
				"its plan is no longer the one that was shown, so it was not applied; run this again");
			return false;
		}
	}
	return true;
}

static int plan_and_apply(struct mori_setup *setup)
{
	struct change change = { .plan.force = setup->force };
	int status = fabric_is_certain(setup) ? MORI_EXIT_OK : MORI_EXIT_FAILED;

	if (!status && setup->reading.count && !setup->dry_run)
		status = mori_store_lock(setup);
	if (!status && setup->reading.count)
		status = mori_setup_recover(setup);
	/* The users and the recorded class may have changed while we waited for the lock. */
	if (!status)
		status = mori_setup_find_nics(setup);
	if (status)
		return status;
	mori_boot_recognise(setup);
	setup->reading.for_setup = true;
	mori_setup_read(setup);
	mori_setup_read_site(setup);
	if (setup->reading.count && !choose_desired(setup, &change.desired))
		return MORI_EXIT_USAGE;
	mori_setup_remark_on_nics(setup, &change.plan);
	remark_on_class(setup, &change);
	mori_setup_guard_unit(setup, &change.plan);
	change.class_was_there = 2 * count_carriers(setup, mori_desired_class(&change.desired)) >
				 setup->reading.count;
	mori_setup_want(setup, &change.plan, &change.wanted, &change.before);
	mori_setup_plan(setup, change.wanted, &change.plan);
	if (change.plan.step_count && mori_store_is_ephemeral(setup))
		mori_plan_remark(
			&change.plan, MORI_REMARK_NOTE, NULL,
			"the journal will not outlive this container, and --undo needs it; "
			"mount the host's " MORI_STORE " (-v " MORI_STORE ":" MORI_STORE ")");
	status = mori_setup_propose(setup, &change.plan) && is_as_approved(setup)
			 ? finish(setup, &change)
			 : MORI_EXIT_FAILED;
	mori_plan_free(&change.plan);
	json_decref(change.wanted);
	json_decref(change.before);
	return status;
}

int mori_setup_change(struct mori_setup *setup)
{
	int status = plan_and_apply(setup);

	/* A rollback flaps links too, and so does the undo of an unfinished run. */
	return mori_links_await(setup) ? status : MORI_EXIT_FAILED;
}
