/* The process whose memory is read or written. It sets up, fills and verifies on request. */
#ifndef MORI_BENCH_IO_TARGET_H
#define MORI_BENCH_IO_TARGET_H

#include "bench/io/endpoint.h"

/** mori_bench_io_start_request() - the first request, which sets up buffers of @size bytes */
json_t *mori_bench_io_start_request(const struct mori_bench_io_settings *settings, uint64_t size);

/** mori_bench_io_target_reply() - a new object; it has "error" if @request failed */
json_t *mori_bench_io_target_reply(struct mori_bench_endpoint *endpoint, json_t *request);

#endif
