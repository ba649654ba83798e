#include "cli/util/command.h"

#include <math.h>

#include "common/text.h"

/* The key of a table's first row, past those of short options. */
#define FIRST_KEY 256

static void print_message(const char *prefix, char *message)
{
	fprintf(stderr, "%s: %s\n", prefix, mori_make_printable(message));
	free(message);
}

void mori_complain(const char *format, ...)
{
	print_message("mori", MORI_FORMAT_ARGUMENTS(format));
}

void mori_usage_error(struct argp_state *state, const char *format, ...)
{
	print_message(state->name, MORI_FORMAT_ARGUMENTS(format));
	fprintf(stderr, "Try '%s --help'.\n", state->name);
	exit(MORI_EXIT_USAGE);
}

static void read_integer(struct argp_state *state, const struct mori_option *option,
			 const char *text)
{
	long value;

	if (mori_parse_long(text, (long)option->min, (long)option->max, &value))
		mori_usage_error(state, "--%s is '%s'; expected a whole number from %.0f to %.0f",
				 option->name, text, option->min, option->max);
	*option->integer = (int)value;
}

static void read_real(struct argp_state *state, const struct mori_option *option, const char *text)
{
	double min = option->min, max = option->max;
	char *end;

	*option->real = strtod(text, &end);
	if (end == text || *end || !(*option->real >= min && *option->real <= max))
		mori_usage_error(state,
				 "--%s is '%s'; expected a number with no unit, from %.*f to %.0f",
				 option->name, text,
				 min > 0 && min < 1 ? (int)ceil(-log10(min) - 0.01) : 0, min, max);
}

static void read_size(struct argp_state *state, const struct mori_option *option, const char *text)
{
	size_t min = (size_t)option->min, max = (size_t)option->max;

	if (mori_parse_size(text, option->size) || *option->size < min || *option->size > max)
		mori_usage_error(state, "--%s is '%s'; use %zu to %zu bytes, such as 4096 or 1M",
				 option->name, text, min, max);
}

static int read_choice(struct argp_state *state, const struct mori_option *option, const char *text)
{
	MORI_AUTO_TEXT struct mori_text valid = { 0 };

	for (int i = 0; option->choices[i]; i++) {
		if (mori_same(text, option->choices[i]))
			return i;
		mori_text_item(&valid, ", ", "%s", option->choices[i]);
	}
	mori_usage_error(state, "--%s is '%s'; expected one of %s", option->name, text, valid.data);
}

static void store(struct argp_state *state, const struct mori_option *option, const char *value)
{
	value = value ?: option->implied ?: "1";
	if (option->flag)
		*option->flag = mori_same(value, "1");
	else if (option->text)
		*option->text = value;
	else if (option->real)
		read_real(state, option, value);
	else if (option->size)
		read_size(state, option, value);
	else if (option->choices)
		*option->integer = read_choice(state, option, value);
	else
		read_integer(state, option, value);
}

struct parsing {
	const struct mori_option *table;
	int rows;
	void *input;
};

static error_t parse(int key, char *value, struct argp_state *state)
{
	const struct parsing *parsing = state->input;

	if (key == ARGP_KEY_INIT)
		state->child_inputs[0] = parsing->input;
	else if (key == 'h')
		argp_state_help(state, stdout, ARGP_HELP_STD_HELP);
	else if (key >= FIRST_KEY && key < FIRST_KEY + parsing->rows)
		store(state, &parsing->table[key - FIRST_KEY], value);
	else
		return ARGP_ERR_UNKNOWN;
	return 0;
}

void mori_parse_options(const struct argp *argp, const struct mori_option *table, int argc,
			char **argv, void *input)
{
	const struct argp_child children[] = { { argp }, { 0 } };
	struct parsing parsing = { table, 0, input };
	MORI_AUTO_FREE struct argp_option *list = NULL;

	while (table[parsing.rows].help)
		parsing.rows++;
	list = mori_alloc(parsing.rows + 2, sizeof(*list));
	for (int i = 0; i < parsing.rows; i++)
		list[i] = (struct argp_option){ table[i].name,	table[i].name ? FIRST_KEY + i : 0,
						table[i].value, 0,
						table[i].help,	table[i].group };
	list[parsing.rows] = (struct argp_option){ NULL, 'h', NULL, OPTION_HIDDEN };
	argp_parse(&(struct argp){ list, parse, .children = children }, argc, argv, 0, NULL,
		   &parsing);
}
