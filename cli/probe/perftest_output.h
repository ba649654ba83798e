#ifndef MORI_PROBE_PERFTEST_OUTPUT_H
#define MORI_PROBE_PERFTEST_OUTPUT_H

/**
 * mori_perftest_figure() - the last row's average Gb/s or typical microseconds
 * Return: 0 if @output has no table that is recognised.
 */
double mori_perftest_figure(const char *output);

#endif
