/* A snapshot, through every rule and format: alone, twice over, or against a baseline. */
#include "cli/model/run.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned int seed)
{
	return fuzz_mutate_json(data, size, room, seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const char *path = fuzz_file(data, size);
	struct mori_run run, baseline = { 0 };
	char *earlier;

	mori_run_load(&run, path);
	GOAL(run.mesh.agent_count > 2);
	if (!run.facts)
		return 0;
	if (mori_json(run.facts, "fuzz_twice"))
		REQUIRE(mori_run_merge(&run, path));
	earlier = json_dumps(mori_json(run.facts, "fuzz_baseline"), 0);
	if (earlier && mori_run_load(&baseline, fuzz_file(earlier, strlen(earlier))))
		run.baseline = &baseline;
	GOAL(run.baseline);
	fuzz_report(&run);
	mori_run_free(&run);
	mori_run_free(&baseline);
	free(earlier);
	return 0;
}
