/* The host's steps, which fill a rank's arrays from the reference and compare them with it. */
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>

#include "bench/ep/member.h"
#include "bench/ep/numbers.h"
#include "runtime/base/log.h"

#define CHUNK_BYTES ((size_t)1 << 20)
#define ALIGNMENT 256
#define WORD 4
/* Not NaN in any type, since NaN can be the right result. */
#define POISON 0x5a

/* Rows that lie one after the other: a rank's own tokens, or those that one owner receives. */
struct run {
	size_t first, rows;
	bool has_gap; /* the next row must stay unwritten */
	int owner;
	const int32_t *origins; /* NULL for the rank's own tokens */
};

struct mori_ep_checker {
	size_t chunk_bytes;
	char *chunk, *column, *expected; /* rows on their way; a word of each; a single row */
	int32_t *origins;
	size_t *ends;
	const struct mori_ep_truth *poisoned; /* only its gaps are known to hold poison */
	int run_count;
	struct run runs[];
};

static const char *const field_names[] = {
	[MORI_EP_FIELD_ROW] = "dispatch delivered a wrong row",
	[MORI_EP_FIELD_IDS] = "dispatch delivered wrong ids",
	[MORI_EP_FIELD_WEIGHTS] = "dispatch delivered wrong weights",
	[MORI_EP_FIELD_SCALES] = "dispatch delivered wrong scales",
	[MORI_EP_FIELD_ORIGIN] = "dispatch delivered a wrong origin",
	[MORI_EP_FIELD_SUM] = "combine gave a wrong sum",
	[MORI_EP_FIELD_WEIGHT_SUM] = "combine gave a wrong sum of weights",
};

struct mori_ep_checker *mori_ep_checker_create(const struct mori_ep_member *member)
{
	const struct mori_ep_plan *plan = member->plan;
	size_t owners = mori_ep_rank_owners(plan), widest = 0, chunk, head;
	size_t origins = (size_t)plan->ranks * plan->config.max_tokens *
			 MIN(owners, (size_t)plan->config.top_k);
	struct mori_ep_checker *checker;

	for (int field = 0; field <= MORI_EP_FIELD_WEIGHT_SUM; field++)
		widest = MAX(widest, roundup(mori_ep_field_bytes(plan, field), ALIGNMENT));
	chunk = MAX(CHUNK_BYTES, widest);
	head = roundup(sizeof(*checker) + owners * (sizeof(struct run) + sizeof(size_t)),
		       ALIGNMENT);
	checker = malloc(head + 2 * chunk + widest + origins * sizeof(int32_t));
	if (!checker)
		return NULL;
	checker->run_count = owners;
	checker->poisoned = NULL;
	checker->ends = (size_t *)(checker->runs + owners);
	checker->chunk_bytes = chunk;
	checker->chunk = (char *)checker + head;
	checker->column = checker->chunk + chunk;
	checker->expected = checker->column + chunk;
	checker->origins = (int32_t *)(checker->expected + widest);
	return checker;
}

static void MORI_PRINTF(2, 3) note_wrong(struct mori_ep_member *member, const char *format, ...)
{
	va_list args;
	int used;

	if (*member->wrong)
		return;
	used = snprintf(member->wrong, sizeof(member->wrong), "rank %d: ", member->rank);
	va_start(args, format);
	vsnprintf(member->wrong + used, sizeof(member->wrong) - used, format, args);
	va_end(args);
}

static struct run own_tokens(const struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	return (struct run){ .rows = truth->ranks[member->rank].tokens };
}

static int32_t origin_of(const struct mori_ep_member *member, const struct run *run, size_t row)
{
	return run->origins ? run->origins[row]
			    : member->rank * member->plan->config.max_tokens + (int32_t)row;
}

static size_t room_for(const struct mori_ep_member *member, size_t rows)
{
	const struct mori_ep_config *config = &member->plan->config;

	if (config->layout == MORI_EP_LAYOUT_PADDED)
		return mori_ep_expert_rows(member->plan);
	return config->layout == MORI_EP_LAYOUT_EXPERT
		       ? roundup(rows, (size_t)MAX(config->expert_alignment, 1))
		       : rows;
}

/*
 * Lays out the runs that the rank receives, and returns their rows. With too little room there is
 * no result to check, since dispatch fails, so the runs only have to stay within the arrays.
 */
static size_t list_arrivals(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	struct mori_ep_checker *checker = member->checker;
	size_t first = 0, listed = 0, capacity = member->buffers.capacity;

	memset(checker->ends, 0, checker->run_count * sizeof(*checker->ends));
	mori_ep_truth_arrivals(truth, member->rank, checker->ends, NULL);
	for (int i = 0; i < checker->run_count; i++) {
		size_t rows = checker->ends[i],
		       room = MIN(room_for(member, rows), capacity - first);

		checker->runs[i] = (struct run){ first, MIN(rows, room),
						 rows < room && truth == checker->poisoned,
						 member->rank * checker->run_count + i,
						 checker->origins + listed };
		checker->ends[i] = listed;
		listed += rows;
		first += room;
	}
	return mori_ep_truth_arrivals(truth, member->rank, checker->ends, checker->origins);
}

static int upload(struct mori_ep_member *member, const struct mori_ep_truth *truth,
		  enum mori_ep_field field, const void *array, const struct run *run)
{
	const struct mori_ep_checker *checker = member->checker;
	size_t bytes = mori_ep_field_bytes(member->plan, field), count;
	int err = 0;

	for (size_t row = 0; array && bytes && row < run->rows && !err; row += count) {
		count = MIN(checker->chunk_bytes / bytes, run->rows - row);
		for (size_t i = 0; i < count; i++)
			mori_ep_truth_field(truth, field, origin_of(member, run, row + i),
					    run->owner, checker->chunk + i * bytes);
		err = mori_gpu_copy(member->gpu, (char *)array + (run->first + row) * bytes,
				    checker->chunk, count * bytes);
	}
	return err;
}

static bool is_by_column(const struct mori_ep_member *member, enum mori_ep_field field)
{
	return field == MORI_EP_FIELD_SCALES &&
	       member->plan->scale_layout == MORI_EP_SCALES_BY_COLUMN;
}

/* Where one word of the scales of a run's first row is. */
static char *column_of(const struct mori_ep_member *member, const struct run *run, size_t word)
{
	const struct mori_ep_config *config = &member->plan->config;
	size_t length = member->buffers.scale_rows, words = config->scale_bytes / WORD;
	size_t start = config->layout == MORI_EP_LAYOUT_PADDED
			       ? run->owner % config->local_experts * words * length
			       : run->first;

	return (char *)member->buffers.scales + (start + word * length) * WORD;
}

static char *output_of(const struct mori_ep_member *member, enum mori_ep_field field,
		       const struct run *run)
{
	void *const arrays[] = {
		[MORI_EP_FIELD_ROW] = member->buffers.rows,
		[MORI_EP_FIELD_IDS] = member->buffers.ids,
		[MORI_EP_FIELD_WEIGHTS] = member->buffers.weights,
		[MORI_EP_FIELD_SCALES] = member->buffers.scales,
		[MORI_EP_FIELD_ORIGIN] = member->buffers.origins,
		[MORI_EP_FIELD_SUM] = member->combine.out,
		[MORI_EP_FIELD_WEIGHT_SUM] = member->combine.out_weights,
	};

	return (char *)arrays[field] + run->first * mori_ep_field_bytes(member->plan, field);
}

/* Brings @count rows of a run into the chunk. */
static int download(struct mori_ep_member *member, enum mori_ep_field field, const struct run *run,
		    size_t row, size_t count)
{
	const struct mori_ep_checker *checker = member->checker;
	size_t bytes = mori_ep_field_bytes(member->plan, field);
	int err = 0;

	if (!is_by_column(member, field))
		return mori_gpu_copy(member->gpu, checker->chunk,
				     output_of(member, field, run) + row * bytes, count * bytes);
	for (size_t word = 0; word < bytes / WORD && !err; word++) {
		err = mori_gpu_copy(member->gpu, checker->column,
				    column_of(member, run, word) + row * WORD, count * WORD);
		for (size_t i = 0; i < count; i++)
			memcpy(checker->chunk + i * bytes + word * WORD, checker->column + i * WORD,
			       WORD);
	}
	return err;
}

static int poison(struct mori_ep_member *member, enum mori_ep_field field, const struct run *run)
{
	size_t bytes = mori_ep_field_bytes(member->plan, field), rows = run->rows + run->has_gap;
	int err = 0;

	if (!bytes || !rows)
		return 0;
	if (!is_by_column(member, field))
		return mori_gpu_fill(member->gpu, output_of(member, field, run), POISON,
				     rows * bytes);
	for (size_t word = 0; word < bytes / WORD && !err; word++)
		err = mori_gpu_fill(member->gpu, column_of(member, run, word), POISON, rows * WORD);
	return err;
}

static void compare_row(struct mori_ep_member *member, const struct mori_ep_truth *truth,
			enum mori_ep_field field, const struct run *run, size_t row,
			const char *seen)
{
	const struct mori_ep_config *config = &member->plan->config;
	size_t bytes = field == MORI_EP_FIELD_SCALES ? mori_ep_own_scale_bytes(member->plan)
						     : mori_ep_field_bytes(member->plan, field);
	size_t size = field == MORI_EP_FIELD_SUM ? mori_dtype_bytes(config->combine_dtype, 1) : 1;
	char *expected = member->checker->expected;
	int32_t origin;

	if (row == run->rows) {
		memset(expected, POISON, bytes);
		if (memcmp(seen, expected, bytes))
			note_wrong(member, "%s: row %zu follows the last of expert %d",
				   field_names[field], run->first + row, run->owner);
		return;
	}
	origin = origin_of(member, run, row);
	mori_ep_truth_field(truth, field, origin, run->owner, expected);
	if (!memcmp(seen, expected, bytes))
		return;
	for (size_t i = 0; i < bytes / size && !*member->wrong; i++) {
		uint32_t got = mori_reference_code(seen, size, i),
			 wanted = mori_reference_code(expected, size, i);

		if (got == wanted || (field == MORI_EP_FIELD_SUM &&
				      isnan(mori_reference_decode(config->combine_dtype, got)) &&
				      isnan(mori_reference_decode(config->combine_dtype, wanted))))
			continue;
		note_wrong(
			member,
			"%s: row %zu, for token %d of rank %d, has %#x at byte %zu; expected %#x",
			field_names[field], run->first + row, origin % config->max_tokens,
			origin / config->max_tokens, got, i * size, wanted);
	}
}

static int compare(struct mori_ep_member *member, const struct mori_ep_truth *truth,
		   enum mori_ep_field field, const struct run *run)
{
	const struct mori_ep_checker *checker = member->checker;
	size_t bytes = mori_ep_field_bytes(member->plan, field), rows = run->rows + run->has_gap;
	int err = 0;

	for (size_t row = 0, count; bytes && row < rows && !err && !*member->wrong; row += count) {
		count = MIN(checker->chunk_bytes / bytes, rows - row);
		err = download(member, field, run, row, count);
		for (size_t i = 0; i < count && !err; i++)
			compare_row(member, truth, field, run, row + i, checker->chunk + i * bytes);
	}
	return err;
}

int mori_ep_member_load(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	const void *const arrays[] = {
		[MORI_EP_FIELD_IDS] = member->dispatch.ids,
		[MORI_EP_FIELD_WEIGHTS] = member->dispatch.weights,
		[MORI_EP_FIELD_SCALES] = member->dispatch.scales,
		[MORI_EP_FIELD_INPUT] = member->dispatch.rows,
	};
	struct run tokens = own_tokens(member, truth);
	int err = 0;

	member->dispatch.tokens = member->combine.tokens = tokens.rows;
	for (size_t field = 0; field < ARRAY_SIZE(arrays) && !err; field++)
		err = upload(member, truth, field, arrays[field], &tokens);
	return err ? err : mori_ep_member_poison(member, truth);
}

int mori_ep_member_poison(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	struct run tokens = own_tokens(member, truth);
	int err = poison(member, MORI_EP_FIELD_SUM, &tokens);

	if (!err)
		err = poison(member, MORI_EP_FIELD_WEIGHT_SUM, &tokens);
	member->checker->poisoned = truth;
	list_arrivals(member, truth);
	for (int field = 0; field <= MORI_EP_FIELD_ORIGIN; field++)
		for (int i = 0; i < member->checker->run_count && !err; i++)
			err = poison(member, field, &member->checker->runs[i]);
	return err;
}

/* In the flat layout an expert counts the slots that name it, and in the others its rows. */
static int check_expert_counts(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	const struct mori_ep_config *config = &member->plan->config;
	const struct run *runs = member->checker->runs;
	int32_t *counts = (int32_t *)member->checker->chunk,
		first = member->rank * config->local_experts;
	bool by_expert = mori_ep_is_by_expert(member->plan);
	int err = mori_gpu_copy(member->gpu, counts, member->buffers.expert_counts,
				config->local_experts * sizeof(*counts));

	for (size_t i = 0; !by_expert && i < runs->rows * config->top_k && !err; i++) {
		int32_t id = truth->ids[(size_t)runs->origins[i / config->top_k] * config->top_k +
					i % config->top_k];

		if (id >= first && id < first + config->local_experts)
			counts[id - first]--;
	}
	for (int i = 0; i < config->local_experts && !err; i++) {
		long excess = counts[i] - (by_expert ? (long)runs[i].rows : 0);

		if (excess)
			note_wrong(member, "dispatch's count for expert %d is off by %ld",
				   first + i, excess);
	}
	return err;
}

static int check_expert_offsets(struct mori_ep_member *member)
{
	const struct mori_ep_checker *checker = member->checker;
	const struct run *last = &checker->runs[checker->run_count - 1];
	int32_t *offsets = (int32_t *)checker->chunk;
	int err = mori_gpu_copy(member->gpu, offsets, member->buffers.expert_offsets,
				(checker->run_count + 1) * sizeof(*offsets));

	for (int i = 0; i <= checker->run_count && !err; i++) {
		size_t expected = i < checker->run_count
					  ? checker->runs[i].first
					  : last->first + room_for(member, last->rows);

		if ((size_t)offsets[i] != expected)
			note_wrong(member, "dispatch's offset %d is %d; expected %zu", i,
				   offsets[i], expected);
	}
	return err;
}

int mori_ep_member_check_dispatch(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	size_t rows = list_arrivals(member, truth);
	bool by_expert = mori_ep_is_by_expert(member->plan);
	int32_t count = -1;
	int err = mori_gpu_copy(member->gpu, &count, member->buffers.count, sizeof(count));

	if (!err && (size_t)count != rows)
		note_wrong(member, "dispatch delivered %d rows; expected %zu", count, rows);
	if (!err && (by_expert || member->plan->count_experts))
		err = check_expert_counts(member, truth);
	if (!err && by_expert)
		err = check_expert_offsets(member);
	/* Origins first: a row in the wrong place explains all else. */
	for (int field = MORI_EP_FIELD_ORIGIN; field >= 0; field--)
		for (int i = 0; i < member->checker->run_count && !err; i++)
			err = compare(member, truth, field, &member->checker->runs[i]);
	return err;
}

int mori_ep_member_run_experts(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	int err = 0;

	list_arrivals(member, truth);
	for (int i = 0; i < member->checker->run_count && !err; i++)
		err = upload(member, truth, MORI_EP_FIELD_RESULT, member->combine.rows,
			     &member->checker->runs[i]);
	return err;
}

int mori_ep_member_check_combine(struct mori_ep_member *member, const struct mori_ep_truth *truth)
{
	struct run tokens = own_tokens(member, truth);
	int err = compare(member, truth, MORI_EP_FIELD_SUM, &tokens);

	if (err || !member->plan->sum_weights)
		return err;
	return compare(member, truth, MORI_EP_FIELD_WEIGHT_SUM, &tokens);
}
