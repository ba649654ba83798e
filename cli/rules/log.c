/* The events of the kernel log, or of the logs given in its place. */
#include "cli/rules/log.h"

#include <math.h>
#include <stdlib.h>

#include "cli/collect/log_patterns.h"
#include "cli/rules/devices.h"
#include "cli/rules/job_causes.h"

#define MINUTE 60L
#define HOUR (60 * MINUTE)
#define DAY (24 * HOUR)
#define REPEATS 3
/* Sound memory corrects an error now and then. */
#define MANY_ERRORS 1000
/* Links go down and up while a node configures them. */
#define SETTLING_TIME (10 * MINUTE)

/* Without its function, so that a bond's second port finds the NIC. */
static bool same_slot(const char *a, const char *b)
{
	return strchr(a, '.') && !strncmp(a, b, strcspn(a, ".") + 1);
}

json_t *mori_log_find_nic(const json_t *node, const char *device)
{
	static const char *const keys[] = { "name", "pci" };
	json_t *nics = mori_json(node, "nics");

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		if (mori_json_find(nics, keys[i], device))
			return mori_json_find(nics, keys[i], device);
	mori_each(nic, nics)
		if (mori_same(basename(mori_json_text(nic, "device_node", "/?")), device) ||
		    (json_array_size(mori_json(nic, "ports")) > 1 &&
		     same_slot(device, mori_json_text(nic, "pci", ""))))
			return nic;
	return NULL;
}

/* Many lines name no device, and a desktop's own faults must not fail a check over TCP. */
static bool may_concern_jobs(const struct mori_case *c)
{
	mori_each(gpu, mori_json(c->node, "gpus"))
		if (mori_gpu_serves_jobs(c->run, c->node, gpu))
			return true;
	return mori_has_hardware_nic(c->node) || mori_json_true(c->node, "log.given");
}

/* Points the case at the event's device, and returns the worst that a fault of it can be. */
static enum mori_severity locate(struct mori_case *c, const json_t *event, const char **remark)
{
	const char *device = mori_json_text(event, "device", NULL);
	json_t *nic = device ? mori_log_find_nic(c->node, device) : NULL;
	json_t *gpu = mori_json_find(mori_json(c->node, "gpus"), "pci", device);

	c->device = nic ? mori_json_text(nic, "name", device) : device;
	c->nic = nic;
	if (mori_json_true(nic, "fabric"))
		return MORI_FAIL;
	if (nic || mori_json_false(event, "concerns_fabric") || !may_concern_jobs(c) ||
	    (gpu && !mori_gpu_serves_jobs(c->run, c->node, gpu))) {
		*remark = "; jobs do not use this device";
		return MORI_INFO;
	}
	if (!device || mori_json_true(event, "concerns_fabric") ||
	    json_object_get(mori_json(c->node, "pci"), device))
		return MORI_FAIL;
	/* It has vanished, or the log is another machine's. */
	*remark = "; this node does not list the device";
	return mori_json_true(event, "our_driver") ? MORI_FAIL : MORI_WARN;
}

/* A hung NIC can leave its port looking active, but then its lines keep coming. */
static bool port_works(const struct mori_case *c, const json_t *event)
{
	return mori_json_is(c->nic, "state", "ACTIVE") &&
	       (mori_json_int(event, "count", 0) < REPEATS ||
		mori_json_int(event, "age", 0) > SETTLING_TIME);
}

static bool kfd_has_every_gpu(const struct mori_case *c)
{
	mori_each_amd_gpu(gpu, c)
	{
		if (mori_json_int(gpu, "partitions", 0) < 1)
			return false;
	}
	return mori_has_amd_gpu(c);
}

/* A given log may be another boot's, unless its last line falls within setup's runs. */
static bool setup_explains(const struct mori_case *c, const json_t *event, bool own_log)
{
	const json_t *flaps = mori_json(c->nic, "setup_flaps");
	long uptime = mori_json_int(event, "uptime", -1);

	return flaps && mori_json_is(event, "id", "link-down") &&
	       (own_log || (uptime >= mori_json_int(flaps, "first", 0) &&
			    uptime <= mori_json_int(flaps, "last", 0))) &&
	       MAX(mori_json_int(event, "count", 0), 0) - REPEATS <
		       mori_json_int(flaps, "count", 0);
}

/* What shows that the fault is over, or NULL. A given log may be another machine's. */
static const char *why_over(const struct mori_case *c, const json_t *event, unsigned int flags,
			    bool own_log)
{
	if (mori_json_true(event, "recovered"))
		return "; it has recovered";
	if (setup_explains(c, event, own_log))
		return "; mori setup has flapped it";
	if (own_log && flags & MORI_LINE_UNLESS_ACTIVE && port_works(c, event))
		return "; its port is active now";
	if (own_log && flags & MORI_LINE_UNLESS_IN_KFD && kfd_has_every_gpu(c))
		return "; KFD has every GPU that jobs use";
	return NULL;
}

static bool port_is_slow(const struct mori_case *c)
{
	mori_each_fabric_nic(nic, c->node)
		if (mori_json_real(nic, "gbps", 0) > mori_json_real(c->nic, "gbps", INFINITY))
			return true;
	return c->nic && !mori_json_is(c->nic, "state", "ACTIVE");
}

/* Whether healthy nodes log as much. */
static bool is_normal(const struct mori_case *c, const json_t *event, unsigned int flags,
		      bool own_log)
{
	return (flags & MORI_LINE_ON_BARE_METAL &&
		mori_json_true(c->node, "host.virtual_machine") &&
		mori_has_hardware_nic(c->node)) ||
	       (flags & MORI_LINE_IF_PORT_SLOW && !port_is_slow(c)) ||
	       (flags & MORI_LINE_IF_MANY && mori_json_int(event, "errors", 0) < MANY_ERRORS) ||
	       (flags & MORI_LINE_NOT_AT_BOOT && own_log &&
		mori_json_int(event, "uptime", LONG_MAX) < SETTLING_TIME);
}

static enum mori_severity lower(enum mori_severity status)
{
	return status == MORI_FAIL ? MORI_WARN : MORI_INFO;
}

static enum mori_severity weigh(const struct mori_case *c, const json_t *event,
				const struct mori_log_pattern *pattern, const char **remark)
{
	enum mori_severity status = pattern->level == MORI_LINE_FAIL   ? MORI_FAIL
				    : pattern->level == MORI_LINE_WARN ? MORI_WARN
								       : MORI_INFO;
	/* Whoever gives a log is asking about what it holds, however old. */
	bool own_log = !mori_json_true(c->node, "log.given");
	const char *over = why_over(c, event, pattern->flags, own_log);

	if (mori_json_true(event, "rebooted")) {
		*remark = "; the node has rebooted since";
		return MORI_INFO;
	}
	*remark = over ? over : "";
	if ((over && !(pattern->flags & MORI_LINE_WARNS_WHEN_OVER)) ||
	    is_normal(c, event, pattern->flags, own_log))
		return MORI_INFO;
	if (over || (own_log && pattern->flags & MORI_LINE_ONE_JOB))
		status = MIN(status, MORI_WARN);
	if (pattern->flags & MORI_LINE_IF_REPEATED && mori_json_int(event, "count", 0) < REPEATS)
		status = lower(status);
	if (own_log && (over || !(pattern->flags & MORI_LINE_LASTS)) &&
	    mori_json_int(event, "age", 0) > DAY)
		status = lower(status);
	return status;
}

static void add_duration(struct mori_text *text, long seconds)
{
	if (seconds < 2 * MINUTE)
		mori_text_add(text, "%ld s", seconds);
	else if (seconds < 2 * HOUR)
		mori_text_add(text, "%ld min", seconds / MINUTE);
	else if (seconds < 2 * DAY)
		mori_text_add(text, "%ld h", seconds / HOUR);
	else
		mori_text_add(text, "%ld days", seconds / DAY);
}

static void add_count_and_age(struct mori_text *text, const json_t *event)
{
	static const char *const clocks[][2] = { { "age", " ago" },
						 { "before_end", " before the log ends" },
						 { "uptime", " after boot" } };
	long count = mori_json_int(event, "count", 1);

	if (mori_json_int(event, "errors", 0) > count)
		mori_text_add(text, "%ld errors, logged ", mori_json_int(event, "errors", 0));
	mori_text_add(text, count == 1 ? "once" : "%ld times", count);
	for (size_t i = 0; i < ARRAY_SIZE(clocks); i++) {
		if (!mori_json(event, clocks[i][0]))
			continue;
		mori_text_add(text, count == 1 ? ", " : ", last ");
		add_duration(text, mori_json_int(event, clocks[i][0], 0));
		mori_text_add(text, "%s", clocks[i][1]);
		return;
	}
}

static void report_event(struct mori_case *c, const json_t *event,
			 const struct mori_log_pattern *pattern)
{
	const char *place = "", *state = "";
	enum mori_severity worst = locate(c, event, &place), own = weigh(c, event, pattern, &state);
	struct mori_text when = { 0 };

	add_count_and_age(&when, event);
	mori_find(c, MIN(own, worst), "%s (%s%s%s): \"%s\"", pattern->meaning, when.data, state,
		  place, mori_json_text(event, "line", ""));
	if (MIN(own, worst) >= MORI_WARN)
		mori_fix(c, "%s", pattern->remedy);
	mori_text_free(&when);
}

/* Every rule but the first is this function: the patterns say which rule they belong to. */
static void log_is_clean(struct mori_case *c)
{
	bool any = false;

	mori_each(event, mori_json(c->node, "log.events")) {
		const struct mori_log_pattern *pattern =
			mori_log_pattern_named(mori_json_text(event, "id", NULL));

		if (pattern && mori_same(pattern->rule, c->rule->id) &&
		    (!(pattern->flags & MORI_LINE_IF_GIVEN) ||
		     mori_json_true(c->node, "log.given"))) {
			report_event(c, event, pattern);
			any = true;
		}
	}
	if (!any && mori_json_int(c->node, "log.lines", 0))
		mori_pass(c, "the log has no such fault");
}

long mori_log_pcie_errors(const json_t *node, const char *address, long *uncorrected)
{
	long corrected = 0;

	*uncorrected = 0;
	mori_each(event, mori_json(node, "log.events")) {
		const struct mori_log_pattern *pattern =
			mori_json_is(event, "device", address)
				? mori_log_pattern_named(mori_json_text(event, "id", NULL))
				: NULL;
		long count = MAX(MIN(mori_json_int(event, "count", 0), INT_MAX), 0);

		if (!pattern || !(pattern->flags & MORI_LINE_FIRMWARE_FIRST) ||
		    mori_json_true(event, "rebooted"))
			continue;
		/* The firmware's record and the kernel's lines are of the same errors. */
		if (pattern->flags & MORI_LINE_UNCORRECTABLE && !mori_json_true(event, "recovered"))
			*uncorrected += count;
		else
			corrected = MAX(corrected, count);
	}
	return MAX(corrected, *uncorrected);
}

static void log_was_read(struct mori_case *c)
{
	const char *source = mori_json_text(c->node, "log.source", "the log");
	long lines = mori_json_int(c->node, "log.lines", 0);

	if (!json_object_get(c->node, "log"))
		return;
	if (!mori_known(c, c->node, "log", "what the kernel logged"))
		mori_fix(c, "on the host: sudo dmesg | mori diagnose --log -");
	else if (!lines)
		mori_unknown(c, "%s is empty", source);
	else
		mori_pass(c, "read %ld line%s of %s", lines, lines == 1 ? "" : "s", source);
	mori_each(event, mori_json(c->node, "log.events"))
		if (!mori_log_pattern_named(mori_json_text(event, "id", NULL)) &&
		    !mori_job_knows_event(event))
			mori_unknown(c, "only a newer mori can judge \"%s\"",
				     mori_json_text(event, "line", ""));
}

#define READ_IT "read the lines around it: sudo dmesg -T"

const struct mori_rule mori_log_rules[] = {
	{ "kernel.log", MORI_PER_NODE, log_was_read,
	  "faults that have passed show only in the log; a clean one proves little" },
	{ "kernel.pcie", MORI_PER_NODE, log_is_clean,
	  "a PCIe fault comes before the faults of the devices behind it", READ_IT },
	{ "kernel.iommu", MORI_PER_NODE, log_is_clean, "a transfer that the IOMMU refuses is lost",
	  READ_IT, "kernel.pcie" },
	{ "kernel.heat", MORI_PER_NODE, log_is_clean,
	  "a NIC or a GPU that is hot or short of power slows down, then stops", READ_IT },
	{ "kernel.nic_firmware", MORI_PER_NODE, log_is_clean,
	  "when a NIC's firmware hangs or restarts, every connection through it is lost", READ_IT,
	  "kernel.pcie,kernel.heat" },
	{ "kernel.nic_queues", MORI_PER_NODE, log_is_clean,
	  "a job sees only an errno when a NIC refuses it; the log has the reason", READ_IT,
	  "kernel.pcie,kernel.iommu,kernel.nic_firmware" },
	{ "kernel.link", MORI_PER_NODE, log_is_clean,
	  "a link that flaps or sticks ends the jobs on its rail", READ_IT,
	  "kernel.pcie,kernel.heat,kernel.nic_firmware" },
	{ "kernel.gpu", MORI_PER_NODE, log_is_clean,
	  "a GPU that failed to start, hung or was reset takes its jobs with it", READ_IT,
	  "kernel.pcie" },
	{ "kernel.gpu_jobs", MORI_PER_NODE, log_is_clean,
	  "these point at a job and not at the hardware", READ_IT },
	{ "kernel.host", MORI_PER_NODE, log_is_clean,
	  "bad memory, a stuck CPU or a killed process stops a rank, and the others then time out",
	  READ_IT },
	{ 0 },
};
