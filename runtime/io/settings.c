/* From the caller's settings, the environment and the defaults to what the engine uses. */
#include "runtime/base/env.h"
#include "runtime/io/engine.h"
#include "runtime/net/path.h"

#define RESOLVE_SECONDS 10

static const struct setting {
	const char *field, *variable;
	size_t offset;
	long fallback, min, max;
	bool bytes; /* a uint64_t, and not an int */
	const char *alias;
} settings[] = {
#define SETTING(field, variable, ...)                                                              \
	{                                                                                          \
#field, variable, offsetof(struct mori_io_tuning, field), __VA_ARGS__              \
	}
	SETTING(queues, "MORI_IO_QP_PER_TRANSFER", 4, 1, MORI_IO_MAX_QPS),
	SETTING(nics, "MORI_IO_NUM_NICS_PER_TRANSFER", 0, 1, MORI_IO_MAX_RAILS - MORI_IO_FIRST_NIC),
	SETTING(post_batch, "MORI_IO_POST_BATCH_SIZE", MORI_NET_MAX_POST, -1, INT_MAX),
	SETTING(gather, "MORI_IO_QP_MAX_MSG_SGE", 4, 1, MORI_NET_MAX_POST,
		.alias = "MORI_IO_QP_MAX_SGE"),
	SETTING(chunk_bytes, "MORI_IO_CHUNK_BYTES", 256 << 10, 256, 1L << 31, true),
	SETTING(window_bytes, "MORI_IO_WINDOW_BYTES", 0, 4096, LONG_MAX, true),
	SETTING(region_bytes, "MORI_IO_MAX_REGION_BYTES", 0, 4096, LONG_MAX, true),
	SETTING(queue_depth, "MORI_IO_QP_MAX_SEND_WR", 512, 1, 1 << 20),
	SETTING(never_spin, "MORI_IO_POLL_CQ_MODE", 0, 0, 1),
};

static int resolve_setting(const struct setting *setting, void *field)
{
	long value = setting->bytes ? (long)MIN(*(uint64_t *)field, LONG_MAX) : *(int *)field;
	const char *variable = setting->alias && !mori_env_text(setting->variable)
				       ? setting->alias
				       : setting->variable;
	const char *source = mori_env_text(variable) ? variable : setting->field;
	size_t size = value;
	int err = setting->bytes
			  ? mori_env_size(variable, &size)
			  : mori_env_long(variable, MIN(setting->min, 0), setting->max, &value);

	if (err)
		return err;
	if (setting->bytes)
		value = (long)MIN(size, LONG_MAX);
	if (value && (value < setting->min || value > setting->max))
		return mori_log_error(EINVAL, "%s is %ld; use %ld to %ld, or 0 for the default",
				      source, value, setting->min, setting->max);
	value = value > 0 ? value : setting->fallback;
	if (setting->bytes)
		*(uint64_t *)field = value;
	else
		*(int *)field = (int)value;
	return 0;
}

int mori_io_resolve_tuning(const struct mori_io_tuning *given, struct mori_io_tuning *out)
{
	int err = 0;

	*out = *given;
	for (size_t i = 0; i < ARRAY_SIZE(settings) && !err; i++)
		err = resolve_setting(&settings[i], (char *)out + settings[i].offset);
	out->post_batch = MIN(out->post_batch, MORI_NET_MAX_POST);
	return err;
}

int mori_io_resolve_path(struct mori_net_path *out)
{
	if (mori_net_read_path(out) || mori_env_int("MORI_IO_SL", 0, 15, &out->service_level) ||
	    mori_env_int("MORI_IO_TC", 0, 255, &out->traffic_class) ||
	    mori_env_int("MORI_IO_QP_TIMEOUT", 1, 31, &out->ack_timeout))
		return -EINVAL;
	return 0;
}

int mori_io_resolve_address(const char *host, int port, struct mori_endpoint *out)
{
	int err;

	if (port < 0 || port > UINT16_MAX)
		return mori_log_error(EINVAL, "the port is %d; use 0 to 65535", port);
	if (!host || !*host || !strcmp(host, "0.0.0.0") || !strcmp(host, "::")) {
		err = mori_net_own_address(out);
		out->port_be = htons(port);
		return err;
	}
	err = mori_endpoint_resolve(host, port, mori_deadline_in(RESOLVE_SECONDS), out);
	if (err == -ENOENT)
		return mori_log_error(err, "no address was found for the host '%s'", host);
	return err ? mori_log_errno(err, "look up the host '%s'", host) : 0;
}
