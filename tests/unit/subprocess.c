#include "cli/util/subprocess.h"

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

static int wait_for(const char *script, double seconds)
{
	struct mori_child *child = mori_child_start((const char *[]){ "sh", "-c", script, NULL },
						    &(struct mori_child_options){ .stream = -1 });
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

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_step_of_the_wall_clock_does_not_stretch_a_wait),
		cmocka_unit_test(a_step_of_the_wall_clock_does_not_shorten_a_wait),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
