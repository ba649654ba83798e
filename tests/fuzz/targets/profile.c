/* A profile that is accepted can be written, and reads back the same. */
#include "cli/model/profile.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct mori_text written = { 0 };
	struct mori_policy policy;
	json_t *profile = NULL, *again;

	mori_profile_load(fuzz_file(data, size), "", &profile);
	GOAL(mori_json(profile, "values.FABRIC"));
	if (!profile)
		return 0;
	mori_profile_policy(profile, "ionic", &policy);
	REQUIRE(policy.roce_priority != policy.cnp_priority && policy.roce_dscp != policy.cnp_dscp);
	mori_profile_write(profile, &written);
	REQUIRE(!mori_profile_load(fuzz_file(mori_text_get(&written), written.length), "", &again));
	REQUIRE(json_equal(mori_json(profile, "values"), mori_json(again, "values")));
	mori_text_free(&written);
	json_decref(profile);
	json_decref(again);
	return 0;
}
