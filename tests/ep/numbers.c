/* The kernels' conversions, sums and quantisation, against the types' definitions. */
#include "bench/ep/numbers.h"

#include <math.h>
#include <stdlib.h>

#include "bench/ep/reference.h"
#include "runtime/base/clock.h"
#include "tests/ep/harness.h"
#include "tests/ep/kernels.h"

#define CODES 65536
#define ARENA_BYTES (4 << 20)
#define POISON 0x5a
#define LEAST_PEAK 0x1p-100
#define F32_NAN 0x7fc00000
#define DRAWS 200

extern const struct mori_program test_program;

static const double fp4_values[] = { 0, 0.5, 1, 1.5, 2, 3, 4, 6 };

/* A launch's memory, and on the host what it must hold afterwards, so that stray stores show. */
static struct {
	struct mori_gpu *gpu;
	void *module, *stream;
	char *device;
	uint8_t wanted[ARENA_BYTES], seen[ARENA_BYTES];
	bool unspecified[ARENA_BYTES];
	size_t used;
	uint64_t luck;
} arena;

static void the_reference_knows_the_published_values(void)
{
	static const struct {
		enum mori_dtype dtype;
		float value;
		uint32_t code;
		bool exact;
	} values[] = {
		{ MORI_DTYPE_FP8_E4M3, 448, 0x7e, true },
		{ MORI_DTYPE_FP8_E4M3, -1, 0xb8, true },
		{ MORI_DTYPE_FP8_E4M3, 0x1p-9f, 0x01, true },
		{ MORI_DTYPE_FP8_E4M3, 1e9f, 0x7e },
		{ MORI_DTYPE_FP8_E4M3, 17, 0x58 },
		{ MORI_DTYPE_FP8_E4M3, 19, 0x5a },
		{ MORI_DTYPE_FP8_E4M3, -0x1p-10f, 0x80 },
		{ MORI_DTYPE_FP8_E4M3_FNUZ, 240, 0x7f, true },
		{ MORI_DTYPE_FP8_E4M3_FNUZ, 1, 0x40, true },
		{ MORI_DTYPE_FP8_E4M3_FNUZ, -0x1p-11f, 0x00 },
		{ MORI_DTYPE_FP8_E4M3_FNUZ, INFINITY, 0x80 },
		{ MORI_DTYPE_F16, 65504, 0x7bff, true },
		{ MORI_DTYPE_F16, 65520, 0x7c00 },
		{ MORI_DTYPE_F16, -0x1p-24f, 0x8001, true },
		{ MORI_DTYPE_BF16, -INFINITY, 0xff80, true },
		{ MORI_DTYPE_BF16, 257, 0x4380 },
		{ MORI_DTYPE_F32, 0.1f, 0x3dcccccd, true },
	};

	for (size_t i = 0; i < ARRAY_SIZE(values); i++) {
		EQUAL(mori_reference_encode(values[i].dtype, values[i].value), values[i].code);
		EQUAL(mori_reference_decode(values[i].dtype, values[i].code) == values[i].value,
		      values[i].exact);
	}
	CHECK(isnan(mori_reference_decode(MORI_DTYPE_FP8_E4M3, 0xff)));
	CHECK(isnan(mori_reference_decode(MORI_DTYPE_FP8_E4M3_FNUZ, 0x80)));
}

static void open_arena(void)
{
	OK(mori_gpu_open(test_device, 0, &arena.gpu));
	OK(mori_gpu_module_load(arena.gpu, &test_program, &arena.module));
	OK(mori_gpu_stream_create(arena.gpu, &arena.stream));
	OK(mori_gpu_alloc(arena.gpu, MORI_GPU_MEMORY_DEVICE, ARENA_BYTES, (void **)&arena.device));
	arena.luck = test_seed;
}

static void close_arena(void)
{
	mori_gpu_free(arena.gpu, MORI_GPU_MEMORY_DEVICE, arena.device);
	mori_gpu_stream_destroy(arena.gpu, arena.stream);
	mori_gpu_module_unload(arena.gpu, arena.module);
	mori_gpu_close(arena.gpu);
}

static uint32_t draw(uint32_t choices)
{
	arena.luck = mori_ep_mix(arena.luck, 1);
	return (arena.luck >> 16) % choices;
}

/* Device memory that starts @skew bytes past a multiple of 256, with poison around it. */
static char *take(size_t bytes, size_t skew)
{
	size_t at = arena.used, room = roundup(bytes + skew + 64, 256);

	CHECK(at + room <= ARENA_BYTES);
	memset(arena.wanted + at, POISON, room);
	memset(arena.unspecified + at, false, room);
	arena.used += room;
	return arena.device + at + skew;
}

static struct spaced_rows take_rows(uint32_t count, uint32_t bytes, uint32_t skew)
{
	uint32_t distance = roundup(bytes, 16) + 16 + skew;

	return (struct spaced_rows){ take((size_t)count * distance, skew), distance };
}

static uint8_t *wanted(const char *device)
{
	return arena.wanted + (device - arena.device);
}

static uint8_t *wanted_row(struct spaced_rows rows, uint32_t row)
{
	return wanted(rows.first) + (size_t)row * rows.distance;
}

static void put_code(uint8_t *array, size_t size, size_t index, uint32_t code)
{
	memcpy(array + index * size, &code, size);
}

static void run(const char *name, const struct spans_launch *launch)
{
	struct mori_gpu_kernel kernel;

	OK(mori_gpu_copy(arena.gpu, arena.device, arena.wanted, arena.used));
	OK(mori_gpu_kernel_find(arena.gpu, arena.module, name, &kernel));
	OK(mori_gpu_launch(arena.gpu, &kernel, 1, MIN(128, mori_gpu_info(arena.gpu)->max_threads),
			   launch, arena.stream));
	OK(mori_gpu_stream_wait(arena.gpu, arena.stream, mori_now() + 60 * MORI_SECOND));
	OK(mori_gpu_copy(arena.gpu, arena.seen, arena.device, arena.used));
}

static void compare(const struct spans_launch *launch)
{
	for (size_t i = 0; i < arena.used; i++)
		if (arena.seen[i] != arena.wanted[i] && !arena.unspecified[i])
			FAIL("byte %zu is %#x; expected %#x (row at %td, %u bytes; %u rows at %td, %u apart; "
			     "format %d, from kind %d, to kind %d with scales %d, fnuz %d, weights %d)",
			     i, arena.seen[i], arena.wanted[i], launch->row - arena.device,
			     launch->row_bytes, launch->count, launch->many.first - arena.device,
			     launch->many.distance, launch->format, launch->from.kind,
			     launch->to.kind, launch->to.scale_format,
			     launch->fnuz | launch->from.fnuz | launch->to.fnuz, !!launch->weights);
	arena.used = 0;
}

static enum mori_dtype fp8_of(bool fnuz)
{
	return fnuz ? MORI_DTYPE_FP8_E4M3_FNUZ : MORI_DTYPE_FP8_E4M3;
}

static double largest_of(struct mori_quant quant)
{
	return quant.kind == MORI_QUANT_FP4_32 ? 6 : quant.fnuz ? 240 : 448;
}

static float bf16_at(const uint8_t *row, size_t index)
{
	return mori_reference_decode(MORI_DTYPE_BF16, mori_reference_code(row, 2, index));
}

static uint8_t fp4_of(double value)
{
	uint8_t code = 0;

	for (; code < 7; code++) {
		double middle = (fp4_values[code] + fp4_values[code + 1]) / 2;

		if (fabs(value) < middle || (fabs(value) == middle && code % 2 == 0))
			break;
	}
	return signbit(value) ? code | 8 : code;
}

/* Stores a block's codes, and returns the bits of its scale. A cast to float is where fp32 rounds.
 */
static uint32_t quantise_block(struct mori_quant quant, const uint8_t *block, uint32_t elements,
			       uint8_t *codes)
{
	double largest = largest_of(quant), peak = LEAST_PEAK, scale = 1, factor = 1;
	bool finite = true, fp4 = quant.kind == MORI_QUANT_FP4_32;

	for (uint32_t i = 0; i < elements; i++) {
		finite &= !!isfinite(bf16_at(block, i));
		if (isfinite(bf16_at(block, i)))
			peak = fmax(peak, fabsf(bf16_at(block, i)));
	}
	if (quant.kind != MORI_QUANT_FP8_CAST && quant.scale_format == MORI_SCALE_F32) {
		scale = (float)(peak / largest);
		factor = (float)(largest / peak);
	} else if (quant.kind != MORI_QUANT_FP8_CAST) {
		for (scale = 0x1p-126; scale * largest < peak;)
			scale *= 2;
		factor = 1 / scale;
	}
	memset(codes, 0, mori_quant_code_bytes(quant, elements));
	if (fp4 && !finite)
		return F32_NAN;
	for (uint32_t i = 0; i < elements; i++) {
		float value = (float)(bf16_at(block, i) * factor);

		if (fp4)
			codes[i / 2] |= fp4_of(value) << i % 2 * 4;
		else
			codes[i] = mori_reference_encode(fp8_of(quant.fnuz), value);
	}
	return mori_reference_encode(MORI_DTYPE_F32, (float)scale);
}

static void quantise(struct mori_quant quant, const uint8_t *row, uint32_t elements, uint8_t *codes,
		     uint8_t *scales, size_t stride)
{
	uint32_t size = mori_quant_block(quant);

	for (uint32_t at = 0, block = 0; at < elements; at += size, block++) {
		uint32_t scale =
			quantise_block(quant, row + (size_t)at * 2, MIN(size, elements - at),
				       codes + mori_quant_code_bytes(quant, at));

		if (quant.scale_format == MORI_SCALE_E8M0)
			scales[block / 4 * stride + block % 4] = scale >> 23;
		else if (quant.kind != MORI_QUANT_FP8_CAST)
			put_code(scales + block * stride, 4, 0, scale);
	}
}

static void want_wire_row(struct mori_quant quant, const uint8_t *row, uint32_t row_bytes,
			  uint8_t *wire)
{
	uint32_t codes = mori_quant_code_bytes(quant, row_bytes / 2);
	uint32_t scales_at = mori_wire_scales_at(quant, row_bytes);

	CHECK(scales_at + mori_quant_scale_bytes(quant, row_bytes / 2) <=
	      mori_wire_bytes(quant, row_bytes));
	EQUAL(mori_wire_bytes(quant, row_bytes) % 128, 0);
	quantise(quant, row, row_bytes / 2, wire, wire + scales_at, 4);
	memset(arena.unspecified + (wire - arena.wanted) + codes, true, scales_at - codes);
}

enum scales_place {
	IN_THE_WIRE_ROW,
	BY_ROW,
	BY_COLUMN
};

/* @launch has its row, filled, and its count and quant. */
static void check_send(struct spans_launch launch, enum scales_place place, uint32_t skew)
{
	struct mori_quant quant = launch.to;
	uint32_t elements = launch.row_bytes / 2,
		 scale_bytes = mori_quant_scale_bytes(quant, elements);
	const uint8_t *row = wanted(launch.row);

	if (!quant.kind) {
		launch.many = take_rows(launch.count, launch.row_bytes, skew);
	} else if (place == IN_THE_WIRE_ROW) {
		launch.many = take_rows(launch.count, mori_wire_bytes(quant, launch.row_bytes), 0);
		launch.scale_stride = mori_wire_scales_at(quant, launch.row_bytes);
	} else {
		launch.many = take_rows(launch.count, mori_quant_code_bytes(quant, elements), skew);
		launch.scale_stride = place == BY_ROW ? 4 : 4 * (launch.count + 1);
		launch.scales =
			place == BY_ROW
				? take_rows(launch.count, scale_bytes,
					    quant.scale_format == MORI_SCALE_E8M0 ? skew : 0)
				: (struct spaced_rows){ take((size_t)howmany(scale_bytes, 4) *
								     launch.scale_stride,
							     0),
							4 };
	}
	run("test_k_send", &launch);
	for (uint32_t i = 0; i < launch.count; i++) {
		if (!quant.kind)
			memcpy(wanted_row(launch.many, i), row, launch.row_bytes);
		else if (place == IN_THE_WIRE_ROW)
			want_wire_row(quant, row, launch.row_bytes, wanted_row(launch.many, i));
		else
			quantise(quant, row, elements, wanted_row(launch.many, i),
				 wanted_row(launch.scales, i), launch.scale_stride);
	}
	compare(&launch);
}

static enum mori_dtype dtype_of(const struct spans_launch *launch)
{
	static const enum mori_dtype dtypes[] = { MORI_DTYPE_F32, MORI_DTYPE_BF16, MORI_DTYPE_F16 };

	return launch->format == MORI_FORMAT_FP8 ? fp8_of(launch->fnuz) : dtypes[launch->format];
}

static float source_value(const struct spans_launch *launch, const uint8_t *row, uint32_t index)
{
	struct mori_quant quant = launch->from;
	enum mori_dtype dtype = dtype_of(launch);
	double value, scale = 1;

	if (!quant.kind)
		return mori_reference_decode(
			dtype, mori_reference_code(row, mori_dtype_bytes(dtype, 1), index));
	if (quant.kind == MORI_QUANT_FP4_32) {
		unsigned code = row[index / 2] >> index % 2 * 4;

		value = code & 8 ? -fp4_values[code & 7] : fp4_values[code & 7];
	} else {
		value = mori_reference_decode(fp8_of(quant.fnuz), row[index]);
	}
	if (quant.kind != MORI_QUANT_FP8_CAST)
		scale = mori_reference_decode(
			MORI_DTYPE_F32,
			mori_reference_code(row + mori_wire_scales_at(quant, launch->row_bytes), 4,
					    index / mori_quant_block(quant)));
	return (float)(value * scale);
}

static void add_up(const struct spans_launch *launch, uint8_t *out)
{
	enum mori_dtype dtype = dtype_of(launch);
	size_t size = mori_dtype_bytes(dtype, 1);

	for (uint32_t i = 0; i < launch->row_bytes / size; i++) {
		float total = 0;

		for (uint32_t source = 0; source < launch->count; source++) {
			double weight =
				launch->weights
					? ((float *)wanted((const char *)launch->weights))[source]
					: 1;
			float product =
				(float)(source_value(launch, wanted_row(launch->many, source), i) *
					weight);

			total = (float)((double)total + product);
		}
		put_code(out, size, i, mori_reference_encode(dtype, total));
	}
}

/* Devices differ in which NaN their adders give, and only fp32 is stored as it comes. */
static void accept_any_nan(const struct spans_launch *launch)
{
	uint8_t *row = wanted(launch->row), *seen = arena.seen + (row - arena.wanted);

	for (uint32_t i = 0; i < launch->row_bytes / 4; i++)
		if (isnan(mori_reference_decode(MORI_DTYPE_F32, mori_reference_code(seen, 4, i))))
			put_code(seen, 4, i, mori_reference_encode(MORI_DTYPE_F32, NAN));
}

/* @launch has all but its output. */
static void check_sum(struct spans_launch launch, uint32_t skew)
{
	static uint8_t sum[CODES * 4];

	launch.row = take(mori_wire_bytes(launch.to, launch.row_bytes), launch.to.kind ? 0 : skew);
	run("test_k_sum", &launch);
	add_up(&launch, launch.to.kind ? sum : wanted(launch.row));
	if (launch.to.kind)
		want_wire_row(launch.to, sum, launch.row_bytes, wanted(launch.row));
	if (launch.format == MORI_FORMAT_F32)
		accept_any_nan(&launch);
	compare(&launch);
}

static void every_pair_of_fp8_codes_adds_up(void)
{
	open_arena();
	for (int fnuz = 0; fnuz < 2; fnuz++) {
		struct spans_launch launch = { .many = take_rows(2, CODES, 0),
					       .row_bytes = CODES,
					       .count = 2,
					       .format = MORI_FORMAT_FP8,
					       .fnuz = fnuz };

		for (int i = 0; i < CODES; i++) {
			wanted_row(launch.many, 0)[i] = i;
			wanted_row(launch.many, 1)[i] = i >> 8;
		}
		check_sum(launch, 0);
	}
	close_arena();
}

/* A code and its neighbour add up to a tie, or to a carry into the exponent. */
static void every_16_bit_code_adds_and_rounds(void)
{
	open_arena();
	for (int format = MORI_FORMAT_BF16; format <= MORI_FORMAT_F16; format++) {
		struct spans_launch launch = { .many = take_rows(2, 2 * CODES, 0),
					       .row_bytes = 2 * CODES,
					       .count = 2,
					       .format = format };

		for (int i = 0; i < CODES; i++) {
			put_code(wanted_row(launch.many, 0), 2, i, i);
			put_code(wanted_row(launch.many, 1), 2, i, i + 1);
		}
		check_sum(launch, 0);
	}
	close_arena();
}

/* The format's largest value starts each block, so all below it are scaled by 1, and ties stay
 * ties. */
static void every_bf16_value_is_quantised(void)
{
	static const struct mori_quant quants[] = {
		{ MORI_QUANT_FP8_CAST },
		{ MORI_QUANT_FP8_CAST, .fnuz = true },
		{ MORI_QUANT_FP8_128, MORI_SCALE_F32 },
		{ MORI_QUANT_FP8_32, MORI_SCALE_POW2, .fnuz = true },
		{ MORI_QUANT_FP4_32, MORI_SCALE_E8M0 },
	};
	uint32_t elements = roundup(howmany(CODES, 31) * 32, 128);

	open_arena();
	for (const struct mori_quant *quant = quants; quant < quants + ARRAY_SIZE(quants);
	     quant++) {
		struct spans_launch launch = { take((size_t)elements * 2, 0),
					       .row_bytes = elements * 2, .count = 1,
					       .to = *quant };
		uint32_t anchor = mori_reference_encode(MORI_DTYPE_BF16, (float)largest_of(*quant));

		for (uint32_t i = 0, code = 0; i < elements; i++)
			put_code(wanted(launch.row), 2, i, i % 32 ? code++ : anchor);
		check_send(launch, quant->kind == MORI_QUANT_FP8_CAST ? IN_THE_WIRE_ROW : BY_ROW,
			   0);
	}
	close_arena();
}

/* Each mantissa is the peak of a block, at a place of its own, with exponents from the least on. */
static void every_peak_gets_its_scale(void)
{
	static const uint32_t exponents[] = { 0, 1, 26, 27, 28, 127, 253, 254 };

	open_arena();
	for (int i = 0; i < 6; i++) {
		struct mori_quant quant = { i % 3 == 2 ? MORI_QUANT_FP4_32 : MORI_QUANT_FP8_32,
					    i < 3 ? MORI_SCALE_F32 : MORI_SCALE_E8M0, i % 3 == 1 };
		uint32_t elements = ARRAY_SIZE(exponents) * 128 * 32;
		struct spans_launch launch = { take((size_t)elements * 2, 0),
					       .row_bytes = elements * 2, .count = 1, .to = quant };

		for (uint32_t at = 0; at < elements; at++) {
			uint32_t block = at / 32, peak = exponents[block / 128] << 7 | block % 128;

			put_code(wanted(launch.row), 2, at,
				 draw(2) << 15 | (at % 32 == block % 32
							  ? peak
							  : peak - draw(MIN(peak, 2000) + 1)));
		}
		check_send(launch, BY_ROW, 0);
	}
	close_arena();
}

/* Runs of like size; some are all zeros, and some have a value that is huge or not finite. */
static void draw_values(enum mori_dtype dtype, uint8_t *row, uint32_t elements)
{
	static const float odd[] = { NAN, INFINITY, -INFINITY, 3e38f, -0.0f, 1e-39f };
	size_t size = mori_dtype_bytes(dtype, 1);
	float unit = 0;

	for (uint32_t i = 0; i < elements; i++) {
		if (i % 32 == 0)
			unit = draw(8) ? ldexpf(1, (int)draw(12) - 22) : 0;
		put_code(row, size, i,
			 mori_reference_encode(dtype,
					       draw(500) ? unit * ((float)draw(1 << 20) - (1 << 19))
							 : odd[draw(ARRAY_SIZE(odd))]));
	}
}

/* Mostly short, often whole packs, and now and then more than a lone lane's span. */
static uint32_t draw_elements(void)
{
	uint32_t elements = 1 + draw(draw(50) ? draw(2) ? 200 : 2500 : 40000);

	return draw(2) ? elements : roundup(elements, 8);
}

static uint32_t draw_skew(uint32_t unit)
{
	return draw(3) ? 0 : draw(16 / unit) * unit;
}

static struct mori_quant draw_wire(void)
{
	static const uint8_t kinds[] = { MORI_QUANT_FP8_CAST, MORI_QUANT_FP8_128,
					 MORI_QUANT_FP4_32 };

	return (struct mori_quant){ kinds[draw(3)], MORI_SCALE_F32, draw(2) };
}

static void rows_of_any_shape_are_sent(void)
{
	open_arena();
	for (int i = 0; i < DRAWS; i++) {
		enum scales_place place = draw(3);
		uint32_t elements = draw_elements();
		struct spans_launch launch = { .count = 1 + draw(elements < 200 ? MOST_ROWS : 3),
					       .streaming = draw(2) };

		if (i % 4 && place == IN_THE_WIRE_ROW) {
			launch.to = draw_wire();
		} else if (i % 4) {
			launch.to = (struct mori_quant){ MORI_QUANT_FP8_128 + draw(3), draw(3),
							 draw(2) };
			elements = roundup(elements, mori_quant_block(launch.to));
		}
		launch.row_bytes = elements * 2 - (launch.to.kind ? 0 : draw(4) / 3);
		launch.row = take((size_t)elements * 2, draw_skew(launch.to.kind ? 2 : 1));
		draw_values(MORI_DTYPE_BF16, wanted(launch.row), elements);
		check_send(launch, place, draw_skew(1));
	}
	close_arena();
}

/* Any codes at all, which the padding has too. */
static void draw_wire_row(struct mori_quant quant, uint8_t *row, uint32_t row_bytes)
{
	uint32_t scales_at = mori_wire_scales_at(quant, row_bytes);

	for (uint32_t i = 0; i < scales_at; i++)
		row[i] = draw(256);
	draw_values(MORI_DTYPE_F32, row + scales_at,
		    mori_quant_scale_bytes(quant, row_bytes / 2) / 4);
}

static void rows_of_any_shape_add_up(void)
{
	open_arena();
	for (int i = 0; i < DRAWS; i++) {
		uint32_t elements = draw_elements(), size;
		struct spans_launch launch = { .count = draw(elements < 100    ? MOST_ROWS + 1
							     : elements < 2500 ? 10
									       : 3),
					       .format = i % 3 ? MORI_FORMAT_BF16
							       : draw(MORI_FORMAT_FP8 + 1),
					       .fnuz = draw(2),
					       .streaming = draw(2) };

		if (i % 3)
			*(i % 3 == 1 ? &launch.from : &launch.to) = draw_wire();
		size = mori_dtype_bytes(dtype_of(&launch), 1);
		launch.row_bytes = elements * size;
		launch.many =
			take_rows(launch.count, mori_wire_bytes(launch.from, launch.row_bytes),
				  launch.from.kind ? 0 : draw_skew(size));
		for (uint32_t source = 0; source < launch.count; source++)
			if (launch.from.kind)
				draw_wire_row(launch.from, wanted_row(launch.many, source),
					      launch.row_bytes);
			else
				draw_values(dtype_of(&launch), wanted_row(launch.many, source),
					    elements);
		if (draw(2)) {
			launch.weights = (const float *)take(launch.count * sizeof(float), 0);
			draw_values(MORI_DTYPE_F32, wanted((const char *)launch.weights),
				    launch.count);
		}
		check_sum(launch, draw_skew(size));
	}
	close_arena();
}

const struct test number_tests[] = {
	TEST_ROW(the_reference_knows_the_published_values),
	TEST_ROW(every_pair_of_fp8_codes_adds_up),
	TEST_ROW(every_16_bit_code_adds_and_rounds),
	TEST_ROW(every_bf16_value_is_quantised),
	TEST_ROW(every_peak_gets_its_scale),
	TEST_ROW(rows_of_any_shape_are_sent),
	TEST_ROW(rows_of_any_shape_add_up),
	{ 0 },
};
