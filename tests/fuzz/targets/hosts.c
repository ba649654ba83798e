/* No name from a host file or a command line can be an option, or mean anything to a shell. */
#include "cli/util/hosts.h"
#include "tests/fuzz/fuzz.h"

static void examine(struct mori_hosts *hosts, bool accepted)
{
	struct mori_text compressed = { 0 };
	json_t *names = json_array();

	for (int i = 0; accepted && i < hosts->count; i++) {
		const char *name = hosts->names[i];

		REQUIRE(*name && *name != '-' && !strpbrk(name, " \t\n;&|$`'\"\\<>(){}*?!~#"));
		json_array_append_new(names, json_string(name));
	}
	GOAL(json_array_size(names) > 4);
	mori_hosts_compress(names, &compressed);
	mori_text_free(&compressed);
	json_decref(names);
	mori_hosts_free(hosts);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct mori_hosts in_file = { 0 }, in_list = { .with_ports = true };
	char *list = fuzz_text(data, size), *problem;

	examine(&in_file, !mori_hosts_load(&in_file, fuzz_file(data, size)));
	problem = mori_hosts_add(&in_list, list);
	examine(&in_list, !problem);
	free(problem);
	free(list);
	return 0;
}
