/* A link's bit error rate before FEC, from what FEC corrected. */
#ifndef MORI_ANALYSIS_FEC_H
#define MORI_ANALYSIS_FEC_H

#include "cli/model/facts.h"

/* RS(544,514) is designed for up to 2.4e-4, and a good lane stays below 1e-7. */
#define MORI_HIGH_BIT_ERROR_RATE 1e-5
/* Some drivers renew their counts only this often, so a shorter look sees none or all of it. */
#define MORI_FEC_COUNT_SECONDS 1

/** mori_line_bits_per_second() - what a NIC's links carry with FEC's own bits; negative if unknown
 */
double mori_line_bits_per_second(const json_t *nic);

/** mori_bit_error_rate_between() - the least that two records of COUNTER_ facts prove, or 0 */
double mori_bit_error_rate_between(const json_t *nic, const json_t *before, const json_t *after);

#endif
