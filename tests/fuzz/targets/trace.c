/* A trace file, through both forms of its summary. */
#include "cli/report/trace.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned int seed)
{
	return fuzz_mutate_json(data, size, room, seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct mori_summary *summary = mori_summary_read(fuzz_file(data, size));

	GOAL(summary && summary->phase_count > 2);
	for (int json = 0; summary && json < 2; json++) {
		char *text;
		FILE *out = open_memstream(&text, &size);

		(json ? mori_summary_print_json : mori_summary_print_text)(out, summary, "file");
		fclose(out);
		fuzz_require_printable(text);
		if (json)
			fuzz_require_json(text);
		free(text);
	}
	if (summary)
		mori_summary_free(summary);
	return 0;
}
