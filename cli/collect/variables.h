/* The variables that a job reads, and the values that each takes. */
#ifndef MORI_COLLECT_VARIABLES_H
#define MORI_COLLECT_VARIABLES_H

#include "common/json.h"

enum mori_variable_kind {
	MORI_VARIABLE_TEXT,
	MORI_VARIABLE_NUMBER,
	MORI_VARIABLE_BOOL,
	MORI_VARIABLE_SIZE,
	MORI_VARIABLE_SECONDS,
	MORI_VARIABLE_WORD,
	MORI_VARIABLE_GPUS,    /* a list, where even an empty value has an effect */
	MORI_VARIABLE_PRIVATE, /* a secret, or one process's own: its value is not kept */
};

struct mori_variable {
	const char *name;
	enum mori_variable_kind kind;
	long min, max;
	const char *words; /* in lower case */
	bool local;	   /* each node has its own value */
	bool exact;	   /* the words count only in lower case */
	bool lenient;	   /* a job ignores a bad value, or any value */
};

/* Ends with an empty row. */
extern const struct mori_variable mori_variables[];

/* Facts travel and are saved, so they hold a value only if the table says that it is no secret. */

/** mori_variables_read() - new object: the known variables that are set in this process */
json_t *mori_variables_read(void);

/** mori_variables_unknown() - new array: the names alone of the other MORI_ variables */
json_t *mori_variables_unknown(void);

#endif
