/* KFD lists the xGMI links as they were when the driver started; gpu_metrics has them as they are.
 */
#include "cli/rules/xgmi.h"

#include "cli/rules/gpus.h"

#define BOARD_LANES 16
/* The least that a driver says of a whole link on a board: 16 lanes at 25 Gb/s. */
#define BOARD_MBPS 50000

static long reading_of(const json_t *gpu, enum mori_fact fact)
{
	return mori_fact_int(mori_fact(gpu, GPU_READINGS), fact, -1);
}

static bool has_xgmi(const struct mori_case *c, const json_t *gpu)
{
	return json_array_size(mori_fact(gpu, GPU_XGMI)) || mori_gpu_is_on_board(c, gpu) ||
	       reading_of(gpu, READING_XGMI_UP) > 0;
}

static long best_of_model(const struct mori_case *c, const json_t *like, enum mori_fact fact)
{
	long best = 0;

	mori_each_amd_gpu(gpu, c)
		if (mori_fact_same(gpu, like, DEVICE_MODEL))
			best = MAX(best, reading_of(gpu, fact));
	return best;
}

/* A VF can show every link as down, but then so do its siblings. */
static bool hides_its_links(const struct mori_case *c, const json_t *gpu)
{
	return mori_fact_true(c->node, HOST_VIRTUAL_MACHINE) &&
	       !best_of_model(c, gpu, READING_XGMI_UP);
}

/* A slot that leads nowhere may read as down, so it is the links that are up that count. */
static double count_lost(const struct mori_case *c, const json_t *gpu)
{
	long up = reading_of(gpu, READING_XGMI_UP), wanted;
	long peers = (long)json_array_size(mori_fact(gpu, GPU_XGMI));

	if (up < 0 || !has_xgmi(c, gpu) || hides_its_links(c, gpu))
		return 0;
	/* A guest may have part of a board, whose GPUs have a link to each peer. */
	if (mori_gpu_is_on_board(c, gpu))
		wanted = mori_count_on_board(c) - 1;
	else
		wanted = mori_gpu_is_board_model(gpu) ? peers : !!peers;
	return (double)(MAX(MAX(wanted, best_of_model(c, gpu, READING_XGMI_UP)), up) - up);
}

/* A link has two ends. This is the GPU whose lost links account for all that the others lost. */
static const json_t *find_common_end(const struct mori_case *c)
{
	const json_t *worst = NULL;
	double most = 0, second = 0, sum = 0;

	mori_each_amd_gpu(gpu, c) {
		double lost = count_lost(c, gpu);

		sum += lost;
		second = MAX(second, MIN(lost, most));
		worst = lost > most ? gpu : worst;
		most = MAX(most, lost);
	}
	return most > second && sum <= 2 * most ? worst : NULL;
}

void mori_judge_xgmi_state(struct mori_case *c)
{
	const char *what = "the state of its xGMI links";
	const json_t *common = find_common_end(c);

	mori_each_amd_gpu(gpu, c) {
		json_t *readings = has_xgmi(c, gpu) ? mori_case_at_readings(c, gpu) : NULL;
		double lost = count_lost(c, gpu);
		long up;

		if (!readings || !mori_known_int(c, readings, READING_XGMI_UP, what, &up))
			continue;
		if (up < 0 || hides_its_links(c, gpu))
			mori_unknown(c, "%s is unknown: in a virtual machine, all can read as down",
				     what);
		else if (lost > 0 && common && gpu != common)
			mori_info(c, "it has lost an xGMI link, which probably leads to %s",
				  mori_fact_text(common, DEVICE_PCI, "?"));
		else if (lost > 0)
			mori_warn(c, "%.0f of its %.0f xGMI links %s down", lost, lost + (double)up,
				  lost > 1 ? "are" : "is");
		else
			mori_pass(c, "%ld xGMI link%s up", up, up == 1 ? " is" : "s are");
	}
}

static long rating_of(const json_t *gpu, size_t link)
{
	return (long)json_integer_value(json_array_get(mori_fact(gpu, GPU_XGMI_MBPS), link));
}

/* Other models have links of several widths by design. */
static long whole_rating(const struct mori_case *c)
{
	long best = BOARD_MBPS;

	mori_each_amd_gpu(gpu, c)
		for (size_t i = 0; i < json_array_size(mori_fact(gpu, GPU_XGMI_MBPS)); i++)
			best = MAX(best, rating_of(gpu, i));
	return best;
}

static bool is_narrow(const json_t *gpu, size_t link, long whole)
{
	return mori_gpu_is_board_model(gpu) && rating_of(gpu, link) > 0 &&
	       rating_of(gpu, link) < whole - whole / 10;
}

static int count_narrow(const json_t *gpu, long whole)
{
	int count = 0;

	for (size_t i = 0; i < json_array_size(mori_fact(gpu, GPU_XGMI_MBPS)); i++)
		count += is_narrow(gpu, i, whole);
	return count;
}

static void judge_ratings(struct mori_case *c, long whole)
{
	int own = count_narrow(c->gpu, whole);

	mori_each(peer, own ? mori_fact(c->gpu, GPU_XGMI) : NULL) {
		const char *address = mori_json_text(peer, "", "?");
		double gbytes = (double)rating_of(c->gpu, peer_index) / 1000;

		/* The end with more narrow links is the one at fault. */
		if (!is_narrow(c->gpu, peer_index, whole) ||
		    own < count_narrow(mori_fact_find(c->node, NODE_GPUS, DEVICE_PCI, address),
				       whole))
			continue;
		if (own == 1)
			mori_warn(c, "KFD rates its xGMI link to %s at only %g GB/s, not %g",
				  address, gbytes, (double)whole / 1000);
		else
			mori_warn(c, "KFD rates %d of its xGMI links at only %g GB/s, not %g", own,
				  gbytes, (double)whole / 1000);
		return;
	}
}

static void judge_lanes(struct mori_case *c, const json_t *readings)
{
	long widest = MAX(best_of_model(c, c->gpu, READING_XGMI_LANES),
			  mori_gpu_is_board_model(c->gpu) ? BOARD_LANES : 0);
	long fastest = best_of_model(c, c->gpu, READING_XGMI_GBPS), lanes, gbps;

	if (!mori_known_int(c, readings, READING_XGMI_LANES, "the width of its xGMI links", &lanes))
		return;
	if (lanes < widest)
		mori_warn(c, "its xGMI links have %ld lanes, not %ld", lanes, widest);
	if (!mori_known_int(c, readings, READING_XGMI_GBPS, "the rate of its xGMI links", &gbps))
		return;
	if (gbps < fastest)
		mori_warn(c, "its xGMI lanes run at %ld Gb/s, and other GPUs' at %ld", gbps,
			  fastest);
	else
		mori_pass(c, "its xGMI links have %ld lanes at %ld Gb/s", lanes, gbps);
}

void mori_judge_xgmi_width(struct mori_case *c)
{
	long whole = whole_rating(c);

	mori_each_amd_gpu(gpu, c) {
		json_t *readings = has_xgmi(c, gpu) ? mori_case_at_readings(c, gpu) : NULL;

		if (!readings)
			continue;
		judge_lanes(c, readings);
		judge_ratings(c, whole);
	}
}
