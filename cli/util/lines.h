#ifndef MORI_UTIL_LINES_H
#define MORI_UTIL_LINES_H

/**
 * mori_find_line() - the rest of the first line of a file that starts with @prefix, trimmed
 * Return: new text, or NULL if there is no such line or the file cannot be read.
 */
char *mori_find_line(const char *root, const char *path, const char *prefix);

/** mori_last_lines() - new text: the end of a program's @output on one line, safe to print */
char *mori_last_lines(const char *output);

#endif
