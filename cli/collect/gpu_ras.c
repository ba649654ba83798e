#include "cli/collect/gpu_ras.h"

#include <errno.h>

#define ACA_PREFIX "aca_"
#define COUNT_SUFFIX "_err_count"

static const struct {
	const char *label;
	enum mori_fact sum, blocks;
	bool optional;
} kinds[] = {
	{ "ue:", RAS_UNCORRECTABLE, RAS_UNCORRECTABLE_IN },
	{ "ce:", RAS_CORRECTED, RAS_CORRECTED_IN },
	{ "de:", RAS_DEFERRED, RAS_DEFERRED_IN, .optional = true },
};

/* A driver has either aca_BLOCK or BLOCK_err_count. */
char *mori_ras_block_of(const char *name)
{
	int length = (int)strlen(name) - (int)strlen(COUNT_SUFFIX);

	if (mori_starts_with(name, ACA_PREFIX))
		return mori_format("%s", name + strlen(ACA_PREFIX));
	if (length > 0 && !strcmp(name + length, COUNT_SUFFIX))
		return mori_format("%.*s", length, name);
	return NULL;
}

/* Returns -ENOENT without such a line, and -EINVAL if it has no count. */
static long find_count(const char *text, const char *label)
{
	long count;

	mori_each_word(line, text, "\n")
		if (mori_starts_with(line, label))
			return mori_parse_long(mori_trim(line + strlen(label)), 0, LONG_MAX, &count)
				       ? -EINVAL
				       : count;
	return -ENOENT;
}

bool mori_ras_add_counts(const char *block, const char *text, json_t *readings)
{
	long counts[ARRAY_SIZE(kinds)];

	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		counts[i] = find_count(text, kinds[i].label);
		if (counts[i] == -ENOENT && kinds[i].optional)
			counts[i] = 0;
		if (counts[i] < 0)
			return false;
	}
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		const char *blocks = mori_fact_text(readings, kinds[i].blocks, "");
		long sum = MAX(mori_fact_int(readings, kinds[i].sum, -1), 0);

		mori_fact_set_int(readings, kinds[i].sum, sum + MIN(counts[i], LONG_MAX - sum));
		if (counts[i])
			mori_fact_set_format(readings, kinds[i].blocks, "%s%s%s", blocks,
					     *blocks ? ", " : "", block);
	}
	return true;
}

/* A row is "0x0001a2b3 : 0x00001000 : R": the page, its size and its state. */
void mori_ras_count_bad_pages(const char *text, json_t *readings)
{
	long retired = 0, pending = 0, failed = 0;

	mori_each_word(row, text, "\n") {
		char state[3] = "";

		if (!*row)
			continue;
		if (sscanf(row, "0x%*[0-9a-f] : 0x%*[0-9a-f] : %2s", state) != 1 || state[1] ||
		    !strchr("RPF", *state)) {
			mori_fact_set_unread(readings, READING_BAD_PAGES,
					     "ras/gpu_vram_bad_pages has the row '%.40s'", row);
			return;
		}
		retired += *state == 'R';
		pending += *state == 'P';
		failed += *state == 'F';
	}
	mori_fact_set_int(readings, BAD_PAGES_RETIRED, retired);
	mori_fact_set_int(readings, BAD_PAGES_PENDING, pending);
	mori_fact_set_int(readings, BAD_PAGES_FAILED, failed);
}
