/*
 * The search hashes four bytes at every stride'th place of a line. Each needle is filed under that
 * many consecutive groups of four of its own bytes, so one of them meets a place that is hashed.
 */
#include "cli/collect/needles.h"

#include <limits.h>

#include "common/text.h"

#define GRAM 4
#define HASH_BITS 16

struct needle {
	char *parts;	    /* the plain segments, each ending with a NUL, then an empty one */
	const char *anchor; /* the longest of them */
	size_t anchor_length;
	int number;
	bool wild;
	uint64_t tried_on; /* the last line where it was tried, which keeps a line linear */
};

struct entry {
	uint32_t gram;
	uint16_t needle, offset; /* of the gram in the needle's anchor */
	uint16_t next;		 /* in its bucket, counting from 1 */
};

struct mori_needles {
	uint16_t buckets[1 << HASH_BITS];
	uint16_t uses[1 << HASH_BITS]; /* of each gram in all the needles */
	struct needle *needles;
	struct entry *entries;
	size_t count, stride;
	uint64_t line;
	int highest; /* the numbers above it are not wanted in this line */
};

static uint32_t gram_at(const char *text)
{
	uint32_t gram;

	memcpy(&gram, text, GRAM);
	return gram;
}

static uint32_t hash(uint32_t gram)
{
	return gram * UINT32_C(0x9e3779b1) >> (32 - HASH_BITS);
}

struct mori_needles *mori_needles_new(size_t shortest)
{
	struct mori_needles *needles = mori_alloc(1, sizeof(*needles));

	needles->stride = shortest - GRAM + 1;
	return needles;
}

void mori_needles_free(struct mori_needles *needles)
{
	for (size_t i = 0; i < needles->count; i++)
		free(needles->needles[i].parts);
	free(needles->needles);
	free(needles->entries);
	free(needles);
}

static void add_needle(struct mori_needles *needles, const char *text, size_t length, int number)
{
	struct needle needle = { memcpy(mori_alloc(length + 2, 1), text, length), .number = number,
				 .wild = memchr(text, '*', length) };

	for (char *rest = needle.parts, *part; (part = strsep(&rest, "*"));) {
		if (strlen(part) > needle.anchor_length) {
			needle.anchor = part;
			needle.anchor_length = strlen(part);
		}
	}
	/* A mistake in a table, which any test meets. */
	if (!needle.anchor || needle.anchor_length < needles->stride + GRAM - 1)
		abort();
	needles->needles = mori_grow(needles->needles, needles->count, sizeof(needle));
	needles->needles[needles->count++] = needle;
}

void mori_needles_learn(struct mori_needles *needles, const char *text)
{
	for (size_t at = 0, length = strlen(text); at + GRAM <= length; at++)
		needles->uses[hash(gram_at(text + at))]++;
}

double mori_needles_familiarity(const struct mori_needles *needles, const char *text)
{
	size_t known = 0, at = 0;

	for (size_t length = strlen(text); at + GRAM <= length; at++)
		known += !!needles->uses[hash(gram_at(text + at))];
	return at ? (double)known / (double)at : 0;
}

void mori_needles_add(struct mori_needles *needles, const char *text, int number)
{
	mori_needles_learn(needles, text);
	for (; *text; text += *text == '|') {
		size_t length = strcspn(text, "|");

		add_needle(needles, text, length, number);
		text += length;
	}
}

/* Words that many needles share, such as "failed", are common in logs too, so they are avoided. */
static size_t rarest_offset(const struct mori_needles *needles, const struct needle *needle)
{
	size_t best = 0, least = SIZE_MAX, uses = 0, stride = needles->stride;

	/* The sum slides over the last grams, as many as the stride. */
	for (size_t at = 0; at + GRAM <= needle->anchor_length; at++) {
		uses += needles->uses[hash(gram_at(needle->anchor + at))];
		if (at >= stride)
			uses -= needles->uses[hash(gram_at(needle->anchor + at - stride))];
		if (at + 1 >= stride && uses < least) {
			least = uses;
			best = at + 1 - stride;
		}
	}
	return best;
}

static void file_needles(struct mori_needles *needles)
{
	uint16_t count = 0;

	needles->entries = mori_alloc(needles->count * needles->stride, sizeof(struct entry));
	for (size_t i = 0; i < needles->count; i++) {
		size_t first = rarest_offset(needles, &needles->needles[i]);

		for (size_t at = first; at < first + needles->stride; at++) {
			uint32_t gram = gram_at(needles->needles[i].anchor + at);
			uint16_t *bucket = &needles->buckets[hash(gram)];

			needles->entries[count] = (struct entry){ gram, i, at, *bucket };
			*bucket = ++count;
		}
	}
}

/* Returns the start of the match and sets @end, or returns NULL. */
static const char *match_parts(const char *parts, const char *text, const char **end)
{
	const char *start = NULL;

	for (const char *part = parts; *part; part += strlen(part) + 1) {
		text = strstr(text, part);
		if (!text)
			return NULL;
		start = start ? start : text;
		text += strlen(part);
	}
	*end = text;
	return start;
}

/* Returns whether to go on. */
static bool try_bucket(struct mori_needles *needles, const struct mori_haystack *line, size_t at,
		       mori_needle_found *found, void *context)
{
	uint32_t gram = gram_at(line->text + at);

	for (uint16_t n = needles->buckets[hash(gram)]; n; n = needles->entries[n - 1].next) {
		const struct entry *entry = &needles->entries[n - 1];
		struct needle *needle = &needles->needles[entry->needle];
		enum mori_needle_wish wish;
		const char *start, *end;

		if (entry->gram != gram || needle->number > needles->highest ||
		    needle->tried_on == needles->line || at < line->from + entry->offset ||
		    at - entry->offset + needle->anchor_length > line->length)
			continue;
		start = line->text + at - entry->offset;
		end = start + needle->anchor_length;
		/* Nearly all that is turned away here differs at one end, which saves the call. */
		if (*start != *needle->anchor ||
		    end[-1] != needle->anchor[needle->anchor_length - 1] ||
		    memcmp(start, needle->anchor, needle->anchor_length))
			continue;
		needle->tried_on = needles->line;
		if (needle->wild && needle->anchor != needle->parts)
			start = match_parts(needle->parts, line->text + line->from, &end);
		else if (needle->wild &&
			 !match_parts(needle->anchor + needle->anchor_length + 1, end, &end))
			continue;
		if (!start || start >= line->text + line->to)
			continue;
		wish = found(context, needle->number, start, end);
		if (wish == MORI_NEEDLE_STOP)
			return false;
		if (wish == MORI_NEEDLE_LOWER)
			needles->highest = needle->number;
		if (wish == MORI_NEEDLE_AGAIN && !needle->wild)
			needle->tried_on = 0;
	}
	return true;
}

void mori_needles_search(struct mori_needles *needles, const struct mori_haystack *line,
			 mori_needle_found *found, void *context)
{
	const char *text = line->text;
	size_t length = line->length, stride = needles->stride;

	if (!needles->line++)
		file_needles(needles);
	needles->highest = INT_MAX;
	for (size_t at = line->from; at + GRAM <= length; at += stride)
		if (__builtin_expect(needles->buckets[hash(gram_at(text + at))], 0) &&
		    !try_bucket(needles, line, at, found, context))
			return;
}
