/* Fields in a buffer, little-endian. An overrun sets `bad`, so check once at the end. */
#ifndef MORI_BASE_CODEC_H
#define MORI_BASE_CODEC_H

#include <endian.h>
#include <stdint.h>

#include "runtime/base/util.h"

struct mori_codec {
	uint8_t *at, *end;
	bool bad;
};

static inline uint8_t *mori_codec_advance(struct mori_codec *codec, size_t size)
{
	codec->bad |= size > (size_t)(codec->end - codec->at);
	if (codec->bad)
		return NULL;
	codec->at += size;
	return codec->at - size;
}

static inline struct mori_codec mori_codec_of(void *buffer, size_t size)
{
	return (struct mori_codec){ buffer, (uint8_t *)buffer + size };
}

static inline void mori_put_bytes(struct mori_codec *codec, const void *bytes, size_t size)
{
	uint8_t *to = mori_codec_advance(codec, size);

	if (to)
		memcpy(to, bytes, size);
}

static inline void mori_get_bytes(struct mori_codec *codec, void *bytes, size_t size)
{
	const uint8_t *from = mori_codec_advance(codec, size);

	if (from)
		memcpy(bytes, from, size);
	else
		memset(bytes, 0, size);
}

static inline void mori_put(struct mori_codec *codec, uint64_t value)
{
	value = htole64(value);
	mori_put_bytes(codec, &value, sizeof(value));
}

static inline uint64_t mori_get(struct mori_codec *codec)
{
	uint64_t value;

	mori_get_bytes(codec, &value, sizeof(value));
	return le64toh(value);
}

static inline void mori_put32(struct mori_codec *codec, uint32_t value)
{
	value = htole32(value);
	mori_put_bytes(codec, &value, sizeof(value));
}

static inline uint32_t mori_get32(struct mori_codec *codec)
{
	uint32_t value;

	mori_get_bytes(codec, &value, sizeof(value));
	return le32toh(value);
}

static inline uint64_t mori_get_below(struct mori_codec *codec, uint64_t limit)
{
	uint64_t value = mori_get(codec);

	codec->bad |= value >= limit;
	return codec->bad ? 0 : value;
}

/* @size is that of the array that holds the text, at either end. */
static inline void mori_put_text(struct mori_codec *codec, const char *text, size_t size)
{
	size_t length = strnlen(text, size - 1);

	mori_put(codec, length);
	mori_put_bytes(codec, text, length);
}

static inline void mori_get_text(struct mori_codec *codec, char *text, size_t size)
{
	size_t length = mori_get_below(codec, size);

	mori_get_bytes(codec, text, length);
	text[length] = '\0';
}

#endif
