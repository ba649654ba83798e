/*
 * Going to a state, forwards or back. Both read the NICs and plan from what is really there, so a
 * rollback needs no list of inverse steps, and a read-back is a plan that comes out empty.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "cli/setup/setup.h"
#include "vendors/link.h"

/* A step may fail once, or fail until another setting has been restored. */
#define RESTORE_ROUNDS 3

static volatile sig_atomic_t stop_signal, signal_count;

static void note_signal(int number)
{
	stop_signal = number;
	signal_count++;
}

int mori_setup_signals(void)
{
	return signal_count;
}

void mori_setup_defer_signals(void)
{
	static const int numbers[] = { SIGINT, SIGTERM, SIGQUIT, SIGHUP };
	struct sigaction action = { .sa_handler = note_signal, .sa_flags = SA_RESTART }, old;

	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++) {
		sigaction(numbers[i], &action, &old);
		/* Under nohup, the user has asked for the run to outlive the terminal. */
		if (numbers[i] == SIGHUP && old.sa_handler == SIG_IGN)
			sigaction(SIGHUP, &old, NULL);
	}
}

/* An ssh session without a terminal sends no signal when it ends; its pipes just close. */
const char *mori_setup_reason_to_stop(void)
{
	struct pollfd errors = { .fd = STDERR_FILENO };

	if (stop_signal)
		return stop_signal == SIGHUP ? "the terminal was lost" : "interrupted by a signal";
	if (poll(&errors, 1, 0) > 0 && (errors.revents & (POLLERR | POLLHUP)))
		return "the terminal was lost";
	return NULL;
}

/* A coordinator that is lost does not stop the run: its connection may cross a link that we flap.
 */
static const char *reason_to_stop(const struct mori_setup *setup)
{
	MORI_AUTO_JSON json_t *message = NULL;

	if (setup->coordinator && !mori_channel_receive(setup->coordinator, &message, 0) &&
	    mori_json_is(message, "do", "stop"))
		return "interrupted";
	return mori_setup_reason_to_stop();
}

static const struct mori_vendor_nic *find_nic(const struct mori_setup *setup, const json_t *state)
{
	mori_each_read_nic(nic, setup)
		if (mori_json_is(state, "pci", nic->pci) &&
		    mori_json_is(state, "vendor", nic->vendor->name))
			return nic;
	return NULL;
}

static void plan_nic(const struct mori_vendor_nic *nic, json_t *wanted, struct mori_plan *plan)
{
	json_t *settings = json_copy(nic->settings), *value;
	const char *name, *unread = NULL;

	json_object_foreach(wanted, name, value) {
		if (json_object_get(settings, name))
			json_object_set(settings, name, value);
		else if (!unread)
			unread = name;
	}
	if (unread)
		mori_plan_remark(plan, MORI_REMARK_GAP, nic->name,
				 "its setting '%s' cannot be read now: %s", unread,
				 !nic->has_qos && !nic->qos_never_set ? nic->qos_error.why
				 : !nic->has_dcqcn		      ? nic->dcqcn_error.why
						   : "its driver or tool no longer has it");
	nic->vendor->plan(plan, nic, settings);
	mori_link_plan(plan, nic, settings);
	json_decref(settings);
}

void mori_setup_plan(const struct mori_setup *setup, json_t *states, struct mori_plan *plan)
{
	mori_each(state, states) {
		const struct mori_vendor_nic *nic = find_nic(setup, state);

		if (nic)
			plan_nic(nic, json_object_get(state, "settings"), plan);
		else
			mori_plan_remark(plan, MORI_REMARK_GAP, mori_json_text(state, "name", "?"),
					 "there is no such RDMA device at %s any more",
					 mori_json_text(state, "pci", "?"));
	}
}

static int run_step(struct mori_setup *setup, const struct mori_plan *plan, size_t index,
		    const char *verb, struct mori_vendor_error *error)
{
	const struct mori_step *step = &plan->steps[index];
	int err;

	mori_setup_print(setup, MORI_SETUP_PROGRESS, "%s %zu/%zu  %s: %s", verb, index + 1,
			 plan->step_count, step->nic->name, step->text);
	mori_links_before_step(setup, step);
	/* The step's tool inherits this lock, and holds it even if we are killed. */
	fcntl(setup->tool_lock, F_SETFD, 0);
	err = step->run(&setup->reading.machine, step, error);
	fcntl(setup->tool_lock, F_SETFD, FD_CLOEXEC);
	mori_links_after_step(setup, step, !err);
	setup->tool_was_left |= err == -EINPROGRESS;
	return err;
}

static bool run_steps(struct mori_setup *setup, const struct mori_plan *plan)
{
	for (size_t i = 0; i < plan->step_count; i++) {
		const struct mori_step *step = &plan->steps[i];
		struct mori_vendor_error error = { 0 };
		const char *reason = reason_to_stop(setup);

		if (reason) {
			mori_setup_fail(setup, "%s before step %zu of %zu (%s: %s)", reason, i + 1,
					plan->step_count, step->nic->name, step->text);
			return false;
		}
		if (run_step(setup, plan, i, "step", &error)) {
			mori_setup_fail(setup, "step %zu of %zu failed (%s: %s): %s%s%s", i + 1,
					plan->step_count, step->nic->name, step->text, error.why,
					*error.fix ? "; " : "", error.fix);
			return false;
		}
	}
	return true;
}

static bool has_remark(const struct mori_plan *plan, const struct mori_remark *remark)
{
	for (size_t i = 0; plan && i < plan->remark_count; i++)
		if (!strcmp(plan->remarks[i].device, remark->device) &&
		    !strcmp(plan->remarks[i].text, remark->text))
			return true;
	return false;
}

/* Reports the steps and remarks of @rest that @foreseen lacks, and returns their number. */
static size_t report_rest(const struct mori_setup *setup, const struct mori_plan *rest,
			  const struct mori_plan *foreseen, const char *what)
{
	size_t count = rest->step_count;

	for (size_t i = 0; i < rest->step_count; i++)
		mori_setup_fail(setup, "%s: %s: %s", what, rest->steps[i].nic->name,
				rest->steps[i].text);
	for (size_t i = 0; i < rest->remark_count; i++) {
		if (has_remark(foreseen, &rest->remarks[i]))
			continue;
		mori_setup_fail(setup, "%s: %s: %s", what, rest->remarks[i].device,
				rest->remarks[i].text);
		count++;
	}
	return count;
}

bool mori_setup_apply(struct mori_setup *setup, const struct mori_plan *plan, json_t *wanted)
{
	struct mori_plan rest = { .force = true };
	const char *reason;
	size_t missing;

	if (!run_steps(setup, plan))
		return false;
	mori_setup_read(setup);
	mori_setup_plan(setup, wanted, &rest);
	missing = report_rest(setup, &rest, plan, "accepted, but not there when read back");
	mori_plan_free(&rest);
	reason = missing ? NULL : reason_to_stop(setup);
	if (reason)
		mori_setup_fail(setup, "%s after the last step", reason);
	return !missing && !reason;
}

/* A card whose tool hangs is given up, so that it does not hold back the others for long. */
static void run_all_steps(struct mori_setup *setup, const struct mori_plan *plan, bool *hung)
{
	for (size_t i = 0; i < plan->step_count; i++) {
		bool *given_up = &hung[plan->steps[i].nic - setup->reading.nics];
		struct mori_vendor_error error = { 0 };
		int err = *given_up ? 0 : run_step(setup, plan, i, "restore", &error);

		if (err)
			mori_setup_warn(setup, "%s", error.why);
		*given_up |= err == -ETIMEDOUT || err == -EINPROGRESS;
	}
}

bool mori_setup_restore(struct mori_setup *setup, json_t *states)
{
	bool *hung = mori_alloc(setup->reading.count, sizeof(*hung)), whole;
	struct mori_plan plan = { .force = true };

	for (int round = 0;; round++) {
		mori_setup_read(setup);
		mori_setup_plan(setup, states, &plan);
		if (round == RESTORE_ROUNDS || (!plan.step_count && !plan.remark_count))
			break;
		run_all_steps(setup, &plan, hung);
		mori_plan_free(&plan);
	}
	whole = !report_rest(setup, &plan, NULL, "could not be restored");
	mori_plan_free(&plan);
	free(hung);
	if (setup->tool_was_left)
		mori_setup_fail(setup,
				"a vendor's tool could not be ended, and may still change a NIC");
	return whole && !setup->tool_was_left;
}
