#include "runtime/trace/format.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/base/text.h"
#include "runtime/shmem/shmem.h"
#include "runtime/shmem/sized.h"

#define NONE SIZE_MAX
/* An end searches this many open spans, so that no buffer can make pairing quadratic. */
#define DEEPEST 256

static int by_track_and_time(const void *left, const void *right)
{
	const struct mori_trace_mark *a = left, *b = right;

	if (a->track != b->track)
		return a->track < b->track ? -1 : 1;
	if (a->time != b->time)
		return a->time < b->time ? -1 : 1;
	return (a->order > b->order) - (a->order < b->order);
}

/* The open begins are a stack, linked through their ends. */
static bool close_span(struct mori_trace_mark *marks, size_t *open, size_t end)
{
	for (int depth = 0; *open != NONE && depth < DEEPEST; depth++) {
		struct mori_trace_mark *begin = &marks[*open];

		if (begin->slot == marks[end].slot) {
			*open = begin->end;
			begin->end = end;
			begin->paired = marks[end].paired = true;
			return true;
		}
		open = &begin->end;
	}
	return false;
}

size_t mori_trace_pair(struct mori_trace_mark *marks, size_t count)
{
	size_t open = NONE, unpaired = 0;

	if (count)
		qsort(marks, count, sizeof(*marks), by_track_and_time);
	for (size_t i = 0; i < count; i++) {
		if (i && marks[i].track != marks[i - 1].track)
			open = NONE;
		marks[i].paired = marks[i].kind == MORI_MARK_INSTANT;
		unpaired += !marks[i].paired;
		if (marks[i].kind == MORI_MARK_BEGIN) {
			marks[i].end = open;
			open = i;
		} else if (marks[i].kind == MORI_MARK_END && close_span(marks, &open, i)) {
			unpaired -= 2;
		}
	}
	return unpaired;
}

struct mori_trace_mark mori_trace_mark_of(const struct mori_trace_event *event)
{
	return (struct mori_trace_mark){ .track = event->what >> 16 & (MORI_TRACE_TRACKS - 1),
					 .slot = event->what >> 2 & (MORI_TRACE_SLOTS - 1),
					 .kind = event->what & 3 };
}

const char *mori_trace_slot_name(unsigned slot)
{
#define NAME(name, text) [MORI_TRACE_##name] = (text),
	static const char *const names[] = { MORI_TRACE_PHASES(NAME) };

	if (slot >= MORI_TRACE_WAIT && slot < MORI_TRACE_WAIT + MORI_PHASES)
		return mori_phase_name(slot - MORI_TRACE_WAIT);
	return slot < ARRAY_SIZE(names) ? names[slot] : NULL;
}

void mori_trace_print_text(FILE *out, const char *text)
{
	putc_unlocked('"', out);
	for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
		uint32_t code;
		int size = mori_utf8_decode((const char *)at, &code);

		if (*at < ' ' || *at == '"' || *at == '\\')
			fprintf(out, "\\u%04x", *at);
		else
			putc_unlocked(size ? *at : '?', out);
		for (; size > 1; size--)
			putc_unlocked(*++at, out);
	}
	putc_unlocked('"', out);
}

void mori_trace_print_usec(FILE *out, const char *key, int64_t nanoseconds)
{
	nanoseconds = MAX(nanoseconds, 0);
	fprintf(out, ",\"%s\":%" PRId64 ".%03d", key, nanoseconds / 1000,
		(int)(nanoseconds % 1000));
}

void mori_trace_print_event(FILE *out, const char *name, const char *category, char type,
			    int process, uint32_t thread, int64_t time)
{
	fputs("{\"name\":", out);
	mori_trace_print_text(out, name);
	fprintf(out, ",\"cat\":\"%s\",\"ph\":\"%c\",\"pid\":%d,\"tid\":%" PRIu32 "%s", category,
		type, process, thread, type == 'i' ? ",\"s\":\"t\"" : "");
	mori_trace_print_usec(out, "ts", time);
}

static int forget_file(struct mori_new_file *file, int result)
{
	free(file->target);
	free(file->temporary);
	*file = (struct mori_new_file){ 0 };
	return result;
}

int mori_new_file_open(struct mori_new_file *file, const char *path)
{
	struct stat old;
	uint32_t suffix = 0;

	*file = (struct mori_new_file){ .path = path };
	if (!path || !*path)
		return mori_log_error(EINVAL, "a trace needs a file name");
	if (stat(path, &old) || (S_ISREG(old.st_mode) && !mori_starts_with(path, "/dev/std"))) {
		file->target = realpath(path, NULL);
		mori_random(&suffix, sizeof(suffix));
		if (asprintf(&file->temporary, "%s.%08" PRIx32, file->target ? file->target : path,
			     suffix) < 0) {
			file->temporary = NULL;
			return forget_file(file, mori_log_errno(ENOMEM, "write %s", path));
		}
	}
	file->stream = file->temporary ? fopen(file->temporary, "wxe") : fopen(path, "we");
	return file->stream ? 0 : forget_file(file, mori_log_errno(errno, "write %s", path));
}

int mori_new_file_close(struct mori_new_file *file, int failure)
{
	const char *place = file->target ? file->target : file->path;
	bool failed;

	if (!file->stream)
		return failure;
	failed = ferror(file->stream);
	failed |= fclose(file->stream) != 0;
	if (!failure && (failed || (file->temporary && rename(file->temporary, place))))
		failure = mori_log_errno(errno, "write %s", file->path);
	if (failure && file->temporary)
		unlink(file->temporary);
	return forget_file(file, failure);
}

int mori_trace_give_totals(struct mori_trace_totals *theirs, const struct mori_trace_totals *ours)
{
	return theirs ? MORI_SIZED_WRITE(mori_trace_totals, overwritten, theirs, ours) : 0;
}
