#include "common/subprocess.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "tests/unit/unit.h"

static long step_seconds;

/* The kernel's wall clock then differs from the one that was read, as after a step. */
int clock_gettime(clockid_t clock, struct timespec *now)
{
	int err = (int)syscall(SYS_clock_gettime, clock, now);

	if (clock == CLOCK_REALTIME)
		now->tv_sec += step_seconds;
	return err;
}

static struct mori_child *start(const char *script, bool dies_with_mori)
{
	struct mori_child_options options = { .dies_with_mori = dies_with_mori };
	struct mori_child *child = NULL;

	assert_int_equal(
		mori_child_start((const char *[]){ "sh", "-c", script, NULL }, &options, &child),
		0);
	return child;
}

static int wait_for(const char *script, double seconds)
{
	struct mori_child *child = start(script, true);
	int status = mori_child_wait(child, mori_deadline_in(seconds));

	mori_child_free(child);
	return status;
}

TEST(a_step_of_the_wall_clock_does_not_stretch_a_wait)
{
	step_seconds = 3600;
	assert_int_equal(wait_for("exec sleep 20", 0.05), -1);
}

TEST(a_step_of_the_wall_clock_does_not_shorten_a_wait)
{
	step_seconds = -3600;
	assert_int_equal(wait_for("sleep 0.1; exit 7", 60), 7);
}

TEST(a_signal_is_told_from_an_exit_status)
{
	assert_int_equal(wait_for("exit 137", 60), 137);
	assert_int_equal(wait_for("kill -9 $$", 60), MORI_CHILD_SIGNALED + SIGKILL);
}

TEST(a_variable_replaces_ours_of_that_name_and_no_other)
{
	struct mori_child_options options = { .variables = (char *[]){ "TEST_A=new", NULL } };
	char *output;
	struct mori_child *child = NULL;

	setenv("TEST_A", "old", 1);
	setenv("TEST_AB", "kept", 1);
	assert_int_equal(mori_child_start((const char *[]){ "printenv", "TEST_A", "TEST_AB", NULL },
					  &options, &child),
			 0);
	assert_int_equal(mori_child_wait(child, mori_deadline_in(60)), 0);
	output = mori_child_output(child);
	assert_string_equal(output, "new\nkept\n");
	free(output);
	mori_child_free(child);
}

TEST(a_missing_program_is_an_error)
{
	struct mori_child *child = NULL;

	assert_int_equal(mori_child_start((const char *[]){ "/no/such/program", NULL },
					  &(struct mori_child_options){ 0 }, &child),
			 -ENOENT);
	assert_null(child);
}

/* The script exits with 0 only if it leads a process group. */
TEST(only_a_child_that_may_outlive_mori_has_its_own_process_group)
{
	for (int dies_with_mori = 0; dies_with_mori < 2; dies_with_mori++) {
		struct mori_child *child = start("kill -0 -$$", dies_with_mori);

		assert_int_equal(mori_child_wait(child, mori_deadline_in(60)), dies_with_mori);
		mori_child_free(child);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_step_of_the_wall_clock_does_not_stretch_a_wait),
		cmocka_unit_test(a_step_of_the_wall_clock_does_not_shorten_a_wait),
		cmocka_unit_test(a_signal_is_told_from_an_exit_status),
		cmocka_unit_test(a_variable_replaces_ours_of_that_name_and_no_other),
		cmocka_unit_test(a_missing_program_is_an_error),
		cmocka_unit_test(only_a_child_that_may_outlive_mori_has_its_own_process_group),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
