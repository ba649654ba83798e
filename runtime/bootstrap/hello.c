/* The first bytes of a connection, which say who calls, and from which job. */
#include "runtime/bootstrap/join.h"

#define AGE_SLACK_MS 100

static int64_t age_ms(int64_t started_ms)
{
	struct timespec now;

	clock_gettime(CLOCK_BOOTTIME, &now);
	return started_ms ? MAX(now.tv_sec * 1000 + now.tv_nsec / 1000000 - started_ms, 1) : 0;
}

void mori_hello_encode(const struct mori_join *join, uint8_t bytes[MORI_HELLO_SIZE])
{
	struct mori_codec out = { bytes + MORI_CREDENTIALS_SIZE, bytes + MORI_HELLO_SIZE };

	memcpy(bytes, join->rendezvous, MORI_CREDENTIALS_SIZE);
	mori_put32(&out, join->bootstrap->rank);
	mori_put32(&out, join->bootstrap->ranks);
	mori_put(&out, mori_deadline_ms(join->deadline));
	mori_put(&out, age_ms(join->rendezvous->started_ms));
	mori_put(&out, age_ms(join->rendezvous->launcher_started_ms));
}

struct mori_hello mori_hello_decode(uint8_t bytes[MORI_HELLO_SIZE])
{
	struct mori_codec in = { bytes + MORI_CREDENTIALS_SIZE, bytes + MORI_HELLO_SIZE };
	struct mori_hello hello;

	hello.rank = (int32_t)mori_get32(&in);
	hello.ranks = (int32_t)mori_get32(&in);
	hello.timeout_ms = (int32_t)mori_get(&in);
	hello.age_ms = (int64_t)mori_get(&in);
	hello.launcher_age_ms = (int64_t)mori_get(&in);
	return hello;
}

bool mori_hello_is_of_job(const struct mori_hello *hello, const struct mori_rendezvous *rendezvous)
{
	return !hello->age_ms || !rendezvous->started_ms ||
	       (hello->age_ms <= age_ms(rendezvous->launcher_started_ms) + AGE_SLACK_MS &&
		age_ms(rendezvous->started_ms) - AGE_SLACK_MS <= hello->launcher_age_ms);
}
