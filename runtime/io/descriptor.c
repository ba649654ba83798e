/*
 * Packed descriptors: a magic string, a version, the fields and a checksum. Fields may be added
 * before the checksum without a new version, since readers skip what they do not know.
 */
#include <mori/io.h>

#include "runtime/base/codec.h"
#include "runtime/base/log.h"

#define VERSION 1
#define MAGIC_SIZE 8
#define ENGINE_MAGIC "mori-eng"
#define MEMORY_MAGIC "mori-mem"
#define CHECKSUM_SIZE sizeof(uint64_t)

static struct mori_codec begin_packing(uint8_t *bytes, const char *magic)
{
	struct mori_codec out = { bytes + MAGIC_SIZE, bytes + MORI_IO_PACKED_SIZE };

	memcpy(bytes, magic, MAGIC_SIZE);
	mori_put(&out, VERSION);
	return out;
}

static size_t end_packing(struct mori_codec *out, const uint8_t *bytes)
{
	size_t size = out->at - bytes;

	mori_put(out, mori_hash(bytes, size));
	return size + CHECKSUM_SIZE;
}

static int begin_unpacking(const void *bytes, size_t size, const char *magic, const char *what,
			   struct mori_codec *in)
{
	uint8_t *start = (uint8_t *)bytes;
	struct mori_codec checksum;
	uint64_t version;

	if (!bytes || size < MAGIC_SIZE + sizeof(version) + CHECKSUM_SIZE ||
	    memcmp(bytes, magic, MAGIC_SIZE))
		return mori_log_error(EINVAL, "these %zu bytes are not a packed %s descriptor",
				      size, what);
	*in = (struct mori_codec){ start + MAGIC_SIZE, start + size - CHECKSUM_SIZE };
	checksum = (struct mori_codec){ in->end, start + size };
	version = mori_get(in);
	if (version != VERSION)
		return mori_log_error(EPROTONOSUPPORT,
				      "the %s descriptor is of version %llu; this library reads %d",
				      what, (unsigned long long)version, VERSION);
	if (mori_get(&checksum) != mori_hash(bytes, size - CHECKSUM_SIZE))
		return mori_log_error(EINVAL, "the %s descriptor is damaged or cut short", what);
	return 0;
}

size_t mori_io_engine_desc_pack(const struct mori_io_engine_desc *desc,
				uint8_t bytes[MORI_IO_PACKED_SIZE])
{
	struct mori_codec out = begin_packing(bytes, ENGINE_MAGIC);

	mori_put_text(&out, desc->key, sizeof(desc->key));
	mori_put_text(&out, desc->node_id, sizeof(desc->node_id));
	mori_put_text(&out, desc->hostname, sizeof(desc->hostname));
	mori_put_text(&out, desc->host, sizeof(desc->host));
	mori_put(&out, desc->port);
	mori_put(&out, desc->pid);
	mori_put(&out, desc->instance);
	mori_put_bytes(&out, desc->secret, sizeof(desc->secret));
	return end_packing(&out, bytes);
}

int mori_io_engine_desc_unpack(const void *bytes, size_t size, struct mori_io_engine_desc *out)
{
	struct mori_io_engine_desc desc = { 0 };
	struct mori_codec in;
	int err = begin_unpacking(bytes, size, ENGINE_MAGIC, "engine", &in);

	if (err)
		return err;
	mori_get_text(&in, desc.key, sizeof(desc.key));
	mori_get_text(&in, desc.node_id, sizeof(desc.node_id));
	mori_get_text(&in, desc.hostname, sizeof(desc.hostname));
	mori_get_text(&in, desc.host, sizeof(desc.host));
	desc.port = (int)mori_get_below(&in, UINT16_MAX + 1);
	desc.pid = (int)mori_get(&in);
	desc.instance = mori_get(&in);
	mori_get_bytes(&in, desc.secret, sizeof(desc.secret));
	if (in.bad)
		return mori_log_error(EINVAL, "the engine descriptor has a field out of range");
	*out = desc;
	return 0;
}

size_t mori_io_memory_desc_pack(const struct mori_io_memory_desc *desc,
				uint8_t bytes[MORI_IO_PACKED_SIZE])
{
	struct mori_codec out = begin_packing(bytes, MEMORY_MAGIC);

	mori_put_text(&out, desc->engine_key, sizeof(desc->engine_key));
	mori_put_text(&out, desc->bus_id, sizeof(desc->bus_id));
	mori_put(&out, desc->instance);
	mori_put(&out, desc->id);
	mori_put(&out, desc->address);
	mori_put(&out, desc->size);
	mori_put(&out, desc->device);
	mori_put(&out, desc->numa);
	mori_put_bytes(&out, desc->secret, sizeof(desc->secret));
	return end_packing(&out, bytes);
}

int mori_io_memory_desc_unpack(const void *bytes, size_t size, struct mori_io_memory_desc *out)
{
	struct mori_io_memory_desc desc = { 0 };
	struct mori_codec in;
	int err = begin_unpacking(bytes, size, MEMORY_MAGIC, "memory", &in);

	if (err)
		return err;
	mori_get_text(&in, desc.engine_key, sizeof(desc.engine_key));
	mori_get_text(&in, desc.bus_id, sizeof(desc.bus_id));
	desc.instance = mori_get(&in);
	desc.id = mori_get(&in);
	desc.address = mori_get(&in);
	desc.size = mori_get(&in);
	desc.device = (int)mori_get(&in);
	desc.numa = (int)mori_get(&in);
	mori_get_bytes(&in, desc.secret, sizeof(desc.secret));
	if (in.bad)
		return mori_log_error(EINVAL, "the memory descriptor has a field out of range");
	*out = desc;
	return 0;
}
