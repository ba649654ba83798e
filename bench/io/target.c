#include "bench/io/target.h"

#include "runtime/base/log.h"
#include "runtime/base/text.h"

#define SETTINGS_FORMAT "s:i s:i s:b s:i s:i s:i s:s"

json_t *mori_bench_io_start_request(const struct mori_bench_io_settings *settings, uint64_t size)
{
	/* Both ends are one build, so the engine's tuning goes as its bytes. */
	char tuning[2 * sizeof(settings->tuning) + 1];

	mori_to_hex(&settings->tuning, sizeof(settings->tuning), tuning);
	return json_pack("{s:I s:s*" SETTINGS_FORMAT "}", "size", (json_int_t)size, "host",
			 settings->host, "backends", settings->backends, "memory", settings->memory,
			 "own_memory", settings->own_memory, "first_gpu", settings->first_gpu,
			 "pairs", settings->pairs, "timeout_ms", settings->timeout_ms, "tuning",
			 tuning);
}

static int read_settings(json_t *object, struct mori_bench_io_settings *settings)
{
	int backends, memory, own_memory;
	const char *tuning;

	if (json_unpack(object, "{s?s" SETTINGS_FORMAT "}", "host", &settings->host, "backends",
			&backends, "memory", &memory, "own_memory", &own_memory, "first_gpu",
			&settings->first_gpu, "pairs", &settings->pairs, "timeout_ms",
			&settings->timeout_ms, "tuning", &tuning) ||
	    !mori_from_hex(tuning, &settings->tuning, sizeof(settings->tuning)) ||
	    settings->pairs < 1 || settings->pairs > MORI_BENCH_IO_MAX_PAIRS)
		return mori_log_error(EPROTO, "the initiator's settings cannot be read");
	settings->backends = backends;
	settings->memory = memory;
	settings->own_memory = own_memory;
	return 0;
}

static json_t *encode_descriptor(const uint8_t *bytes, size_t size)
{
	char text[2 * MORI_IO_PACKED_SIZE + 1];

	return json_string(mori_to_hex(bytes, size, text));
}

static json_t *describe(struct mori_bench_endpoint *endpoint)
{
	uint8_t bytes[MORI_IO_PACKED_SIZE];
	struct mori_io_engine_desc engine;
	json_t *memories = json_array();

	for (int i = 0; i < endpoint->count; i++) {
		struct mori_io_memory_desc memory;

		mori_io_memory_describe(endpoint->buffers[i].memory, &memory);
		json_array_append_new(memories, encode_descriptor(bytes, mori_io_memory_desc_pack(
										 &memory, bytes)));
	}
	mori_io_engine_describe(endpoint->engine, &engine);
	return json_pack("{s:o s:o}", "engine",
			 encode_descriptor(bytes, mori_io_engine_desc_pack(&engine, bytes)),
			 "memories", memories);
}

static json_t *start(struct mori_bench_endpoint *endpoint, json_t *request)
{
	struct mori_bench_io_settings settings = { 0 };
	json_int_t size = json_integer_value(json_object_get(request, "size"));

	if (read_settings(request, &settings) ||
	    mori_bench_endpoint_open(endpoint, "target", &settings, size))
		return NULL;
	return describe(endpoint);
}

static json_t *work(struct mori_bench_endpoint *endpoint, json_t *request)
{
	const char *what = json_string_value(json_object_get(request, "do"));
	struct mori_bench_io_shape shape;
	json_int_t size, batch, stride, seed;
	struct mori_bench_io_row row = { 0 };
	int err;

	if (!what ||
	    json_unpack(request, "{s:[III] s:I}", "shape", &size, &batch, &stride, "seed", &seed)) {
		mori_log_failure(0, "the initiator's request cannot be read");
		return NULL;
	}
	shape = (struct mori_bench_io_shape){ size, batch, stride };
	if (!strcmp(what, "verify"))
		err = mori_bench_endpoint_verify(endpoint, &shape, seed, row.wrong,
						 sizeof(row.wrong));
	else
		err = mori_bench_endpoint_fill(endpoint, &shape, seed,
					       !strcmp(what, "fill source"));
	return err ? NULL : json_pack("{s:s}", "wrong", row.wrong);
}

json_t *mori_bench_io_target_reply(struct mori_bench_endpoint *endpoint, json_t *request)
{
	json_t *reply = endpoint->stage ? work(endpoint, request) : start(endpoint, request);

	return reply ? reply : json_pack("{s:s}", "error", mori_last_error());
}
