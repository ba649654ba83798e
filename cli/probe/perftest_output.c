/* Reading the figure from perftest's table. */
#include <math.h>
#include <stdlib.h>

#include "cli/probe/prober.h"

/* perftest's MB is 2 to the 20th bytes, whichever way it is spelt. */
#define GBPS_PER_MIB (8 * 1048576 / 1e9)

static const struct heading {
	const char *text;
	double scale;
} headings[] = {
	{ "BW average[Gb/sec]", 1 },
	{ "BW average[MB/sec]", GBPS_PER_MIB },
	{ "BW average[MiB/sec]", GBPS_PER_MIB },
	{ "t_typical[usec]", 1 },
};

/* Headings hold blanks, so columns are counted by their '#' or their unit. */
static int column_at(const char *line, const char *heading)
{
	int column = 0;

	for (; line < heading; line++)
		column += *line == '#' || *line == ']';
	return column;
}

static double read_cell(const char *line, int column)
{
	double value = 0;

	for (int i = 0; i <= column; i++) {
		char *end;

		value = strtod(line, &end);
		if (end == line || !strchr(" \t\r", *end))
			return 0;
		line = end;
	}
	return isfinite(value) && value > 0 ? value : 0;
}

double mori_perftest_figure(const char *output)
{
	double scale = 0, figure = 0;
	int column = 0;

	mori_each_word(line, output, "\n") {
		double cell = read_cell(line, column);

		figure = cell > 0 ? cell * scale : figure;
		for (size_t i = 0; i < ARRAY_SIZE(headings) && strstr(line, "#bytes"); i++) {
			const char *heading = strstr(line, headings[i].text);

			if (heading) {
				column = column_at(line, heading);
				scale = headings[i].scale;
			}
		}
	}
	return figure;
}
