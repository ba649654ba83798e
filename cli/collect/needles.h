/* Searching a line for hundreds of texts at once, in time linear in the line. */
#ifndef MORI_COLLECT_NEEDLES_H
#define MORI_COLLECT_NEEDLES_H

#include <stddef.h>

/* A segment of a line. The line ends with its only NUL, and matches start from @from until @to. */
struct mori_haystack {
	const char *text;
	size_t length, from, to;
};

enum mori_needle_wish {
	MORI_NEEDLE_OTHERS, /* go on with the other needles */
	MORI_NEEDLE_AGAIN,  /* and with this one, unless it has a '*' */
	MORI_NEEDLE_LOWER,  /* only with those of its number or a lower one */
	MORI_NEEDLE_STOP,
};

typedef enum mori_needle_wish mori_needle_found(void *context, int number, const char *start,
						const char *end);

/**
 * mori_needles_new() - an empty set
 * @shortest: every needle has a plain segment of this many bytes, 4 or more; more is faster
 */
struct mori_needles *mori_needles_new(size_t shortest);
void mori_needles_free(struct mori_needles *needles);

/** mori_needles_add() - before any search; '|' separates needles, and '*' stands for any bytes */
void mori_needles_add(struct mori_needles *needles, const char *text, int number);

/** mori_needles_learn() - count @text as familiar, without ever searching for it */
void mori_needles_learn(struct mori_needles *needles, const char *text);

/** mori_needles_familiarity() - the share of @text's groups of four bytes that needles have too */
double mori_needles_familiarity(const struct mori_needles *needles, const char *text);

/** mori_needles_search() - call @found for the first match of each needle, roughly left to right */
void mori_needles_search(struct mori_needles *needles, const struct mori_haystack *line,
			 mori_needle_found *found, void *context);

#endif
