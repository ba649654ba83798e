#include "bench/ep/member.h"

#include <math.h>
#include <stdlib.h>

#include "bench/ep/numbers.h"
#include "runtime/base/log.h"

#define CHUNK_BYTES ((size_t)1 << 20)
#define ALIGNMENT 256
/* Not NaN in any type, since NaN can be the right result. */
#define POISON 0x5a

static const char *const field_names[] = {
	[MORI_EP_FIELD_ROW] = "dispatch delivered a wrong row",
	[MORI_EP_FIELD_IDS] = "dispatch delivered wrong ids",
	[MORI_EP_FIELD_WEIGHTS] = "dispatch delivered wrong weights",
	[MORI_EP_FIELD_SCALES] = "dispatch delivered wrong scales",
	[MORI_EP_FIELD_ORIGIN] = "dispatch delivered a wrong origin",
	[MORI_EP_FIELD_SUM] = "combine gave a wrong sum",
	[MORI_EP_FIELD_WEIGHT_SUM] = "combine gave a wrong sum of weights",
};

static size_t capacity_of(const struct mori_ep_plan *plan)
{
	size_t all = (size_t)plan->ranks * plan->config.max_tokens;

	return plan->config.max_received ? MIN(all, (size_t)plan->config.max_received) : all;
}

static void *carve(const struct mori_ep_member *member, size_t *used, size_t rows,
		   enum mori_ep_field field)
{
	size_t start = *used, bytes = rows * mori_ep_field_bytes(member->plan, field);

	*used += roundup(bytes, ALIGNMENT);
	return member->arrays && bytes ? member->arrays + start : NULL;
}

/* Fills in the calls' arguments, and returns the size of the arrays. */
static size_t lay_out(struct mori_ep_member *member)
{
	const struct mori_ep_plan *plan = member->plan;
	size_t used = 0, tokens = plan->config.max_tokens;

	member->dispatch = (struct mori_ep_dispatch_args){
		.size = sizeof(member->dispatch),
		.flags = plan->count_experts ? MORI_EP_COUNT_EXPERTS : 0,
		.grid = plan->dispatch_grid,
	};
	member->combine = (struct mori_ep_combine_args){
		.size = sizeof(member->combine),
		.flags = (plan->zero_copy ? MORI_EP_ZERO_COPY : 0) |
			 (plan->sum_weights ? MORI_EP_SUM_WEIGHTS : 0),
		.wire = plan->wire,
		.wire_dtype = plan->wire_dtype,
		.weights = member->buffers.weights,
		.grid = plan->combine_grid,
	};
	member->dispatch.rows = carve(member, &used, tokens, MORI_EP_FIELD_ROW);
	member->dispatch.ids = carve(member, &used, tokens, MORI_EP_FIELD_IDS);
	member->dispatch.weights = carve(member, &used, tokens, MORI_EP_FIELD_WEIGHTS);
	member->dispatch.scales = carve(member, &used, tokens, MORI_EP_FIELD_SCALES);
	member->combine.rows =
		plan->zero_copy ? member->buffers.results
				: carve(member, &used, capacity_of(plan), MORI_EP_FIELD_RESULT);
	member->combine.out = carve(member, &used, tokens, MORI_EP_FIELD_SUM);
	member->combine.out_weights = carve(member, &used, tokens, MORI_EP_FIELD_WEIGHT_SUM);
	return used;
}

size_t mori_ep_member_bytes(const struct mori_ep_plan *plan)
{
	return lay_out(&(struct mori_ep_member){ .plan = plan });
}

static size_t widest_field(const struct mori_ep_plan *plan)
{
	size_t bytes = 0;

	for (int field = 0; field <= MORI_EP_FIELD_WEIGHT_SUM; field++)
		bytes = MAX(bytes, mori_ep_field_bytes(plan, field));
	return roundup(bytes, ALIGNMENT);
}

/* The chunk is followed by an expected field, and by the reference's scratch row. */
static size_t chunk_bytes(const struct mori_ep_plan *plan)
{
	return MAX(CHUNK_BYTES, widest_field(plan));
}

int mori_ep_member_init(struct mori_ep_member *member, const struct mori_ep_plan *plan)
{
	int err = mori_ep_create(member->shmem, &plan->config, &member->ep);

	member->plan = plan;
	member->buffers.size = sizeof(member->buffers);
	if (!err)
		err = mori_ep_get_buffers(member->ep, &member->buffers);
	if (!err)
		err = mori_gpu_alloc(member->gpu, MORI_GPU_MEMORY_DEVICE,
				     mori_ep_member_bytes(plan), (void **)&member->arrays);
	if (err)
		return err;
	lay_out(member);
	member->chunk = malloc(chunk_bytes(plan) + 2 * widest_field(plan));
	member->origins =
		calloc((size_t)plan->ranks * plan->config.max_tokens, sizeof(*member->origins));
	return member->chunk && member->origins
		       ? 0
		       : mori_log_errno(ENOMEM, "rank %d: make room to check results",
					member->rank);
}

void mori_ep_member_release(struct mori_ep_member *member)
{
	mori_gpu_free(member->gpu, MORI_GPU_MEMORY_DEVICE, member->arrays);
	mori_ep_destroy(member->ep);
	free(member->chunk);
	free(member->origins);
	member->ep = NULL;
	member->arrays = member->chunk = NULL;
	member->origins = NULL;
}

int mori_ep_member_begin(struct mori_ep_member *member, enum mori_ep_phase phase, void *stream)
{
	bool split = member->plan->split;

	if (phase == MORI_EP_DISPATCH)
		return (split ? mori_ep_dispatch_send
			      : mori_ep_dispatch)(member->ep, &member->dispatch, stream);
	return (split ? mori_ep_combine_send : mori_ep_combine)(member->ep, &member->combine,
								stream);
}

int mori_ep_member_end(struct mori_ep_member *member, enum mori_ep_phase phase, void *stream)
{
	if (!member->plan->split)
		return 0;
	return phase == MORI_EP_DISPATCH ? mori_ep_dispatch_receive(member->ep, 0, stream)
					 : mori_ep_combine_receive(member->ep, stream);
}

int mori_ep_member_call(struct mori_ep_member *member, enum mori_ep_phase phase, void *stream)
{
	int err = mori_ep_member_begin(member, phase, stream);

	return err ? err : mori_ep_member_end(member, phase, stream);
}

static size_t list_own_tokens(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	for (int token = 0; token < truth->tokens[member->rank]; token++)
		member->origins[token] = member->rank * member->plan->config.max_tokens + token;
	return truth->tokens[member->rank];
}

/* Row i of @array becomes @field of the token member->origins[i]. */
static int upload(struct mori_ep_member *member, const struct mori_ep_truth *truth,
		  enum mori_ep_field field, const void *array, size_t rows)
{
	size_t bytes = mori_ep_field_bytes(member->plan, field),
	       capacity = chunk_bytes(member->plan);
	int err = 0;

	for (size_t first = 0; bytes && first < rows && !err; first += capacity / bytes) {
		size_t count = MIN(capacity / bytes, rows - first);

		for (size_t i = 0; i < count; i++)
			mori_ep_truth_field(truth, field, member->origins[first + i], member->rank,
					    member->chunk + i * bytes,
					    (uint8_t *)member->chunk + capacity);
		err = mori_gpu_copy(member->gpu, (char *)array + first * bytes, member->chunk,
				    count * bytes);
	}
	return err;
}

static void compare_row(struct mori_ep_member *member, enum mori_ep_field field, size_t row,
			const void *seen, const void *expected)
{
	const struct mori_ep_config *config = &member->plan->config;
	size_t bytes = mori_ep_field_bytes(member->plan, field);
	size_t size = field == MORI_EP_FIELD_SUM ? mori_dtype_bytes(config->combine_dtype, 1) : 1;
	int32_t origin = member->origins[row];

	if (!memcmp(seen, expected, bytes))
		return;
	for (size_t i = 0; i < bytes / size && !*member->wrong; i++) {
		uint32_t got = mori_reference_code(seen, size, i),
			 wanted = mori_reference_code(expected, size, i);

		if (got == wanted || (field == MORI_EP_FIELD_SUM &&
				      isnan(mori_reference_decode(config->combine_dtype, got)) &&
				      isnan(mori_reference_decode(config->combine_dtype, wanted))))
			continue;
		snprintf(
			member->wrong, sizeof(member->wrong),
			"rank %d: %s: row %zu, for token %d of rank %d, has %#x at byte %zu; expected %#x",
			member->rank, field_names[field], row, origin % config->max_tokens,
			origin / config->max_tokens, got, i * size, wanted);
	}
}

static int compare(struct mori_ep_member *member, const struct mori_ep_truth *truth,
		   enum mori_ep_field field, const void *array, size_t rows)
{
	size_t bytes = mori_ep_field_bytes(member->plan, field),
	       capacity = chunk_bytes(member->plan);
	char *expected = member->chunk + capacity, *scratch = expected + widest_field(member->plan);

	for (size_t first = 0; bytes && first < rows && !*member->wrong;
	     first += capacity / bytes) {
		size_t count = MIN(capacity / bytes, rows - first);
		int err = mori_gpu_copy(member->gpu, member->chunk,
					(const char *)array + first * bytes, count * bytes);

		if (err)
			return err;
		for (size_t i = 0; i < count; i++) {
			mori_ep_truth_field(truth, field, member->origins[first + i], member->rank,
					    expected, (uint8_t *)scratch);
			compare_row(member, field, first + i, member->chunk + i * bytes, expected);
		}
	}
	return 0;
}

int mori_ep_member_load(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	const void *const arrays[] = {
		[MORI_EP_FIELD_ROW] = member->dispatch.rows,
		[MORI_EP_FIELD_IDS] = member->dispatch.ids,
		[MORI_EP_FIELD_WEIGHTS] = member->dispatch.weights,
		[MORI_EP_FIELD_SCALES] = member->dispatch.scales,
	};
	size_t tokens = list_own_tokens(member, truth);
	int err = 0;

	member->dispatch.tokens = member->combine.tokens = tokens;
	for (size_t field = 0; field < ARRAY_SIZE(arrays) && !err; field++)
		err = upload(member, truth, field, arrays[field], tokens);
	return err ? err : mori_ep_member_poison(member, truth);
}

static void *received_array(const struct mori_ep_member *member, enum mori_ep_field field)
{
	void *const arrays[] = {
		[MORI_EP_FIELD_ROW] = member->buffers.rows,
		[MORI_EP_FIELD_IDS] = member->buffers.ids,
		[MORI_EP_FIELD_WEIGHTS] = member->buffers.weights,
		[MORI_EP_FIELD_SCALES] = member->buffers.scales,
		[MORI_EP_FIELD_ORIGIN] = member->buffers.origins,
	};

	return arrays[field];
}

/* With too little room there is no result to check: dispatch fails. */
static size_t list_arrivals(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	size_t rows = mori_ep_truth_arrivals(truth, member->rank, member->origins);

	return MIN(rows, member->buffers.capacity);
}

static int poison(struct mori_ep_member *member, enum mori_ep_field field, void *array, size_t rows)
{
	return mori_gpu_fill(member->gpu, array, POISON,
			     rows * mori_ep_field_bytes(member->plan, field));
}

int mori_ep_member_poison(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	size_t rows = list_arrivals(member, truth), tokens = truth->tokens[member->rank];
	int err = poison(member, MORI_EP_FIELD_SUM, member->combine.out, tokens);

	if (!err)
		err = poison(member, MORI_EP_FIELD_WEIGHT_SUM, member->combine.out_weights, tokens);
	for (int field = 0; field <= MORI_EP_FIELD_ORIGIN && !err; field++)
		err = poison(member, field, received_array(member, field), rows);
	return err;
}

static int check_expert_counts(struct mori_ep_member *member, const struct mori_ep_truth *truth,
			       size_t rows)
{
	const struct mori_ep_config *config = &member->plan->config;
	int32_t *counts = (int32_t *)member->chunk, first = member->rank * config->local_experts;
	int err = mori_gpu_copy(member->gpu, counts, member->buffers.expert_counts,
				config->local_experts * sizeof(*counts));

	for (size_t i = 0; i < rows * config->top_k && !err; i++) {
		int32_t id = truth->ids[(size_t)member->origins[i / config->top_k] * config->top_k +
					i % config->top_k];

		if (id >= first && id < first + config->local_experts)
			counts[id - first]--;
	}
	for (int i = 0; i < config->local_experts && !err && !*member->wrong; i++)
		if (counts[i])
			snprintf(member->wrong, sizeof(member->wrong),
				 "rank %d: dispatch's count for expert %d is off by %d",
				 member->rank, first + i, counts[i]);
	return err;
}

int mori_ep_member_check_dispatch(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	size_t rows = list_arrivals(member, truth);
	int32_t count = -1;
	int err = mori_gpu_copy(member->gpu, &count, member->buffers.count, sizeof(count));

	if (!err && (size_t)count != rows && !*member->wrong)
		snprintf(member->wrong, sizeof(member->wrong),
			 "rank %d: dispatch delivered %d rows; expected %zu", member->rank, count,
			 rows);
	/* Origins first: a row in the wrong place explains all else. */
	for (int field = MORI_EP_FIELD_ORIGIN; field >= 0 && !err; field--)
		err = compare(member, truth, field, received_array(member, field), rows);
	return err || !member->plan->count_experts ? err : check_expert_counts(member, truth, rows);
}

int mori_ep_member_run_experts(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	return upload(member, truth, MORI_EP_FIELD_RESULT, member->combine.rows,
		      list_arrivals(member, truth));
}

int mori_ep_member_check_combine(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	size_t tokens = list_own_tokens(member, truth);
	int err = compare(member, truth, MORI_EP_FIELD_SUM, member->combine.out, tokens);

	if (err || !member->plan->sum_weights)
		return err;
	return compare(member, truth, MORI_EP_FIELD_WEIGHT_SUM, member->combine.out_weights,
		       tokens);
}
