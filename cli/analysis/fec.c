#include "cli/analysis/fec.h"

/* The bits on the wire for each bit of data, with RS(544,514). */
#define LINE_OVERHEAD 1.0625

double mori_line_bits_per_second(const json_t *nic)
{
	json_t *links = mori_fact(nic, NIC_LINKS);
	double sum = 0;

	/* A bond's members add up. */
	mori_each(link, json_array_size(links) > 1 ? links : NULL)
		sum += MAX(mori_fact_real(link, LINK_GBPS, -1), 0);
	return (sum > 0 ? sum : mori_fact_real(nic, NIC_GBPS, -1)) * 1e9 * LINE_OVERHEAD;
}

static double rise(const json_t *before, const json_t *after, enum mori_fact counter)
{
	double first = mori_fact_real(before, counter, -1);

	return first < 0 ? -1 : mori_fact_real(after, counter, -1) - first;
}

/* A corrected block had at least one wrong bit. A link that trains corrects many. */
double mori_bit_error_rate_between(const json_t *nic, const json_t *before, const json_t *after)
{
	double bits = MAX(rise(before, after, COUNTER_FEC_CORRECTED_BITS),
			  rise(before, after, COUNTER_FEC_CORRECTED_BLOCKS));
	double seconds = rise(before, after, COUNTER_FEC_CLOCK) / 1e6;
	double line = mori_line_bits_per_second(nic);

	if (bits <= 0 || seconds <= 0 || line <= 0 || rise(before, after, COUNTER_LINK_DOWNS) > 0)
		return 0;
	return bits / line / (seconds + MORI_FEC_COUNT_SECONDS);
}
