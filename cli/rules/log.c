/* The events of the kernel log, or of the logs given in its place. */
#include "cli/rules/log.h"

#include <math.h>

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
	json_t *named = mori_node_nic(node, device);

	if (named || (named = mori_fact_find(node, NODE_NICS, DEVICE_PCI, device)))
		return named;
	mori_each_fact(nic, node, NODE_NICS)
		if (mori_same(basename(mori_fact_text(nic, DEVICE_NODE, "/?")), device) ||
		    (json_array_size(mori_fact(nic, NIC_PORTS)) > 1 &&
		     same_slot(device, mori_fact_text(nic, DEVICE_PCI, ""))))
			return nic;
	return NULL;
}

/* Many lines name no device, and a desktop's own faults must not fail a check over TCP. */
static bool may_concern_jobs(const struct mori_case *c)
{
	mori_each_fact(gpu, c->node, NODE_GPUS)
		if (mori_gpu_serves_jobs(c->run, c->node, gpu))
			return true;
	return mori_has_hardware_nic(c->node) ||
	       mori_fact_true(mori_fact(c->node, NODE_LOG), LOG_GIVEN);
}

/* Points the case at the event's device, and returns the worst that a fault of it can be. */
static enum mori_severity locate(struct mori_case *c, const json_t *event, const char **remark)
{
	const char *device = mori_fact_text(event, EVENT_DEVICE, NULL);
	json_t *nic = device ? mori_log_find_nic(c->node, device) : NULL;
	json_t *gpu = mori_fact_find(c->node, NODE_GPUS, DEVICE_PCI, device);

	c->device = nic ? mori_fact_text(nic, NIC_NAME, device) : device;
	c->nic = nic;
	if (mori_fact_true(nic, NIC_FABRIC))
		return MORI_FAIL;
	if (nic || mori_fact_false(event, EVENT_CONCERNS_FABRIC) || !may_concern_jobs(c) ||
	    (gpu && !mori_gpu_serves_jobs(c->run, c->node, gpu))) {
		*remark = "; jobs do not use this device";
		return MORI_INFO;
	}
	if (!device || mori_fact_true(event, EVENT_CONCERNS_FABRIC) ||
	    mori_node_pci(c->node, device))
		return MORI_FAIL;
	/* The device has vanished, or the log is another machine's. */
	*remark = "; this node does not list the device";
	return mori_fact_true(event, EVENT_OUR_DRIVER) ? MORI_FAIL : MORI_WARN;
}

/* A hung NIC can leave its port looking active, but then its lines keep coming. */
static bool port_works(const struct mori_case *c, const json_t *event)
{
	return mori_fact_is(c->nic, NIC_STATE, "ACTIVE") &&
	       (mori_fact_count(event, EVENT_COUNT) < REPEATS ||
		mori_fact_int(event, EVENT_AGE, -1) > SETTLING_TIME);
}

static bool kfd_has_every_gpu(const struct mori_case *c)
{
	mori_each_amd_gpu(gpu, c) {
		if (mori_fact_count(gpu, GPU_PARTITIONS) < 1)
			return false;
	}
	return mori_has_amd_gpu(c);
}

/* A given log may be another boot's, unless its last line falls within setup's runs. */
static bool setup_explains(const struct mori_case *c, const json_t *event, bool own_log)
{
	const json_t *flaps = mori_fact(c->nic, NIC_SETUP_FLAPS);
	long uptime = mori_fact_int(event, EVENT_UPTIME, -1);

	return flaps && mori_fact_is(event, EVENT_ID, "link-down") &&
	       (own_log || (uptime >= mori_fact_int(flaps, FLAPS_FIRST, LONG_MAX) &&
			    uptime <= mori_fact_int(flaps, FLAPS_LAST, -1))) &&
	       MAX(mori_fact_count(event, EVENT_COUNT), 0) - REPEATS <
		       mori_fact_count(flaps, FLAPS_COUNT);
}

/* The evidence that the fault is over, or NULL. A given log may be another machine's. */
static const char *why_over(const struct mori_case *c, const json_t *event, unsigned int flags,
			    bool own_log)
{
	if (mori_fact_true(event, EVENT_RECOVERED))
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
		if (mori_fact_real(nic, NIC_GBPS, -1) > mori_fact_real(c->nic, NIC_GBPS, INFINITY))
			return true;
	return c->nic && !mori_fact_is(c->nic, NIC_STATE, "ACTIVE");
}

/* Whether healthy nodes log as much. */
static bool is_normal(const struct mori_case *c, const json_t *event, unsigned int flags,
		      bool own_log)
{
	return (flags & MORI_LINE_ON_BARE_METAL && mori_fact_true(c->node, HOST_VIRTUAL_MACHINE) &&
		mori_has_hardware_nic(c->node)) ||
	       (flags & MORI_LINE_IF_PORT_SLOW && !port_is_slow(c)) ||
	       (flags & MORI_LINE_IF_MANY && mori_fact_count(event, EVENT_ERRORS) < MANY_ERRORS) ||
	       (flags & MORI_LINE_NOT_AT_BOOT && own_log &&
		mori_fact_int(event, EVENT_UPTIME, LONG_MAX) < SETTLING_TIME);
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
	/* A log from --log is judged whatever its age. */
	bool own_log = !mori_fact_true(mori_fact(c->node, NODE_LOG), LOG_GIVEN);
	const char *over = why_over(c, event, pattern->flags, own_log);

	if (mori_fact_true(event, EVENT_REBOOTED)) {
		*remark = "; the node has rebooted since";
		return MORI_INFO;
	}
	*remark = over ? over : "";
	if ((over && !(pattern->flags & MORI_LINE_WARNS_WHEN_OVER)) ||
	    is_normal(c, event, pattern->flags, own_log))
		return MORI_INFO;
	if (over || (own_log && pattern->flags & MORI_LINE_ONE_JOB))
		status = MIN(status, MORI_WARN);
	if (pattern->flags & MORI_LINE_IF_REPEATED && mori_fact_count(event, EVENT_COUNT) < REPEATS)
		status = lower(status);
	if (own_log && (over || !(pattern->flags & MORI_LINE_LASTS)) &&
	    mori_fact_int(event, EVENT_AGE, -1) > DAY)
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
	static const struct {
		enum mori_fact seconds;
		const char *words;
	} clocks[] = { { EVENT_AGE, " ago" },
		       { EVENT_BEFORE_END, " before the log ends" },
		       { EVENT_UPTIME, " after boot" } };
	long count = mori_fact_int(event, EVENT_COUNT, 1);

	if (mori_fact_count(event, EVENT_ERRORS) > count)
		mori_text_add(text, "%ld errors, logged ", mori_fact_count(event, EVENT_ERRORS));
	mori_text_add(text, count == 1 ? "once" : "%ld times", count);
	for (size_t i = 0; i < ARRAY_SIZE(clocks); i++) {
		long seconds = mori_fact_int(event, clocks[i].seconds, -1);

		if (seconds < 0)
			continue;
		mori_text_add(text, count == 1 ? ", " : ", last ");
		add_duration(text, seconds);
		mori_text_add(text, "%s", clocks[i].words);
		return;
	}
}

static void report_event(struct mori_case *c, const json_t *event,
			 const struct mori_log_pattern *pattern)
{
	const char *place = "", *state = "";
	enum mori_severity worst = locate(c, event, &place), own = weigh(c, event, pattern, &state);
	MORI_AUTO_TEXT struct mori_text when = { 0 };

	add_count_and_age(&when, event);
	mori_find(c, MIN(own, worst), "%s (%s%s%s): \"%s\"", pattern->meaning, when.data, state,
		  place, mori_fact_text(event, EVENT_LINE, ""));
	if (MIN(own, worst) >= MORI_WARN)
		mori_fix(c, "%s", pattern->remedy);
}

/* Every rule but the first is this function: the patterns say which rule they belong to. */
static void log_is_clean(struct mori_case *c)
{
	bool any = false;

	mori_each_fact(event, mori_fact(c->node, NODE_LOG), LOG_EVENTS) {
		const struct mori_log_pattern *pattern =
			mori_log_pattern_named(mori_fact_text(event, EVENT_ID, NULL));

		if (pattern && mori_same(pattern->rule, c->rule->id) &&
		    (!(pattern->flags & MORI_LINE_IF_GIVEN) ||
		     mori_fact_true(mori_fact(c->node, NODE_LOG), LOG_GIVEN))) {
			report_event(c, event, pattern);
			any = true;
		}
	}
	if (!any && mori_fact_count(mori_fact(c->node, NODE_LOG), LOG_LINES))
		mori_pass(c, "the log has no such fault");
}

long mori_log_pcie_errors(const json_t *node, const char *address, long *uncorrected)
{
	long corrected = 0;

	*uncorrected = 0;
	mori_each_fact(event, mori_fact(node, NODE_LOG), LOG_EVENTS) {
		const struct mori_log_pattern *pattern =
			mori_fact_is(event, EVENT_DEVICE, address)
				? mori_log_pattern_named(mori_fact_text(event, EVENT_ID, NULL))
				: NULL;
		long count = MAX(MIN(mori_fact_count(event, EVENT_COUNT), INT_MAX), 0);

		if (!pattern || !(pattern->flags & MORI_LINE_FIRMWARE_FIRST) ||
		    mori_fact_true(event, EVENT_REBOOTED))
			continue;
		/* The firmware's record and the kernel's lines are of the same errors. */
		if (pattern->flags & MORI_LINE_UNCORRECTABLE &&
		    !mori_fact_true(event, EVENT_RECOVERED))
			*uncorrected += count;
		else
			corrected = MAX(corrected, count);
	}
	return MAX(corrected, *uncorrected);
}

static void log_was_read(struct mori_case *c)
{
	const char *source = mori_fact_text(mori_fact(c->node, NODE_LOG), LOG_SOURCE, "the log");
	long lines = mori_fact_count(mori_fact(c->node, NODE_LOG), LOG_LINES);

	if (!mori_fact_stored(c->node, NODE_LOG))
		return;
	if (!mori_known(c, c->node, NODE_LOG, "what the kernel logged"))
		mori_fix(c, "on the host: sudo dmesg | mori diagnose --log -");
	else if (!lines)
		mori_unknown(c, "%s is empty", source);
	else
		mori_pass(c, "read %ld line%s of %s", lines, lines == 1 ? "" : "s", source);
	mori_each_fact(event, mori_fact(c->node, NODE_LOG), LOG_EVENTS)
		if (!mori_log_pattern_named(mori_fact_text(event, EVENT_ID, NULL)) &&
		    !mori_job_knows_event(event))
			mori_unknown(c, "only a newer mori can judge \"%s\"",
				     mori_fact_text(event, EVENT_LINE, ""));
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
