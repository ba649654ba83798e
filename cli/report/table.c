#include "cli/report/diagnosis.h"

#define MAX_COLUMNS 16

char *mori_table_cell(const json_t *row, const char *key)
{
	json_t *value = mori_json(row, key);
	double number = json_number_value(value);

	if (!json_is_number(value))
		return mori_format("%s", mori_json_text(value, "", "-"));
	return mori_format(number >= 1000 ? "%.0f" : "%.4g", number);
}

/* The titles are the row that is NULL. */
static void print_row(struct mori_page *page, const json_t *row, const char *const *columns,
		      const int *widths)
{
	for (size_t i = 0; columns[2 * i]; i++) {
		MORI_AUTO_FREE char *text = row ? mori_table_cell(row, columns[2 * i]) : NULL;

		fprintf(page->out, "  %-*s", columns[2 * i + 2] ? widths[i] : 0,
			text ? text : columns[2 * i + 1]);
	}
	fputc('\n', page->out);
}

void mori_print_table(struct mori_page *page, json_t *rows, const char *const *columns)
{
	int widths[MAX_COLUMNS];

	for (size_t i = 0; columns[2 * i]; i++) {
		widths[i] = strlen(columns[2 * i + 1]);
		mori_each(row, rows) {
			MORI_AUTO_FREE char *text = mori_table_cell(row, columns[2 * i]);

			widths[i] = MAX(widths[i], (int)strlen(text));
		}
	}
	print_row(page, NULL, columns, widths);
	mori_each(row, rows)
		print_row(page, row, columns, widths);
}
