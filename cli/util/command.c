#include "cli/util/command.h"

#include <math.h>

#include "common/text.h"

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

static error_t parse_help(int key, char *value MORI_UNUSED, struct argp_state *state)
{
	if (key == 'h')
		argp_state_help(state, stdout, ARGP_HELP_STD_HELP);
	return ARGP_ERR_UNKNOWN;
}

void mori_parse_options(const struct argp *argp, int argc, char **argv, void *input)
{
	static const struct argp_option help_options[] = { { NULL, 'h', NULL, OPTION_HIDDEN },
							   { 0 } };
	static const struct argp help = { help_options, parse_help };
	const struct argp_child children[] = { { argp }, { &help }, { 0 } };
	/* Having no parser, it hands @input to its first child. */
	const struct argp whole = { .children = children };

	argp_parse(&whole, argc, argv, 0, NULL, input);
}

long mori_option_long(struct argp_state *state, const char *option, const char *text, long min,
		      long max)
{
	long value;

	if (mori_parse_long(text, min, max, &value))
		mori_usage_error(state, "%s is '%s'; expected a whole number from %ld to %ld",
				 option, text, min, max);
	return value;
}

double mori_option_double(struct argp_state *state, const char *option, const char *text,
			  double min, double max)
{
	char *end;
	double value = strtod(text, &end);

	if (end == text || *end || !(value >= min && value <= max))
		mori_usage_error(state,
				 "%s is '%s'; expected a number with no unit, from %.*f to %.0f",
				 option, text,
				 min > 0 && min < 1 ? (int)ceil(-log10(min) - 0.01) : 0, min, max);
	return value;
}

int mori_option_choice(struct argp_state *state, const char *option, const char *text,
		       const char *const *choices)
{
	MORI_AUTO_TEXT struct mori_text valid = { 0 };

	for (int i = 0; choices[i]; i++) {
		if (mori_same(text, choices[i]))
			return i;
		mori_text_item(&valid, ", ", "%s", choices[i]);
	}
	mori_usage_error(state, "%s is '%s'; expected one of %s", option, text,
			 mori_text_get(&valid));
}
