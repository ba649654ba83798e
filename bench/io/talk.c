#include "bench/io/talk.h"

#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "runtime/base/socket.h"

#define END_FORMAT "s:i s:i s:b s:i s:i s:i s:{s:i s:i s:i s:i s:I s:I s:I s:i s:i}"

static int lost(int err)
{
	if (err == -ETIMEDOUT)
		return mori_log_error(err, "the other end stopped answering");
	return mori_log_error(ECONNRESET, "the other end has gone");
}

int mori_talk_say(struct mori_talk *talk, json_t *message)
{
	int64_t deadline = mori_now() + talk->patience;
	char *text = json_dumps(message, JSON_COMPACT);
	size_t size = text ? strlen(text) + 1 : 0;
	int err = 0;

	json_decref(message);
	if (!text)
		return mori_log_errno(ENOMEM, "write a message");
	text[size - 1] = '\n';
	for (size_t done = 0; done < size && !err;) {
		ssize_t sent;

		err = mori_fd_wait(talk->out, POLLOUT, deadline);
		sent = err ? 0 : write(talk->out, text + done, MIN(size - done, PIPE_BUF));
		if (sent >= 0)
			done += sent;
		else if (errno != EAGAIN && errno != EINTR)
			err = -errno;
	}
	free(text);
	return err ? lost(err) : 0;
}

int mori_talk_hear(struct mori_talk *talk, json_t **message)
{
	int64_t deadline = mori_now() + talk->patience;
	char *end;

	while (!(end = memchr(talk->line, '\n', talk->have))) {
		int err = mori_fd_wait(talk->in, POLLIN, deadline);
		ssize_t got;

		if (err)
			return lost(err);
		got = read(talk->in, talk->line + talk->have, sizeof(talk->line) - talk->have);
		if (!got || (got < 0 && errno != EAGAIN && errno != EINTR))
			return lost(-ECONNRESET);
		talk->have += MAX(got, 0);
	}
	*message = json_loadb(talk->line, end - talk->line, 0, NULL);
	talk->have -= end + 1 - talk->line;
	memmove(talk->line, end + 1, talk->have);
	return *message ? 0 : mori_log_error(EPROTO, "the other end is not mori bench-io");
}

json_t *mori_talk_encode(const uint8_t *bytes, size_t size)
{
	char text[2 * MORI_IO_PACKED_SIZE + 1] = "";

	for (size_t i = 0; i < size; i++)
		snprintf(text + 2 * i, 3, "%02x", bytes[i]);
	return json_string(text);
}

size_t mori_talk_decode(const json_t *string, uint8_t bytes[MORI_IO_PACKED_SIZE])
{
	size_t size = json_string_length(string) / 2;
	const char *text = json_string_value(string);

	if (size > MORI_IO_PACKED_SIZE)
		return 0;
	for (size_t i = 0; i < size; i++)
		bytes[i] = strtoul((char[]){ text[2 * i], text[2 * i + 1], 0 }, NULL, 16);
	return size;
}

json_t *mori_talk_from_end(const struct mori_bench_io_end *end)
{
	const struct mori_io_tuning *t = &end->tuning;

	return json_pack("{s:s*" END_FORMAT "}", "host", end->host, "backends", end->backends,
			 "memory", end->memory, "own_memory", end->own_memory, "first_gpu",
			 end->first_gpu, "pairs", end->pairs, "timeout_ms", end->timeout_ms,
			 "tuning", "queues", t->queues, "nics", t->nics, "post_batch",
			 t->post_batch, "gather", t->gather, "chunk_bytes",
			 (json_int_t)t->chunk_bytes, "window_bytes", (json_int_t)t->window_bytes,
			 "region_bytes", (json_int_t)t->region_bytes, "queue_depth", t->queue_depth,
			 "never_spin", t->never_spin);
}

int mori_talk_to_end(json_t *object, struct mori_bench_io_end *end)
{
	struct mori_io_tuning *t = &end->tuning;
	int backends, memory, own_memory;
	json_int_t chunk, window, region;

	if (json_unpack(object, "{s?s" END_FORMAT "}", "host", &end->host, "backends", &backends,
			"memory", &memory, "own_memory", &own_memory, "first_gpu", &end->first_gpu,
			"pairs", &end->pairs, "timeout_ms", &end->timeout_ms, "tuning", "queues",
			&t->queues, "nics", &t->nics, "post_batch", &t->post_batch, "gather",
			&t->gather, "chunk_bytes", &chunk, "window_bytes", &window, "region_bytes",
			&region, "queue_depth", &t->queue_depth, "never_spin", &t->never_spin) ||
	    end->pairs < 1 || end->pairs > MORI_BENCH_IO_MAX_PAIRS)
		return mori_log_error(EPROTO, "the initiator's settings cannot be read");
	end->backends = backends;
	end->memory = memory;
	end->own_memory = own_memory;
	t->chunk_bytes = chunk;
	t->window_bytes = window;
	t->region_bytes = region;
	return 0;
}
