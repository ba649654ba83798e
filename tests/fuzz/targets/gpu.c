/* amdgpu's health files: each input is taken as gpu_metrics, as a count file and as bad pages. */
#include "cli/collect/gpu_metrics.h"
#include "cli/collect/gpu_ras.h"
#include "cli/collect/gpu_readings.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	MORI_AUTO_FREE char *text = fuzz_text(data, size), *block = mori_ras_block_of(text);
	MORI_AUTO_JSON json_t *readings = json_object(), *growth = NULL;
	MORI_AUTO_FREE char *dump = NULL;

	mori_gpu_metrics_decode(data, size, readings);
	growth = mori_gpu_throttled(readings, readings);
	REQUIRE(!growth == !mori_fact(readings, READING_THROTTLE));
	if (mori_ras_add_counts("umc", text, readings))
		REQUIRE(mori_ras_add_counts(block ? block : "gfx", text, readings) &&
			mori_fact_int(readings, RAS_UNCORRECTABLE, -1) >= 0);
	mori_ras_count_bad_pages(text, readings);
	dump = json_dumps(readings, 0);
	fuzz_require_printable(dump);
	GOAL(size == 288 && mori_fact(readings, READING_XGMI_LANES));
	GOAL(growth && mori_fact_int(readings, READING_XGMI_UP, -1) == 7);
	GOAL(mori_fact_int(readings, RAS_DEFERRED, -1) > 0);
	GOAL(mori_fact_int(readings, BAD_PAGES_PENDING, -1) > 0);
	return 0;
}
