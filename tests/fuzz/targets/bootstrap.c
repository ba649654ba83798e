/*
 * The first part of an input is the role: "0" for rank 0, whom the other parts call; "1" for a rank
 * that hears the next part from rank 0; "2" for such a rank of the second group, which may lead it
 * and be called by the last part; or else a value of MORI_UNIQUE_ID.
 */
#include "runtime/bootstrap/bootstrap.h"
#include "runtime/base/log.h"
#include "runtime/bootstrap/launcher.h"
#include "tests/fuzz/fuzz.h"

#define RANKS 3
#define SECONDS 1

static struct mori_rendezvous make_rendezvous(void)
{
	struct mori_rendezvous rendezvous = { .root.port_be = 1 };

	memcpy(rendezvous.magic, MORI_RENDEZVOUS_MAGIC, sizeof(rendezvous.magic));
	mori_random(rendezvous.secret, sizeof(rendezvous.secret));
	return rendezvous;
}

static void join_second_group(void)
{
	struct mori_rendezvous rendezvous = make_rendezvous();
	struct mori_bootstrap *bootstrap;
	uint64_t item = 7;
	bool late = false;
	int other;

	if (!mori_bootstrap_open(&rendezvous, MORI_BOOTSTRAP_GROUP, MORI_BOOTSTRAP_GROUP + 2,
				 SECONDS, &bootstrap)) {
		REQUIRE(mori_bootstrap_exchange(bootstrap, "swap", 0, &(int){ 3 }, 1, &item,
						sizeof(item), &item) <= 0);
		late = mori_bootstrap_leads(bootstrap) &&
		       strstr(mori_last_error(), "ranks 3, 64 of");
		REQUIRE(mori_bootstrap_compare(bootstrap, "compare", 0, &item, sizeof(item), &other,
					       &(uint64_t){ 0 }) <= 0);
		mori_bootstrap_close(bootstrap);
	}
	GOAL(late);
	GOAL(item == 21);
}

static void take_steps(int rank)
{
	struct mori_rendezvous rendezvous = make_rendezvous();
	struct mori_bootstrap *bootstrap;
	uint64_t mine = 7, all[RANKS] = { 0 };

	if (!mori_bootstrap_open(&rendezvous, rank, RANKS, SECONDS, &bootstrap)) {
		REQUIRE(mori_bootstrap_gather(bootstrap, "gather", 0, &mine, sizeof(mine), all) <=
			0);
		REQUIRE(mori_bootstrap_fetch(bootstrap, "fetch", 0, 1, &mine, sizeof(mine)) <= 0);
		REQUIRE(mori_bootstrap_gather(bootstrap, "wait", 0, NULL, 0, NULL) <= 0);
		mori_bootstrap_close(bootstrap);
	}
	GOAL(rank == 0 && all[2] == 21);
	GOAL(rank == 1 && all[2] == 21);
}

static void read_id(struct fuzz_bytes bytes)
{
	char *id = fuzz_text(bytes.at, bytes.size);
	char *entry = mori_format("MORI_UNIQUE_ID=%s", id);
	struct mori_launcher launcher;

	setenv("MORI_RANK", "1", 1);
	setenv("MORI_WORLD_SIZE", "2", 1);
	/* setenv() would keep every value for ever. */
	putenv(entry);
	mori_launcher_read(&launcher);
	unsetenv("MORI_UNIQUE_ID");
	free(entry);
	free(id);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_bytes rest = { data, size }, role = fuzz_split(&rest, FUZZ_PARTS);

	fuzz_hurry();
	for (int i = 0; i < RANKS && (!i || rest.size); i++)
		fuzz_expect_call(fuzz_split(&rest, FUZZ_PARTS));
	if (role.size == 1 && *role.at == '2')
		join_second_group();
	else if (role.size == 1)
		take_steps(*role.at & 1);
	else
		read_id(role);
	fuzz_hang_up();
	return 0;
}
