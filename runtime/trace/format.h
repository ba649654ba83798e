/* Trace Event JSON: pairing events, writing them, and putting the file in place. */
#ifndef MORI_TRACE_FORMAT_H
#define MORI_TRACE_FORMAT_H

#include <stdio.h>

#include "runtime/trace/trace.h"

/* An event on its way to a file. */
struct mori_trace_mark {
	int64_t time; /* in nanoseconds from the file's start */
	size_t order; /* breaks ties */
	size_t end;   /* for a begin that is paired: the index of its end */
	uint32_t track;
	uint16_t slot;
	uint8_t kind;
	bool paired;
};

/**
 * mori_trace_pair() - sort by track and time, and match each end with its phase's latest begin
 * Return: how many are left unpaired.
 */
size_t mori_trace_pair(struct mori_trace_mark *marks, size_t count);

/** mori_trace_mark_of() - all of an event but its time and order */
struct mori_trace_mark mori_trace_mark_of(const struct mori_trace_event *event);

/** mori_trace_slot_name() - the name of one of the library's phases, or NULL */
const char *mori_trace_slot_name(unsigned slot);

/** mori_trace_print_text() - a string with its quotes; a byte that is not UTF-8 becomes '?' */
void mori_trace_print_text(FILE *out, const char *text);

/** mori_trace_print_usec() - `,"key":` and @nanoseconds in microseconds, exactly */
void mori_trace_print_usec(FILE *out, const char *key, int64_t nanoseconds);

/** mori_trace_print_event() - an event up to its time; the caller adds the rest and "}" */
void mori_trace_print_event(FILE *out, const char *name, const char *category, char type,
			    int process, uint32_t thread, int64_t time);

/* A file that replaces the old file only when it is complete. */
struct mori_new_file {
	FILE *stream;
	const char *path;
	char *target;	 /* where a link leads, or NULL */
	char *temporary; /* NULL if the path is no regular file, and is written directly */
};

int mori_new_file_open(struct mori_new_file *file, const char *path);
/** mori_new_file_close() - keep the file unless @failure is set, which is then returned */
int mori_new_file_close(struct mori_new_file *file, int failure);

/** mori_trace_give_totals() - fill the caller's struct, if there is one */
int mori_trace_give_totals(struct mori_trace_totals *theirs, const struct mori_trace_totals *ours);

/* describe.c: one rank's part of a file. Every event starts with a comma. */
struct mori_trace_part {
	char *text;
	size_t size;
	struct mori_trace_totals totals;
};

/** mori_trace_describe() - @origin is the file's start on this rank's clock, within @error */
int mori_trace_describe(struct mori_trace *trace, int64_t origin, int64_t error,
			struct mori_trace_part *part);

/** mori_trace_earliest() - a time on mori_now()'s clock that no event is before */
int64_t mori_trace_earliest(struct mori_trace *trace);

#endif
