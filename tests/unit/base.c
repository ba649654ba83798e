#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/text.h"
#include "runtime/base/env.h"
#include "runtime/base/log.h"
#include "runtime/base/resources.h"
#include "runtime/base/root.h"
#include "tests/unit/unit.h"

TEST(numbers_are_decimal_or_hex_and_never_octal)
{
	long value;

	assert_int_equal(mori_parse_long(" 026 ", 0, 63, &value), 0);
	assert_int_equal(value, 26);
	assert_int_equal(mori_parse_long("0x1a", 0, 63, &value), 0);
	assert_int_equal(value, 26);
	assert_int_equal(mori_parse_long("64", 0, 63, &value), -ERANGE);
	assert_int_equal(mori_parse_long("", 0, 63, &value), -EINVAL);
	assert_int_equal(mori_parse_long("3x", 0, 63, &value), -EINVAL);
}

TEST(sizes_take_fractions_and_refuse_unknown_units)
{
	size_t size;

	assert_int_equal(mori_parse_size("1.5G", &size), 0);
	assert_int_equal(size, 3ul << 29);
	assert_int_equal(mori_parse_size("64 MiB", &size), 0);
	assert_int_equal(size, 64 << 20);
	assert_int_equal(mori_parse_size("4kb", &size), 0);
	assert_int_equal(size, 4096);
	assert_int_equal(mori_parse_size("4X", &size), -EINVAL);
	assert_int_equal(mori_parse_size("-1", &size), -EINVAL);
	assert_int_equal(mori_parse_size("99999999999T", &size), -ERANGE);
}

TEST(a_bad_variable_is_named)
{
	long value = 7;

	setenv("MORI_TEST_VALUE", "junk", 1);
	assert_int_equal(mori_env_long("MORI_TEST_VALUE", 0, 9, &value), -EINVAL);
	assert_contains(mori_last_error(), "MORI_TEST_VALUE is 'junk'");
	assert_int_equal(value, 7);
}

TEST(lists_match_whole_names)
{
	assert_true(mori_list_has("mlx5_1, mlx5_10", "mlx5_10"));
	assert_false(mori_list_has("mlx5_10", "mlx5_1"));
	assert_false(mori_list_has("a,,b", ""));
}

TEST(links_stay_under_the_root)
{
	char root[] = "/tmp/mori-root-XXXXXX", path[PATH_MAX];

	assert_non_null(mkdtemp(root));
	assert_int_equal(chdir(root), 0);
	assert_int_equal(mkdir("etc", 0700), 0);
	assert_int_equal(symlink("/../../etc", "up"), 0);
	assert_int_equal(symlink("loop", "loop"), 0);
	assert_int_equal(mori_root_resolve(root, path, "/up/."), 0);
	assert_string_equal(path, "/etc");
	assert_int_equal(mori_root_resolve(root, path, "/up/passwd"), -ENOENT);
	assert_int_equal(mori_root_resolve(root, path, "/loop"), -ELOOP);
	assert_int_equal(unlink("up") | unlink("loop") | rmdir("etc") | rmdir(root), 0);
}

TEST(control_characters_do_not_survive)
{
	char text[] = "a\033[2J\tb\xc2\x9b\xff \xc3\xa9";

	assert_string_equal(mori_make_printable(text), "a?[2J b??? \xc3\xa9");
}

TEST(quoting_keeps_a_word_whole)
{
	struct mori_text text = { 0 };

	mori_text_quote(&text, "it's $(x)");
	assert_string_equal(mori_text_get(&text), "'it'\\''s $(x)'");
	mori_text_free(&text);
}

static rlim_t limit_after_reserving(rlim_t soft, int count)
{
	struct rlimit limit;

	assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
	limit.rlim_cur = soft;
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
	assert_int_equal(mori_reserve_descriptors(count), 0);
	assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
	return limit.rlim_cur;
}

TEST(a_reservation_leaves_descriptors_for_the_rest_of_the_process)
{
	struct rlimit limit;

	assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
	assert_int_equal(limit_after_reserving(1000, 100), 1000);
	assert_int_equal(limit_after_reserving(1000, 950), limit.rlim_max);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(numbers_are_decimal_or_hex_and_never_octal),
		cmocka_unit_test(sizes_take_fractions_and_refuse_unknown_units),
		cmocka_unit_test(a_bad_variable_is_named),
		cmocka_unit_test(lists_match_whole_names),
		cmocka_unit_test(links_stay_under_the_root),
		cmocka_unit_test(control_characters_do_not_survive),
		cmocka_unit_test(quoting_keeps_a_word_whole),
		cmocka_unit_test(a_reservation_leaves_descriptors_for_the_rest_of_the_process),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
