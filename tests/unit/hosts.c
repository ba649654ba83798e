#include "cli/util/hosts.h"

#include <stdlib.h>

#include "tests/unit/unit.h"

/* Returns the hosts joined by blanks, or the problem. Frees both. */
static const char *outcome(struct mori_hosts *hosts, char *problem)
{
	static char result[512];
	struct mori_text text = { 0 };

	for (int i = 0; i < hosts->count; i++)
		mori_text_item(&text, " ", "%s", hosts->names[i]);
	MORI_COPY_TEXT(result, problem ? problem : mori_text_get(&text));
	mori_text_free(&text);
	mori_hosts_free(hosts);
	free(problem);
	return result;
}

static const char *expand(const char *list)
{
	struct mori_hosts hosts = { 0 };

	return outcome(&hosts, mori_hosts_add(&hosts, list));
}

static const char *parse(const char *bytes, size_t size)
{
	struct mori_hosts hosts = { 0 };

	return outcome(&hosts, mori_hosts_parse(&hosts, bytes, size));
}
#define PARSE(text) parse(text, sizeof(text) - 1)

TEST(ranges_expand)
{
	assert_string_equal(expand("n[08-10,3]-ib,login,"), "n08-ib n09-ib n10-ib n3-ib login");
	assert_string_equal(expand("r[1-2]n[9-10]"), "r1n9 r1n10 r2n9 r2n10");
	assert_string_equal(expand("me@192.0.2.[1-2]"), "me@192.0.2.1 me@192.0.2.2");
	assert_string_equal(expand("2001:db8::1,me@[2001:db8::2],[::1]:8"),
			    "2001:db8::1 me@2001:db8::2 ::1");
}

TEST(a_port_is_kept_only_with_a_token)
{
	struct mori_hosts hosts = { .with_ports = true };

	assert_string_equal(outcome(&hosts, mori_hosts_add(&hosts, "a:1,[::1]:2")), "a:1 [::1]:2");
	assert_string_equal(expand("a:8,ssh://b:2222"), "a ssh://b:2222");
}

TEST(wrong_names_are_refused)
{
	static const char *const ranges[] = { "n[",    "n[]",  "n[3-1]",
					      "n[1,]", "n[a]", "n[1-99999999999]" };

	for (size_t i = 0; i < ARRAY_SIZE(ranges); i++)
		assert_contains(expand(ranges[i]), "no range");
	assert_contains(expand("n[1-999999999]"), "more than 16384");
	assert_contains(expand("-oProxyCommand"), "starts with '-'");
	assert_contains(expand("me@-x"), "starts with '-'");
	assert_contains(expand("$(reboot)"), "cannot be a host");
	assert_contains(expand(""), "empty");
}

TEST(what_other_programs_need_in_a_file_is_passed_over)
{
	assert_string_equal(PARSE("a slots=8 max_slots=9\n\n # c\nb:4\tslots = 2\nA\nc 8 # d"),
			    "a b c");
	assert_string_equal(PARSE("[gpus]\nn[1-2] ansible_user=me\nx, y z\n"), "n1 n2 x y z");
}

TEST(a_wrong_file_names_its_line)
{
	assert_contains(PARSE("a\n\nb;c\n"), "line 3: 'b;c'");
	assert_contains(PARSE("slots=8\n"), "line 1");
	assert_contains(PARSE("# nobody\n"), "names no host");
	assert_contains(PARSE("a\0b"), "not text");
}

TEST(a_compressed_list_expands_to_the_same_hosts)
{
	static const char *const lists[] = { "n[01-03,05,09-10],login,m7", "n[8-11]", "n[9,010]",
					     "192.0.2.[1-3]", "a,b" };

	for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
		struct mori_hosts hosts = { 0 };
		struct mori_text text = { 0 };
		json_t *names = json_array();

		assert_null(mori_hosts_add(&hosts, lists[i]));
		for (int n = 0; n < hosts.count; n++)
			json_array_append_new(names, json_string(hosts.names[n]));
		mori_hosts_compress(names, &text);
		assert_string_equal(text.data, lists[i]);
		mori_text_free(&text);
		mori_hosts_free(&hosts);
		json_decref(names);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(ranges_expand),
		cmocka_unit_test(a_port_is_kept_only_with_a_token),
		cmocka_unit_test(wrong_names_are_refused),
		cmocka_unit_test(what_other_programs_need_in_a_file_is_passed_over),
		cmocka_unit_test(a_wrong_file_names_its_line),
		cmocka_unit_test(a_compressed_list_expands_to_the_same_hosts),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
