/* What probes send: words that depend on their sender and offset, in host or GPU memory. */
#include "cli/probe/prober.h"
#include "runtime/gpu/gpu.h"

/* Never 0, which is what the receive buffer holds beforehand. */
static uint64_t pattern_word(uint64_t seed, size_t index)
{
	return (seed + index) * UINT64_C(0x9e3779b97f4a7c15) | 1;
}

int mori_memory_clear(struct mori_probe_memory *memory, size_t offset, size_t size)
{
	if (memory->gpu)
		return mori_gpu_fill(memory->gpu, memory->bytes + offset, 0, size);
	memset(memory->bytes + offset, 0, size);
	return 0;
}

int mori_memory_prepare(struct mori_probe_memory *memory, uint64_t seed)
{
	uint64_t *words = memory->gpu ? mori_alloc(MORI_RING_BYTES, 1) : (void *)memory->bytes;
	int err = 0;

	for (size_t i = 0; i < MORI_RING_BYTES / sizeof(*words); i++)
		words[i] = pattern_word(seed, i);
	if (memory->gpu) {
		err = mori_gpu_copy(memory->gpu, memory->bytes, words, MORI_RING_BYTES);
		free(words);
	}
	return err ? err
		   : mori_memory_clear(memory, MORI_RECV_BUFFER,
				       MORI_PORT_BYTES - MORI_RECV_BUFFER);
}

char *mori_memory_compare(struct mori_probe_memory *memory, size_t offset, size_t size,
			  uint64_t seed)
{
	MORI_AUTO_FREE uint64_t *copy = memory->gpu ? mori_alloc(size + 1, 1) : NULL;
	const uint64_t *words = copy ? copy : (const void *)(memory->bytes + offset);
	size_t count = size / sizeof(*words), wrong = 0, first = 0;

	if (copy && mori_gpu_copy(memory->gpu, copy, memory->bytes + offset, size))
		return mori_format("what arrived cannot be read back: %s", mori_last_error());
	for (size_t i = 0; i < count; i++)
		if (words[i] != pattern_word(seed, i) && !wrong++)
			first = i;
	if (!wrong)
		return NULL;
	return mori_format("%zu of %zu words are wrong, the first at byte %zu", wrong, count,
			   first * sizeof(*words));
}
