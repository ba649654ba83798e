#include "cli/collect/gpu_readings.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cli/collect/gpu_metrics.h"
#include "cli/collect/timed_read.h"
#include "runtime/base/clock.h"
#include "tests/unit/unit.h"

/* While the driver hangs, every read does. */
static atomic_bool hangs;
static atomic_int stuck;

ssize_t read(int fd, void *buffer, size_t size)
{
	stuck += hangs;
	while (hangs)
		poll(NULL, 0, 1);
	return syscall(SYS_read, fd, buffer, size);
}

/* Returns the errno of a file that can always be read. */
static long try_to_read(const char *folder, double seconds)
{
	MORI_AUTO_JSON json_t *names = json_pack("[s]", "stat");
	MORI_AUTO_JSON json_t *files =
		mori_timed_read("", folder, names, mori_deadline_in(seconds));

	return mori_json_int(files, "stat", 0);
}

TEST(a_hung_driver_takes_one_thread_however_often_it_is_asked_and_is_read_again_later)
{
	int64_t patience = mori_deadline_in(20);

	hangs = true;
	assert_int_equal(try_to_read("/proc/self", 0.01), ETIMEDOUT);
	while (!stuck && !mori_deadline_passed(patience))
		poll(NULL, 0, 1);
	for (int i = 0; i < 100; i++)
		assert_int_equal(try_to_read("/proc/self", 20), ETIMEDOUT);
	assert_int_equal(try_to_read("/nonexistent", 20), ENOENT);
	assert_int_equal(stuck, 1);
	hangs = false;
	while (try_to_read("/proc/self", 20) && !mori_deadline_passed(patience))
		poll(NULL, 0, 1);
	assert_false(mori_deadline_passed(patience));
}

static json_t *residencies(long cycles, long socket)
{
	return json_pack("{s{sIsisisIsisi}}", "throttle", "cycles", (json_int_t)cycles, "prochot",
			 0, "power", 0, "socket", (json_int_t)socket, "regulator", 0, "memory", 0);
}

/* Takes both readings. Returns -1 if they cannot be compared. */
static long socket_growth(json_t *before, json_t *after)
{
	MORI_AUTO_JSON json_t *growth = mori_gpu_throttled(before, after);

	json_decref(before);
	json_decref(after);
	return mori_fact_int(growth, THROTTLE_SOCKET, -1);
}

TEST(residencies_may_wrap_but_a_reset_is_no_throttling)
{
	assert_int_equal(socket_growth(residencies(1000, 7), residencies(2000, 57)), 50);
	assert_int_equal(
		socket_growth(residencies(UINT32_MAX - 9, UINT32_MAX - 1), residencies(90, 3)), 5);
	assert_int_equal(socket_growth(residencies(90000, 0), residencies(40, 0)), -1);
	assert_int_equal(socket_growth(residencies(4000000000, 7), residencies(40, 0)), -1);
	assert_int_equal(socket_growth(residencies(1000, 7), json_object()), -1);
}

static bool decodes(const uint8_t *bytes, size_t size)
{
	MORI_AUTO_JSON json_t *readings = json_object();

	mori_gpu_metrics_decode(bytes, size, readings);
	return mori_fact(readings, READING_PCIE_REPLAYS);
}

TEST(metrics_of_another_version_or_size_are_not_guessed_at)
{
	uint8_t fixed[368] = { 360 & 255, 360 >> 8, 1, 5 };
	/* One field: a u64 with the id 25. */
	uint8_t tagged[32] = { 24, 0, 1, 9, 1, 0, 0, 0, 1, 25 << 2, 6 << 4 };

	assert_true(decodes(fixed, 360));
	assert_false(decodes(fixed, 359));
	fixed[2] = 2;
	assert_false(decodes(fixed, 360));
	fixed[2] = 1;
	fixed[0] += 8;
	assert_false(decodes(fixed, 368));
	assert_true(decodes(tagged, 24));
	for (tagged[0] = 0; tagged[0] <= sizeof(tagged); tagged[0]++)
		assert_int_equal(decodes(tagged, tagged[0]), tagged[0] == 24);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			a_hung_driver_takes_one_thread_however_often_it_is_asked_and_is_read_again_later),
		cmocka_unit_test(residencies_may_wrap_but_a_reset_is_no_throttling),
		cmocka_unit_test(metrics_of_another_version_or_size_are_not_guessed_at),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
