/*
 * Rows of the file are gathered in a window, where their widths show whether a terminal or a mail
 * program wrapped them. Rows that continue a line are joined to it.
 */
#include "cli/collect/log_lines.h"

#include <limits.h>
#include <math.h>

#include "cli/collect/log_clean.h"
#include "common/text.h"

#define ROW_SIZE 8192
/* The chunks of a longer row overlap, so that every match has this margin on both sides. */
#define MARGIN ((size_t)256)
#define WINDOW_ROWS 64
#define WINDOW_SIZE ((size_t)4 * ROW_SIZE)
#define NARROWEST 40
#define WIDEST 400
#define COMMON_WIDTH 80
/* With so many wrapped rows, their widths show where lines were cut. With fewer, words help. */
#define SURE 8
#define CLEAR_LEAD 0.5
/* Rows that agree in so many bytes at their start have the same prefix. */
#define PREFIX 6

struct row {
	char *text;
	size_t length, width;
	bool starts_line;
};

struct wrapping {
	size_t width; /* 0 if the rows are not wrapped */
	bool at_words;
	bool unsure;	  /* too few rows show whether words were cut */
	bool among_wider; /* wider rows stand beside the wrapped ones */
};

struct mori_log_lines {
	mori_log_line_taker *take;
	void *context;
	const struct mori_needles *vocabulary;
	struct row rows[WINDOW_ROWS];
	size_t count, line_start; /* the last row that starts a line */
	size_t used, length;	  /* of the window by the rows, and of the unfinished row */
	size_t from;		  /* in the unfinished row, if a chunk of it has been passed on */
	unsigned int odd;	  /* what the unfinished row may have to be cleaned of */
	bool after_blank;
	long number; /* of rows with text */
	char window[WINDOW_SIZE + MORI_LOG_STAMP_SIZE];
};

struct mori_log_lines *mori_log_lines_new(const struct mori_needles *vocabulary,
					  mori_log_line_taker *take, void *context)
{
	struct mori_log_lines *lines = mori_alloc(1, sizeof(*lines));

	lines->vocabulary = vocabulary;
	lines->take = take;
	lines->context = context;
	return lines;
}

static bool is_digit(char byte)
{
	return byte >= '0' && byte <= '9';
}

static const char *skip_word(const char *text)
{
	static const bool in_word[UCHAR_MAX + 1] = {
		['0' ... '9'] = true, ['A' ... 'Z'] = true, ['a' ... 'z'] = true,
		['_'] = true,	      ['.'] = true,	    ['-'] = true,
	};

	while (in_word[(unsigned char)*text])
		text++;
	return text;
}

/* In @shape, '9' is a digit, '#' a number, '_' any blanks, and 'w' a word or a host's name. */
static bool has_shape(const char *text, const char *shape)
{
	for (; *shape; shape++) {
		const char *start = text;

		if (*shape == 'w')
			text = skip_word(text);
		else if (*shape == '_' || *shape == '#')
			while (*shape == '_' ? *text == ' ' : is_digit(*text))
				text++;
		else if (*shape == '9' ? is_digit(*text) : *text == *shape)
			text++;
		if (text == start && *shape != '_')
			return false;
	}
	return true;
}

/* Time stamps, exceptions' names, and the prefixes of drivers, libraries and launchers. */
static bool has_prefix(const char *text)
{
	static const char *const starts[] = {
		"Traceback (", "mori: ",      "libibverbs: ", "infiniband ",
		"{\"",	       " SUBSYSTEM=", " DEVICE="
	};
	const char *rest = skip_word(text);

	for (size_t i = 0; i < ARRAY_SIZE(starts); i++)
		if (*text == *starts[i] && mori_starts_with(text, starts[i]))
			return true;
	if (rest == text)
		return has_shape(text, "[_#.#]") || has_shape(text, "[9999-99-99") ||
		       has_shape(text, "[w w _# 99:") || has_shape(text, "[rank#]") ||
		       has_shape(text, "(w pid=") || has_shape(text, "<9>");
	if (is_digit(*text) && (has_shape(text, "9999-99-99") || has_shape(text, "#,#,#,")))
		return true;
	if (*rest != ' ')
		return has_shape(rest, ":#:# [9") ||
		       (*rest == ':' && rest - text > 5 && !memcmp(rest - 5, "Error", 5));
	return is_digit(rest[1 + (rest[1] == ' ')]) &&
	       (has_shape(rest, " _# 99:99:99") || has_shape(rest, " 9999:w:") ||
		has_shape(rest, " 99-99 99:") || has_shape(rest, " 99:99:99."));
}

static bool start_alike(const char *a, const char *b)
{
	for (int i = 0; i < PREFIX; i++)
		if (!a[i] || (a[i] != b[i] && !(is_digit(a[i]) && is_digit(b[i]))))
			return false;
	return true;
}

/* containerd and CRI-O mark each chunk of a line but the last: "TIME stdout P text". */
static size_t cri_prefix(const struct row *row, char tag)
{
	const char *blank =
		row->length > 20 && row->text[10] == 'T' ? strchr(row->text, ' ') : NULL;

	if (!blank || !(mori_starts_with(blank, " stdout ") || mori_starts_with(blank, " stderr ")))
		return 0;
	return blank[8] == tag && blank[9] == ' ' ? blank + 10 - row->text : 0;
}

static size_t count_columns(const struct row *row)
{
	size_t columns = row->length, at = 0;

	for (uint64_t word; at + sizeof(word) <= row->length; at += sizeof(word)) {
		memcpy(&word, row->text + at, sizeof(word));
		if (word & UINT64_C(0x8080808080808080))
			break;
	}
	for (; at < row->length; at++)
		columns -= (row->text[at] & 0xc0) == 0x80;
	return columns;
}

/* Whether the first word of the row after @row would not have fitted on it. */
static bool is_full(const struct row *row, size_t width)
{
	const char *next = row[1].text;

	if (row->width + 1 + row[1].length <= width)
		return false;
	while (*next == ' ')
		next++;
	return row->width + 1 + (strchrnul(next, ' ') - next) > width;
}

static struct wrapping find_wrapping(struct row *rows, size_t count)
{
	unsigned char votes[WIDEST + 1] = { 0 };
	size_t widest = 0, width = 0, at_words = 0, ragged = 0, continued = 0;

	for (size_t i = 1; i < count; i++)
		continued += !rows[i].starts_line;
	if (!continued)
		return (struct wrapping){ 0 };
	for (size_t i = 0; i < count; i++) {
		rows[i].width = count_columns(&rows[i]);
		widest = MAX(widest, rows[i].width);
	}
	for (const struct row *row = rows; row + 1 < rows + count; row++) {
		if (row[1].starts_line || row->width > WIDEST)
			continue;
		if (row->width < widest && is_full(row, widest)) {
			at_words++;
			ragged += row->width + 1 < widest;
		}
		if (row->width < NARROWEST || row[1].width > row->width ||
		    (row->width < widest && mori_starts_with(row[1].text, "  ")))
			continue;
		if (++votes[row->width] > votes[width] ||
		    (votes[row->width] == votes[width] && row->width > width))
			width = row->width;
	}
	if (ragged && at_words + (width < widest) > votes[width] && widest >= NARROWEST &&
	    widest <= WIDEST)
		return (struct wrapping){ widest, .at_words = true, .unsure = ragged < SURE };
	if (width + 1 == widest && widest <= WIDEST && votes[widest])
		width = widest;
	if (width == widest || width == COMMON_WIDTH || votes[width] > 1)
		return (struct wrapping){ width, .among_wider = width < widest,
					  .unsure = votes[width] < SURE };
	return (struct wrapping){ 0 };
}

/* How a row is joined to the one before it. */
struct joint {
	bool joined, guessed;
	bool blank;  /* goes between them */
	size_t skip; /* at the start of the second */
};

static struct joint joint_after(const struct row *row, struct wrapping wrapping)
{
	const struct row *next = row + 1;
	size_t prefix = cri_prefix(row, 'P') ? cri_prefix(next, 'P') + cri_prefix(next, 'F') : 0;
	bool blank;

	if (prefix)
		return (struct joint){ true, .skip = prefix };
	if (next->starts_line || !wrapping.width || next->width > wrapping.width)
		return (struct joint){ false };
	if (wrapping.at_words ||
	    (wrapping.unsure && !wrapping.among_wider && row->width < wrapping.width)) {
		if (!is_full(row, wrapping.width))
			return (struct joint){ false };
		blank = row->text[row->length - 1] != ' ' &&
			(row->width < wrapping.width || strchr(row->text, ' '));
		return (struct joint){ true, true, blank, strspn(next->text, " ") };
	}
	/* Copying from a terminal drops a blank at the end of a row. */
	blank = row->width + 1 == wrapping.width && !wrapping.among_wider;
	return (struct joint){ blank || row->width == wrapping.width, true, blank };
}

/* Where the widths do not tell if a blank was lost at a joint, the words on both sides may. */
static void weigh_blank(const struct mori_needles *vocabulary, const struct row *row,
			struct joint *joint)
{
	const char *before = row->text + row->length - 3, *after = row[1].text + joint->skip;
	char with[8], without[8];
	double lead;

	if (row->length < 3 || before[2] == ' ' || *after == ' ')
		return;
	snprintf(with, sizeof(with), "%.3s %.3s", before, after);
	snprintf(without, sizeof(without), "%.3s%.3s", before, after);
	lead = mori_needles_familiarity(vocabulary, with) -
	       mori_needles_familiarity(vocabulary, without);
	if (fabs(lead) > CLEAR_LEAD)
		joint->blank = lead > 0;
}

/* Joins the rows of the line that starts at @first, in place. Returns the row after them. */
static size_t pass_line(struct mori_log_lines *lines, size_t first, const struct joint *joints)
{
	size_t seams[WINDOW_ROWS], next = first + 1;
	const struct row *rows = lines->rows;
	struct mori_log_line line = { rows[first].text, rows[first].length, .seams = seams };

	for (; next < lines->count && joints[next].joined; next++) {
		size_t length = rows[next].length - joints[next].skip;

		if (joints[next].blank)
			line.text[line.length++] = ' ';
		if (joints[next].guessed)
			seams[line.seam_count++] = line.length;
		memmove(line.text + line.length, rows[next].text + joints[next].skip, length + 1);
		line.length += length;
	}
	line.to = line.length;
	lines->take(lines->context, &line);
	return next;
}

/* Unless @all, the last line stays in the window, since more rows of it may follow. */
static void pass_window(struct mori_log_lines *lines, bool all)
{
	struct wrapping wrapping = find_wrapping(lines->rows, lines->count);
	size_t first = 0, end = lines->count, shift;
	struct joint joints[WINDOW_ROWS] = { 0 };

	for (size_t i = 1; i < lines->count; i++) {
		if (lines->rows[i].starts_line && !cri_prefix(&lines->rows[i - 1], 'P'))
			continue;
		joints[i] = joint_after(&lines->rows[i - 1], wrapping);
		if (joints[i].joined && joints[i].guessed && wrapping.unsure &&
		    lines->rows[i - 1].width + 1 >= wrapping.width)
			weigh_blank(lines->vocabulary, &lines->rows[i - 1], &joints[i]);
	}
	if (!all) {
		for (end--; joints[end].joined;)
			end--;
		if (!end || lines->window + lines->used - lines->rows[end].text > ROW_SIZE)
			end = lines->count;
	}
	while (first < end)
		first = pass_line(lines, first, joints);
	shift = first < lines->count ? (size_t)(lines->rows[first].text - lines->window)
				     : lines->used;
	lines->used -= shift;
	memmove(lines->window, lines->window + shift, lines->used + lines->length);
	lines->count -= first;
	lines->line_start = 0;
	for (size_t i = 0; i < lines->count; i++) {
		lines->rows[i] = lines->rows[first + i];
		lines->rows[i].text -= shift;
	}
}

static void pass_chunk(struct mori_log_lines *lines, bool last)
{
	struct mori_log_line line = { lines->window, .from = lines->from };

	pass_window(lines, true);
	line.length = line.from + mori_log_clean(line.text + line.from, lines->length - line.from,
						 MORI_LOG_ANY);
	lines->length = line.length;
	if (!last && line.length < ROW_SIZE / 2)
		return;
	line.to = last ? line.length : line.length - MARGIN;
	lines->take(lines->context, &line);
	lines->number += last;
	lines->from = last ? 0 : MARGIN;
	lines->length = 2 * lines->from;
	memmove(line.text, line.text + line.length - lines->length, lines->length);
}

static void end_row(struct mori_log_lines *lines)
{
	struct row *row = &lines->rows[lines->count];

	if (lines->from) {
		pass_chunk(lines, true);
		return;
	}
	row->text = lines->window + lines->used;
	row->length = lines->length ? mori_log_clean(row->text, lines->length, lines->odd) : 0;
	lines->length = 0;
	if (!row->length) {
		lines->after_blank = true;
		return;
	}
	lines->number++;
	/* Two rows that together fit the narrowest terminal were not wrapped. */
	row->starts_line =
		!lines->count || lines->after_blank || row[-1].length + row->length < NARROWEST ||
		start_alike(row->text, lines->rows[lines->line_start].text) ||
		(*row->text == *row[-1].text && !strncmp(row->text, row[-1].text, PREFIX)) ||
		has_prefix(row->text);
	if (row->starts_line)
		lines->line_start = lines->count;
	lines->after_blank = false;
	lines->used += row->length + 1;
	if (++lines->count == WINDOW_ROWS || lines->used + ROW_SIZE >= WINDOW_SIZE)
		pass_window(lines, false);
}

void mori_log_lines_feed(struct mori_log_lines *lines, const char *bytes, size_t size)
{
	unsigned int odd = mori_log_oddities(bytes, size);

	while (size) {
		size_t room = MIN(size, ROW_SIZE - lines->length);
		const char *end = memchr(bytes, '\n', room);
		size_t taken = end ? (size_t)(end - bytes) : room;

		memcpy(lines->window + lines->used + lines->length, bytes, taken);
		/* A colour may lie across two blocks. */
		lines->odd = lines->length ? MORI_LOG_ANY : odd;
		lines->length += taken;
		bytes += taken + !!end;
		size -= taken + !!end;
		if (end)
			end_row(lines);
		else if (lines->length == ROW_SIZE)
			pass_chunk(lines, false);
	}
}

long mori_log_lines_finish(struct mori_log_lines *lines)
{
	long rows;

	end_row(lines);
	pass_window(lines, true);
	rows = lines->number;
	free(lines);
	return rows;
}
