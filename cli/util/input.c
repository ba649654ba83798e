#include "cli/util/input.h"

#include <errno.h>
#include <sys/stat.h>

FILE *mori_input_stream(const char *path)
{
	return strcmp(path, "-") ? fopen(path, "re") : stdin;
}

static void refuse_size(struct mori_input *input)
{
	int unit = __builtin_ctzll(input->limit) / 10;

	snprintf(input->problem, sizeof(input->problem), "it is larger than %d %ciB",
		 (int)(input->limit >> 10 * unit), " KMGT"[unit]);
	input->too_large = true;
}

struct mori_input *mori_input_open(FILE *file, uint64_t limit)
{
	int err = errno;
	struct mori_input *input = mori_alloc(1, sizeof(*input));
	struct stat status;

	input->file = file;
	input->limit = limit;
	if (!file)
		MORI_COPY_TEXT(input->problem, strerror(err));
	else if (!fstat(fileno(file), &status) && S_ISREG(status.st_mode) &&
		 (uint64_t)status.st_size > limit)
		refuse_size(input);
	return input;
}

void mori_input_close(struct mori_input *input)
{
	if (input->file && input->file != stdin)
		fclose(input->file);
	if (input->utf16)
		iconv_close(input->utf16);
	free(input);
}

/* Returns the length of the byte order mark. Without one, UTF-16 shows by its zeros. */
static size_t find_encoding(struct mori_input *input, size_t size)
{
	const char *raw = input->raw, *encoding = NULL;
	bool little = size >= 2 && !memcmp(raw, "\xff\xfe", 2);
	bool big = size >= 2 && !memcmp(raw, "\xfe\xff", 2);

	if (size >= 4 && (!memcmp(raw, "\xff\xfe\0\0", 4) || !memcmp(raw, "\0\0\xfe\xff", 4)))
		MORI_COPY_TEXT(input->problem, "it is UTF-32; save it as UTF-8");
	else if (little || (size >= 4 && raw[0] && !raw[1] && raw[2] && !raw[3]))
		encoding = "UTF-16LE";
	else if (big || (size >= 4 && !raw[0] && raw[1] && !raw[2] && raw[3]))
		encoding = "UTF-16BE";
	if (encoding)
		input->utf16 = iconv_open("UTF-8", encoding);
	if ((intptr_t)input->utf16 == -1) {
		snprintf(input->problem, sizeof(input->problem),
			 "iconv_open from %s: %m; save it as UTF-8", encoding);
		input->utf16 = NULL;
	}
	return little || big ? 2 : size >= 3 && !memcmp(raw, "\xef\xbb\xbf", 3) ? 3 : 0;
}

/* A lone surrogate is dropped, and a character that the block cuts is carried to the next. */
static size_t decode_utf16(struct mori_input *input, char *bytes, size_t size)
{
	size_t room = sizeof(input->decoded);
	char *out = input->decoded;

	while (iconv(input->utf16, &bytes, &size, &out, &room) == (size_t)-1 && errno == EILSEQ) {
		bytes += 2;
		size -= 2;
	}
	memmove(input->raw, bytes, size);
	input->carried = size;
	return out - input->decoded;
}

/* A line ends with LF, CRLF or a lone CR. Returns the new size. */
static size_t unify_line_ends(struct mori_input *input, char *text, size_t size)
{
	size_t length = 0;

	if (!input->after_return && !memchr(text, '\r', size))
		return size;
	for (size_t at = 0; at < size; at++) {
		char byte = text[at];

		if (byte != '\n' || !input->after_return)
			text[length++] = byte == '\r' ? '\n' : byte;
		input->after_return = byte == '\r';
	}
	return length;
}

const char *mori_input_next(struct mori_input *input, size_t *size)
{
	char *text = input->raw;
	size_t got, mark;

	if (*input->problem)
		return NULL;
	got = fread(text + input->carried, 1, MORI_INPUT_BLOCK - input->carried, input->file);
	mark = input->taken ? 0 : find_encoding(input, got);
	input->taken += got;
	if (ferror(input->file))
		MORI_COPY_TEXT(input->problem, strerror(errno));
	else if (input->taken > input->limit)
		refuse_size(input);
	if (!got || *input->problem)
		return NULL;
	text += mark;
	got -= mark;
	if (input->utf16) {
		got = decode_utf16(input, text, input->carried + got);
		text = input->decoded;
	}
	*size = unify_line_ends(input, text, got);
	return text;
}

bool mori_input_text(struct mori_input *input, struct mori_text *text)
{
	const char *block;
	size_t size;

	while ((block = mori_input_next(input, &size)))
		mori_text_append(text, block, size);
	return !*input->problem;
}

struct feed {
	struct mori_input *input;
	const char *at;
	size_t left;
};

static size_t feed_parser(void *buffer, size_t room, void *context)
{
	struct feed *feed = context;

	while (!feed->left)
		if (!(feed->at = mori_input_next(feed->input, &feed->left)))
			return 0;
	room = MIN(room, feed->left);
	memcpy(buffer, feed->at, room);
	feed->at += room;
	feed->left -= room;
	return room;
}

json_t *mori_input_json(struct mori_input *input, json_error_t *error)
{
	json_t *value = json_load_callback(feed_parser, &(struct feed){ input }, 0, error);

	if (!*input->problem)
		return value;
	json_decref(value);
	return NULL;
}
