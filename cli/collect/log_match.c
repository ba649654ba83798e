#include "cli/collect/log_match.h"

#include <ctype.h>
#include <limits.h>

#include "common/text.h"
#include "vendors/vendor.h"

#define SHORTEST_NEEDLE 7
#define NAME_BYTES "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"

/* Needles are numbered through the kernel's patterns and then the jobs' wordings. */
struct mori_log_matcher {
	struct mori_needles *needles;
	const struct mori_log_pattern **patterns;
	int pattern_count;
	unsigned long aer_status; /* of the firmware's latest PCIe error; all ones if not known */
};

struct search {
	const struct mori_log_matcher *matcher;
	const char *line, *at, *end;
	int number;
};

struct mori_log_matcher *mori_log_matcher_new(void)
{
	struct mori_log_matcher *matcher = mori_alloc(1, sizeof(*matcher));
	int count = 0;

	matcher->needles = mori_needles_new(SHORTEST_NEEDLE);
	mori_each_log_pattern(pattern) {
		matcher->patterns = mori_grow(matcher->patterns, count,
					      sizeof(const struct mori_log_pattern *));
		matcher->patterns[count] = pattern;
		mori_needles_add(matcher->needles, pattern->text, count++);
	}
	for (size_t i = 0; i < mori_job_wording_count; i++)
		mori_needles_add(matcher->needles, mori_job_wordings[i].text, count + (int)i);
	mori_job_teach_fields(matcher->needles);
	matcher->pattern_count = count;
	matcher->aer_status = ULONG_MAX;
	return matcher;
}

const struct mori_needles *mori_log_vocabulary(const struct mori_log_matcher *matcher)
{
	return matcher->needles;
}

void mori_log_matcher_free(struct mori_log_matcher *matcher)
{
	mori_needles_free(matcher->needles);
	free(matcher->patterns);
	free(matcher);
}

static bool names_nic_driver(const char *line)
{
	mori_each_vendor(vendor)
		if (strstr(line, vendor->name))
			return true;
	return strstr(line, "infiniband ");
}

static bool names_gpu_driver(const char *line)
{
	return strstr(line, "amdgpu") || strstr(line, "kfd") || strstr(line, "NVRM");
}

/* From "RAM=196592M, BAR=256M". */
static bool bar_is_small(const char *line)
{
	const char *memory = strstr(line, "RAM="), *bar = strstr(line, "BAR=");

	return memory && bar && strtoull(bar + 4, NULL, 10) < strtoull(memory + 4, NULL, 10);
}

static bool meets_conditions(const struct search *search, unsigned int flags, const char *end)
{
	return (!(flags & MORI_LINE_IF_SMALL_BAR) || bar_is_small(search->line)) &&
	       (!(flags & MORI_LINE_OF_NIC) || names_nic_driver(search->line)) &&
	       (!(flags & MORI_LINE_OF_GPU) || names_gpu_driver(search->line)) &&
	       (!(flags & MORI_LINE_IF_AER_FATAL) || search->matcher->aer_status == ULONG_MAX ||
		search->matcher->aer_status & strtoul(end, NULL, 16));
}

static enum mori_needle_wish on_needle(void *context, int number, const char *start,
				       const char *end)
{
	struct search *search = context;
	int wording = number - search->matcher->pattern_count;

	if (number == search->number && start >= search->at)
		return MORI_NEEDLE_OTHERS;
	if (wording < 0 ? meets_conditions(search, search->matcher->patterns[number]->flags, end)
			: mori_job_wordings[wording].detail != MORI_JOB_NUMBER ||
				  (*end >= '1' && *end <= '9'))
		*search = (struct search){ search->matcher, search->line, start, end, number };
	return search->number == number ? MORI_NEEDLE_LOWER : MORI_NEEDLE_OTHERS;
}

static bool is_hex_pair(const char *at)
{
	return isxdigit((unsigned char)at[0]) && isxdigit((unsigned char)at[1]);
}

/* Intel's IOMMU leaves the domain out, as in [41:00.0]; elsewhere that shape is a time of day. */
static bool find_address(const char *text, char *device)
{
	for (const char *colon = text; (colon = strchr(colon, ':')); colon++) {
		const char *bus = colon - 2, *domain;

		if (colon - text < 3 || !is_hex_pair(bus) || !is_hex_pair(colon + 1) ||
		    colon[3] != '.' || colon[4] < '0' || colon[4] > '7' ||
		    isalnum((unsigned char)colon[5]))
			continue;
		if (bus[-1] == '[' || bus[-1] == '=') {
			snprintf(device, MORI_LOG_DEVICE_SIZE, "0000:%.7s", bus);
			return true;
		}
		for (domain = bus - 1;
		     domain > text && bus - domain < 9 && isxdigit((unsigned char)domain[-1]);)
			domain--;
		if (bus[-1] == ':' && bus - domain > 4) {
			*(char *)mempcpy(device, domain, bus + 7 - domain) = '\0';
			return true;
		}
	}
	return false;
}

static bool find_name(const char *line, char *device)
{
	static const char *const leads[] = { "infiniband ", "/infiniband/", "/infiniband_verbs/" };

	for (size_t i = 0; i < ARRAY_SIZE(leads); i++) {
		const char *name = strstr(line, leads[i]);
		size_t length = name ? strspn(name += strlen(leads[i]), NAME_BYTES) : 0;

		if (length && length < MORI_LOG_DEVICE_SIZE) {
			*(char *)mempcpy(device, name, length) = '\0';
			return true;
		}
	}
	return false;
}

/* NVIDIA's driver leaves the function out, as in "Xid (PCI:0000:3b:00)". */
static bool find_xid_address(const char *at, char *device)
{
	const char *address = at + strlen("NVRM: Xid (PCI:");

	if (!mori_starts_with(at, "NVRM: Xid (PCI:") ||
	    strspn(address, "0123456789abcdef:") != strlen("0000:00:00"))
		return false;
	snprintf(device, MORI_LOG_DEVICE_SIZE, "%.10s.0", address);
	return true;
}

static void attribute(const char *line, struct mori_log_match *match)
{
	bool reported = match->pattern->flags & MORI_LINE_NAMES_SOURCE &&
			find_address(match->at, match->device);

	if (!reported && !find_address(line, match->device) && !find_name(line, match->device) &&
	    !find_xid_address(match->at, match->device))
		match->device[0] = '\0';
	match->our_driver = names_gpu_driver(line) || names_nic_driver(line);
}

/* From "20 new correctable hardware errors" or "EDAC MC0: 3 CE". Other lines are one error. */
static void count_errors(const char *line, struct mori_log_match *match)
{
	static const char *const units[] = { " new correctable", " correctable", " CE " };
	const char *unit = NULL, *digits;

	for (size_t i = 0; !unit && i < ARRAY_SIZE(units); i++)
		unit = strstr(line, units[i]);
	for (digits = unit; unit && digits > line && isdigit((unsigned char)digits[-1]);)
		digits--;
	match->errors = digits == unit ? 1 : MIN(strtol(digits, NULL, 10), INT_MAX);
	match->in_total = unit && strstr(unit, " in total ");
}

/* From "aer_status: 0x00000040, aer_mask: 0x00002000". */
static unsigned long unmasked_status(const char *digits)
{
	const char *mask = strstr(digits, "aer_mask: ");

	return strtoul(digits, NULL, 16) &
	       ~(mask ? strtoul(mask + strlen("aer_mask: "), NULL, 16) : 0);
}

bool mori_log_match(struct mori_log_matcher *matcher, const struct mori_haystack *line,
		    struct mori_log_match *match)
{
	struct search search = { matcher, line->text, .number = INT_MAX };

	mori_needles_search(matcher->needles, line, on_needle, &search);
	match->pattern = NULL;
	match->at = search.at;
	if (!search.at)
		return false;
	if (search.number >= matcher->pattern_count) {
		match->job.wording = &mori_job_wordings[search.number - matcher->pattern_count];
		match->job.at = search.at;
		match->job.end = search.end;
		return true;
	}
	match->pattern = matcher->patterns[search.number];
	attribute(line->text, match);
	if (match->pattern->flags & MORI_LINE_IF_MANY)
		count_errors(line->text, match);
	if (match->pattern->flags & MORI_LINE_AER_STATUS)
		matcher->aer_status = unmasked_status(search.end);
	return true;
}
