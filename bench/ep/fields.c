/* What a token holds on its way: its input, that quantised, the experts' results, and their sum. */
#include "bench/ep/numbers.h"
#include "bench/ep/reference.h"
#include "runtime/base/util.h"

/* Rows are worked out in pieces, each a whole number of every format's blocks. */
#define PIECE 128
#define SMALL_BLOCK 32
#define BYTE_VALUES 256

/* The rows that add up to a token's sum. */
struct terms {
	int count;
	int32_t owners[MORI_EP_MOST_OWNERS];
	float weights[MORI_EP_MOST_OWNERS];
	bool ends_group[MORI_EP_MOST_OWNERS]; /* whose rows are added before they travel */
};

size_t mori_ep_field_bytes(const struct mori_ep_plan *plan, enum mori_ep_field field)
{
	switch (field) {
	case MORI_EP_FIELD_ROW:
		return mori_ep_row_bytes(plan);
	case MORI_EP_FIELD_INPUT:
		return mori_ep_input_bytes(plan);
	case MORI_EP_FIELD_SCALES:
		return plan->config.scale_bytes;
	case MORI_EP_FIELD_ORIGIN:
		return sizeof(int32_t);
	case MORI_EP_FIELD_RESULT:
	case MORI_EP_FIELD_SUM:
		return mori_ep_result_bytes(plan);
	case MORI_EP_FIELD_WEIGHTS:
		return plan->unweighted ? 0 : plan->config.top_k * sizeof(float);
	default:
		return plan->config.top_k * sizeof(int32_t);
	}
}

static void fill_randomly(uint64_t seed, void *out, size_t size)
{
	uint64_t last = mori_ep_mix(seed, size / 8);
	uint8_t *bytes = out;

	for (size_t i = 0; i < size / 8; i++)
		memcpy(bytes + i * 8, &(uint64_t){ mori_ep_mix(seed, i) }, 8);
	memcpy(bytes + size / 8 * 8, &last, size % 8);
}

/*
 * A piece of bf16 to be quantised. Its elements span 16 binades below a top exponent, which is any
 * that bf16 has, and differs a little between the small blocks. Some blocks are zeros, and some
 * have a NaN or an infinity.
 */
static void make_input(const struct mori_ep_truth *truth, int32_t origin, int first,
		       uint16_t codes[PIECE])
{
	uint64_t seed = mori_ep_mix(mori_ep_seed_of(truth, MORI_EP_FIELD_INPUT, origin), first);

	fill_randomly(seed, codes, PIECE * sizeof(*codes));
	for (int block = 0; block < PIECE / SMALL_BLOCK; block++) {
		unsigned noise = seed >> (16 + 8 * block) & 0xff;
		int top = (int)(seed % 255) - (int)(noise % 4);
		bool zeros = noise >= 240 || seed >> 59 == 0;

		for (int i = block * SMALL_BLOCK; i < (block + 1) * SMALL_BLOCK; i++)
			codes[i] = zeros ? codes[i] & 0x8000
					 : (codes[i] & 0x807f) | MAX(top - (codes[i] >> 7 & 15), 0)
									 << 7;
		if (noise < 8)
			codes[block * SMALL_BLOCK + (seed >> 48) % SMALL_BLOCK] =
				0x7f80 | (noise & 1) << 15 | (noise & 2);
	}
}

static void store_scale(const struct mori_ep_plan *plan, uint8_t *scales, int block, float scale)
{
	uint32_t bits = mori_reference_encode(MORI_DTYPE_F32, scale);

	if (plan->quant != MORI_EP_QUANT_FP8_BLOCKWISE || plan->scale_format == MORI_EP_SCALE_E8M0)
		scales[block] = bits >> 23;
	else
		memcpy(scales + block * sizeof(bits), &bits, sizeof(bits));
}

/* @field is the input, the row or the scales. */
static void write_quantised(const struct mori_ep_truth *truth, enum mori_ep_field field,
			    int32_t origin, uint8_t *out)
{
	const struct mori_ep_plan *plan = truth->plan;
	enum mori_dtype dtype = mori_ep_row_dtype(plan);
	bool power = plan->quant != MORI_EP_QUANT_FP8_BLOCKWISE || plan->scale_format;
	int block = mori_ep_quant_block(plan->quant);
	uint16_t input[PIECE];
	uint8_t codes[PIECE];
	float values[PIECE], scale;

	for (int first = 0; first < plan->config.hidden; first += block) {
		int count = MIN(block, plan->config.hidden - first);

		if (first % PIECE == 0)
			make_input(truth, origin, first, input);
		if (field == MORI_EP_FIELD_INPUT) {
			memcpy(out + first * sizeof(*input), input + first % PIECE,
			       count * sizeof(*input));
			continue;
		}
		for (int i = 0; i < count; i++)
			memcpy(&values[i], &(uint32_t){ (uint32_t)input[first % PIECE + i] << 16 },
			       sizeof(float));
		scale = mori_reference_quantise(dtype, power, values, count,
						field == MORI_EP_FIELD_ROW ? codes : NULL);
		if (field == MORI_EP_FIELD_SCALES)
			store_scale(plan, out, first / block, scale);
		else if (dtype != MORI_DTYPE_FP4)
			memcpy(out + first, codes, count);
		else
			for (int i = 0; i + 1 < count; i += 2)
				out[(first + i) / 2] = codes[i] | codes[i + 1] << 4;
	}
}

/* They use all of a float's bits, so a product or a sum in another order shows. */
static float weight_of(const struct mori_ep_truth *truth, int32_t origin, int slot)
{
	return 0x1p-24f *
	       (mori_ep_mix(mori_ep_seed_of(truth, MORI_EP_FIELD_WEIGHTS, origin), slot) >> 40);
}

static void list_terms(const struct mori_ep_truth *truth, int32_t origin, struct terms *terms)
{
	const struct mori_ep_plan *plan = truth->plan;
	const int32_t *ids = truth->ids + (size_t)origin * plan->config.top_k;
	bool weighted = mori_ep_is_by_expert(plan) && !plan->unweighted;
	int group = !mori_ep_is_multi_node(plan)
			    ? 1
			    : mori_ep_rank_owners(plan) * (truth->direct ? 1 : plan->node_ranks);

	terms->count = mori_ep_truth_owners(truth, origin, terms->owners);
	for (int i = 0; i < terms->count; i++) {
		terms->weights[i] = !weighted;
		for (int slot = 0; weighted && slot < plan->config.top_k; slot++)
			if (ids[slot] == terms->owners[i])
				terms->weights[i] += weight_of(truth, origin, slot);
		terms->ends_group[i] = i + 1 == terms->count ||
				       terms->owners[i + 1] / group != terms->owners[i] / group;
	}
}

static void round_to(enum mori_dtype dtype, float *values, int count)
{
	for (int i = 0; i < count; i++)
		values[i] = mori_reference_decode(dtype, mori_reference_encode(dtype, values[i]));
}

static void send_over_wire(const struct mori_ep_plan *plan, float *values, int count)
{
	bool fp4 = plan->wire == MORI_EP_WIRE_FP4_BLOCKWISE;
	enum mori_dtype dtype = fp4		   ? MORI_DTYPE_FP4
				: plan->wire_dtype ? plan->wire_dtype
						   : MORI_DTYPE_FP8_E4M3;
	int block = fp4 ? SMALL_BLOCK : PIECE;
	uint8_t codes[PIECE];

	if (plan->wire == MORI_EP_WIRE_FP8_DIRECT)
		round_to(dtype, values, count);
	for (; plan->wire >= MORI_EP_WIRE_FP8_BLOCKWISE && count > 0;
	     values += block, count -= block) {
		float scale =
			mori_reference_quantise(dtype, false, values, MIN(block, count), codes);

		for (int i = 0; i < MIN(block, count); i++)
			values[i] = mori_reference_decode(dtype, codes[i]) * scale;
	}
}

/* On one node each row travels alone. Across nodes each group's sum does. */
static void sum_piece(const struct mori_ep_truth *truth, const struct terms *terms,
		      const uint8_t *bytes, int count, uint32_t *codes)
{
	const struct mori_ep_plan *plan = truth->plan;
	bool across = mori_ep_is_multi_node(plan);
	float sums[PIECE] = { 0 }, group[PIECE] = { 0 }, row[PIECE];

	for (int term = 0; term < terms->count; term++) {
		for (int i = 0; i < count; i++)
			row[i] = truth->values[terms->owners[term] + bytes[i]];
		if (!across)
			send_over_wire(plan, row, count);
		for (int i = 0; i < count; i++)
			row[i] *= terms->weights[term];
		for (int i = 0; i < count; i++)
			group[i] += row[i];
		if (!terms->ends_group[term])
			continue;
		if (across) {
			round_to(plan->config.combine_dtype, group, count);
			send_over_wire(plan, group, count);
		}
		for (int i = 0; i < count; i++)
			sums[i] += group[i];
		memset(group, 0, sizeof(group));
	}
	for (int i = 0; i < count; i++)
		codes[i] = mori_reference_encode(plan->config.combine_dtype, sums[i]);
}

/* Element i of @out becomes entry @bytes[i] of @codes. */
static void look_up(void *out, size_t size, const uint32_t *codes, const uint8_t *bytes, int count)
{
	for (int i = 0; size == 1 && i < count; i++)
		((uint8_t *)out)[i] = codes[bytes[i]];
	for (int i = 0; size == 2 && i < count; i++)
		((uint16_t *)out)[i] = codes[bytes[i]];
	for (int i = 0; size == 4 && i < count; i++)
		((uint32_t *)out)[i] = codes[bytes[i]];
}

/* Unless a wire has blocks, a sum depends only on its element's byte, so 256 serve a whole row. */
static void write_elements(const struct mori_ep_truth *truth, enum mori_ep_field field,
			   int32_t origin, int owner, char *out)
{
	const struct mori_ep_config *config = &truth->plan->config;
	uint64_t seed = mori_ep_seed_of(truth, MORI_EP_FIELD_RESULT, origin);
	size_t size = mori_dtype_bytes(config->combine_dtype, 1);
	bool is_sum = field == MORI_EP_FIELD_SUM,
	     by_piece = is_sum && (truth->plan->wire >= MORI_EP_WIRE_FP8_BLOCKWISE ||
				   config->hidden < BYTE_VALUES);
	uint8_t bytes[PIECE], in_order[BYTE_VALUES];
	uint32_t sums[BYTE_VALUES];
	struct terms terms;

	for (int i = 0; i < BYTE_VALUES; i++)
		in_order[i] = i;
	if (is_sum)
		list_terms(truth, origin, &terms);
	for (int first = 0; is_sum && !by_piece && first < BYTE_VALUES; first += PIECE)
		sum_piece(truth, &terms, in_order + first, PIECE, sums + first);
	for (int first = 0; first < config->hidden; first += PIECE) {
		int count = MIN(PIECE, config->hidden - first);

		fill_randomly(mori_ep_mix(seed, first), bytes, count);
		if (by_piece)
			sum_piece(truth, &terms, bytes, count, sums);
		look_up(out + first * size, size, is_sum ? sums : truth->codes + owner,
			by_piece ? in_order : bytes, count);
	}
}

static void write_weight_sums(const struct mori_ep_truth *truth, int32_t origin, float *sums)
{
	struct terms terms;

	list_terms(truth, origin, &terms);
	for (int slot = 0; slot < truth->plan->config.top_k; slot++) {
		float weight = weight_of(truth, origin, slot), group = 0;

		sums[slot] = 0;
		for (int term = 0; term < terms.count; term++) {
			group += weight;
			if (terms.ends_group[term]) {
				sums[slot] += group;
				group = 0;
			}
		}
	}
}

void mori_ep_truth_field(const struct mori_ep_truth *truth, enum mori_ep_field field,
			 int32_t origin, int owner, void *out)
{
	size_t bytes = mori_ep_field_bytes(truth->plan, field);

	switch (field) {
	case MORI_EP_FIELD_IDS:
		memcpy(out, truth->ids + (size_t)origin * truth->plan->config.top_k, bytes);
		break;
	case MORI_EP_FIELD_ORIGIN:
		memcpy(out, &origin, bytes);
		break;
	case MORI_EP_FIELD_WEIGHTS:
		for (size_t slot = 0; slot < bytes / sizeof(float); slot++)
			((float *)out)[slot] = weight_of(truth, origin, slot);
		break;
	case MORI_EP_FIELD_WEIGHT_SUM:
		write_weight_sums(truth, origin, out);
		break;
	case MORI_EP_FIELD_RESULT:
	case MORI_EP_FIELD_SUM:
		write_elements(truth, field, origin, owner, out);
		break;
	default:
		if (truth->plan->quant) {
			write_quantised(truth, field, origin, out);
			break;
		}
		field = field == MORI_EP_FIELD_INPUT ? MORI_EP_FIELD_ROW : field;
		fill_randomly(mori_ep_seed_of(truth, field, origin), out, bytes);
	}
}
