/* A descriptor that is accepted packs and unpacks to itself. The checksum is added here. */
#include <mori/io.h>

#include "runtime/base/codec.h"
#include "tests/fuzz/fuzz.h"

static void unpack(const uint8_t *bytes, size_t size)
{
	struct mori_io_engine_desc engines[2];
	struct mori_io_memory_desc memories[2];
	uint8_t packed[2][MORI_IO_PACKED_SIZE];
	bool is_engine = !mori_io_engine_desc_unpack(bytes, size, &engines[0]);
	bool is_memory = !mori_io_memory_desc_unpack(bytes, size, &memories[0]);

	GOAL(is_engine);
	GOAL(is_memory);
	if (is_engine) {
		size = mori_io_engine_desc_pack(&engines[0], packed[0]);
		REQUIRE(!mori_io_engine_desc_unpack(packed[0], size, &engines[1]));
		REQUIRE(mori_io_engine_desc_pack(&engines[1], packed[1]) == size);
	} else if (is_memory) {
		size = mori_io_memory_desc_pack(&memories[0], packed[0]);
		REQUIRE(!mori_io_memory_desc_unpack(packed[0], size, &memories[1]));
		REQUIRE(mori_io_memory_desc_pack(&memories[1], packed[1]) == size);
	} else {
		return;
	}
	REQUIRE(!memcmp(packed[0], packed[1], size));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	size_t checksummed_size = size + sizeof(uint64_t);
	uint8_t *checksummed = mori_alloc(checksummed_size, 1);
	struct mori_codec out = { checksummed, checksummed + checksummed_size };

	mori_put_bytes(&out, data, size);
	mori_put(&out, mori_hash(data, size));
	unpack(data, size);
	unpack(checksummed, checksummed_size);
	free(checksummed);
	return 0;
}
