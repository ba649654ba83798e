#include "cli/model/profile.h"

#include <ctype.h>
#include <pwd.h>
#include <strings.h>

#include "cli/util/command.h"
#include "cli/util/input.h"
#include "runtime/base/env.h"
#include "runtime/base/root.h"

#define MAX_PROFILE_SIZE 65536

/* The keys of the policy also exist with this prefix, which makes them outrank the plain ones. */
#define PREFIX "IONIC_"
#define PREFIXED_VENDOR "ionic"

struct key {
	const char *name;
	long min, max, fallback; /* of a number */
	const char *words;	 /* or the words that it takes; "" is any text */
	/* Or it takes a list, whose case is kept: what an entry is, and a test for one. */
	const char *entry;
	bool (*is_entry)(char *entry);
};

static bool is_version(char *entry)
{
	return isalnum((unsigned char)*entry) && isalnum((unsigned char)entry[strlen(entry) - 1]) &&
	       !entry[strcspn(entry, "*?<>=\"'")];
}

static bool is_partition_mode(char *entry)
{
	return mori_list_has("SPX,DPX,TPX,QPX,CPX,NPS1,NPS2,NPS3,NPS4,NPS6,NPS8",
			     mori_change_case(entry, toupper));
}

static bool is_gpu_firmware(char *entry)
{
	const char *name = mori_trim(strsep(&entry, "="));
	long version;

	for (enum mori_fact part = GPU_FIRMWARE_SMC; entry && part <= GPU_FIRMWARE_XGMI; part++)
		if (!strcasecmp(name, mori_fact_key(part)))
			return !mori_parse_long(mori_trim(entry), 1, UINT32_MAX, &version);
	return false;
}

#define VERSIONS .entry = "a version or its leading parts, without wildcards", is_version

enum {
	ROCE_PRIO,
	ROCE_DSCP,
	CNP_PRIO,
	CNP_DSCP,
	ROCE_BW,
	CNP_RATE_LIMIT,
	DCQCN_INDEX,
	TUNABLE,
	POLICY_KEYS = TUNABLE + MORI_TUNABLES,
};

static const struct key keys[] = {
	[ROCE_PRIO] = { "ROCE_PRIO", 0, MORI_PRIORITIES - 1, 3 },
	[ROCE_DSCP] = { "ROCE_DSCP", 0, MORI_DSCPS - 1, 26 },
	[CNP_PRIO] = { "CNP_PRIO", 0, MORI_PRIORITIES - 1, 6 },
	[CNP_DSCP] = { "CNP_DSCP", 0, MORI_DSCPS - 1, 48 },
	[ROCE_BW] = { "ROCE_BW", 1, 99, 90 },
	[CNP_RATE_LIMIT] = { "CNP_RATE_LIMIT", 1, 1600, 10 },
	[DCQCN_INDEX] = { "DCQCN_INDEX", 1, 8, 1 },
	[TUNABLE + MORI_TOKEN_BUCKET_SIZE] = { "DCQCN_TOKEN_BUCKET_SIZE", 0, UINT32_MAX, 800000 },
	[TUNABLE + MORI_AI_RATE] = { "DCQCN_AI_RATE", 0, UINT32_MAX, 160 },
	[TUNABLE +
		MORI_ALPHA_UPDATE_INTERVAL] = { "DCQCN_ALPHA_UPDATE_INTERVAL", 0, UINT32_MAX, 1 },
	[TUNABLE + MORI_ALPHA_UPDATE_G] = { "DCQCN_ALPHA_UPDATE_G", 0, UINT32_MAX, 512 },
	[TUNABLE + MORI_INITIAL_ALPHA_VALUE] = { "DCQCN_INITIAL_ALPHA_VALUE", 0, UINT32_MAX, 64 },
	[TUNABLE + MORI_RATE_INCREASE_BYTE_COUNT] = { "DCQCN_RATE_INCREASE_BYTE_COUNT", 0,
						      UINT32_MAX, 431068 },
	[TUNABLE + MORI_HAI_RATE] = { "DCQCN_HAI_RATE", 0, UINT32_MAX, 300 },
	[TUNABLE + MORI_RATE_REDUCE_MONITOR_PERIOD] = { "DCQCN_RATE_REDUCE_MONITOR_PERIOD", 0,
							UINT32_MAX, 1 },
	[TUNABLE + MORI_RATE_INCREASE_THRESHOLD] = { "DCQCN_RATE_INCREASE_THRESHOLD", 0, UINT32_MAX,
						     1 },
	[TUNABLE +
		MORI_RATE_INCREASE_INTERVAL] = { "DCQCN_RATE_INCREASE_INTERVAL", 0, UINT32_MAX, 1 },
	[POLICY_KEYS] = { "EXPECT_NICS", 0, 1024 },
	{ "EXPECT_GPUS", 0, 1024 },
	{ "EXPECT_GBPS", 1, 12800 },
	{ "EXPECT_FIRMWARE", VERSIONS },
	{ "EXPECT_DRIVER", VERSIONS },
	{ "EXPECT_KERNEL", VERSIONS },
	{ "EXPECT_AMDGPU", VERSIONS },
	{ "EXPECT_VBIOS", VERSIONS },
	{ "EXPECT_GPU_FIRMWARE",
	  .entry =
		  "a part and its version, such as smc=0x00556f00; the parts are smc, sos, mec, rlc, sdma, ta_ras and ta_xgmi",
	  is_gpu_firmware },
	{ "EXPECT_PARTITION", .entry = "SPX, DPX, TPX, QPX, CPX, or a memory mode such as NPS1",
	  is_partition_mode },
	{ "FABRIC", .words = "full, rail-only" },
	{ "FIRMWARE_GOOD", .words = "" },
	{ "SILENCE", .words = "" },
	{ "FAIL_ON", .words = "" },
};

#define NAME_SIZE 64

static const char *spell(size_t key, bool prefixed, char name[NAME_SIZE])
{
	snprintf(name, NAME_SIZE, "%s%s", prefixed ? PREFIX : "", keys[key].name);
	return name;
}

/* Leaves its spelling, with or without the prefix, in @nearest. */
static const struct key *nearest_key(const char *name, char nearest[NAME_SIZE])
{
	const struct key *best = keys;
	char spelled[NAME_SIZE];
	int least = INT_MAX;

	for (size_t i = 0; i < ARRAY_SIZE(keys) + POLICY_KEYS; i++) {
		size_t key = i % ARRAY_SIZE(keys);
		int distance = mori_edit_distance(name, spell(key, i != key, spelled));

		if (distance < least) {
			least = distance;
			best = &keys[key];
			memcpy(nearest, spelled, NAME_SIZE);
		}
	}
	return best;
}

/* The spelling under which @profile states @key for @vendor's NICs, or NULL. */
static const char *stated_as(const json_t *profile, const char *vendor, size_t key,
			     char name[NAME_SIZE])
{
	const json_t *values = mori_json(profile, "values");

	if (!strcmp(vendor, PREFIXED_VENDOR) && mori_json(values, spell(key, true, name)))
		return name;
	return mori_json(values, spell(key, false, name)) ? name : NULL;
}

/* A snapshot's profile has not been through the parser, so the range is checked again. */
static long value_of(const json_t *profile, const char *vendor, size_t key)
{
	char name[NAME_SIZE];
	long value = stated_as(profile, vendor, key, name)
			     ? mori_json_int(mori_json(profile, "values"), name, -1)
			     : -1;

	return value >= keys[key].min && value <= keys[key].max ? value : keys[key].fallback;
}

bool mori_profile_policy(const json_t *profile, const char *vendor, struct mori_policy *policy)
{
	unsigned int stated = 0;
	char name[NAME_SIZE];

	for (size_t key = 0; key < POLICY_KEYS; key++)
		stated |= stated_as(profile, vendor, key, name) ? 1u << key : 0;
	*policy = (struct mori_policy){
		.roce_priority = value_of(profile, vendor, ROCE_PRIO),
		.roce_dscp = value_of(profile, vendor, ROCE_DSCP),
		.roce_share = value_of(profile, vendor, ROCE_BW),
		.cnp_priority = value_of(profile, vendor, CNP_PRIO),
		.cnp_dscp = value_of(profile, vendor, CNP_DSCP),
		.cnp_limit_gbps = value_of(profile, vendor, CNP_RATE_LIMIT),
		.dcqcn_profile = value_of(profile, vendor, DCQCN_INDEX),
		.former_priority = MORI_UNSET,
		.former_dscp = MORI_UNSET,
		.stated_tunables = stated >> TUNABLE,
		.stated_share = mori_bit(stated, ROCE_BW),
	};
	for (int i = 0; i < MORI_TUNABLES; i++)
		policy->tunables[i] = value_of(profile, vendor, TUNABLE + i);
	return stated;
}

void mori_profile_state(json_t *profile, const char *vendor, const struct mori_policy *policy)
{
	long values[POLICY_KEYS] = { policy->roce_priority, policy->roce_dscp,
				     policy->cnp_priority,  policy->cnp_dscp,
				     policy->roce_share,    policy->cnp_limit_gbps,
				     policy->dcqcn_profile };
	bool prefixed = !strcmp(vendor, PREFIXED_VENDOR);
	char name[NAME_SIZE];

	memcpy(values + TUNABLE, policy->tunables, sizeof(policy->tunables));
	/* The other vendors keep their own tuning unless a key says otherwise. */
	for (size_t key = 0; key < (prefixed ? POLICY_KEYS : CNP_RATE_LIMIT); key++)
		if (key != ROCE_BW || values[key] != keys[key].fallback)
			mori_json_set_int(mori_json(profile, "values"), spell(key, prefixed, name),
					  values[key]);
}

void mori_profile_write(const json_t *profile, struct mori_text *text)
{
	const char *name;
	json_t *value;

	json_object_foreach(mori_json(profile, "values"), name, value) {
		if (json_is_string(value))
			mori_text_add(text, "%s=\"%s\"\n", name, json_string_value(value));
		else
			mori_text_add(text, "%s=%ld\n", name, mori_json_int(value, "", 0));
	}
}

static char *unquote(char *value)
{
	size_t length = strlen(value);

	if (length < 2 || !strchr("\"'", value[0]) || value[length - 1] != value[0])
		return value;
	value[length - 1] = '\0';
	return mori_trim(value + 1);
}

static bool has_only_entries(const struct key *key, const char *list)
{
	mori_each_word(entry, list, ",")
		if (!key->is_entry(mori_trim(entry)))
			return false;
	return true;
}

/* Sets @value, or returns a new sentence that says what is wrong with @text. */
static char *parse_value(const struct key *key, const char *name, char *text, json_t **value)
{
	bool is_number = !key->words && !key->entry;
	long integer = 0;

	if (!key->entry)
		mori_change_case(text, tolower);
	else if (!has_only_entries(key, mori_make_printable(text)))
		return mori_format(
			"%s is '%s'; expected a list with commas, where each entry is %s", name,
			text, key->entry);
	if (key->words && *key->words && !mori_list_has(key->words, text))
		return mori_format("%s is '%s'; expected one of %s", name, text, key->words);
	if (is_number && mori_parse_long(text, key->min, key->max, &integer))
		return mori_format("%s is '%s'; expected a number from %ld to %ld", name, text,
				   key->min, key->max);
	*value = is_number ? json_integer(integer) : mori_json_new_text(text);
	return NULL;
}

/* Returns NULL, or a new sentence that says what is wrong with the line. */
static char *parse_line(char *line, int number, json_t *profile)
{
	json_t *values = json_object_get(profile, "values"), *value = NULL, *earlier;
	const struct key *key;
	char *name, *text, *problem, nearest[NAME_SIZE];

	line[strcspn(line, "#")] = '\0';
	text = mori_trim(line);
	if (!*text)
		return NULL;
	if (!strncasecmp(text, "export", 6) && isblank((unsigned char)text[6]))
		text += 6;
	name = mori_change_case(mori_trim(strsep(&text, "=")), toupper);
	if (!text)
		return mori_format("expected KEY=VALUE");
	key = nearest_key(name, nearest);
	if (strcmp(nearest, name))
		return mori_format("unknown key %.64s; did you mean %s?", name, nearest);
	problem = parse_value(key, name, unquote(mori_trim(text)), &value);
	if (problem)
		return problem;
	earlier = json_object_get(values, name);
	if (earlier && !json_equal(earlier, value)) {
		json_decref(value);
		return mori_format("%s contradicts line %ld", name,
				   mori_json_int(json_object_get(profile, "lines"), name, 0));
	}
	json_object_set_new(values, name, value);
	mori_json_set_int(json_object_get(profile, "lines"), name, number);
	return NULL;
}

static long line_of(const json_t *profile, const char *vendor, size_t key, char name[NAME_SIZE])
{
	if (stated_as(profile, vendor, key, name))
		return mori_json_int(mori_json(profile, "lines"), name, 0);
	snprintf(name, NAME_SIZE, "the default of %s", keys[key].name);
	return 0;
}

/* CNPs have to overtake the traffic that they slow down, so they cannot share its class. */
static bool contradicts(const char *path, const json_t *profile, const char *vendor, size_t roce,
			size_t cnp)
{
	char first[NAME_SIZE], second[NAME_SIZE];
	long roce_line = line_of(profile, vendor, roce, first);
	long cnp_line = line_of(profile, vendor, cnp, second);

	if (value_of(profile, vendor, roce) != value_of(profile, vendor, cnp))
		return false;
	mori_complain("%s:%ld: %s and %s are both %ld; RoCE and its CNPs need one each", path,
		      MAX(roce_line, cnp_line), first, second, value_of(profile, vendor, roce));
	return true;
}

static int parse(const char *path, char *rest, json_t *profile)
{
	for (int number = 1; rest; number++) {
		char *problem = parse_line(strsep(&rest, "\n"), number, profile);

		if (problem) {
			mori_complain("%s:%d: %s", path, number, problem);
			free(problem);
			return MORI_EXIT_USAGE;
		}
	}
	for (int prefixed = 0; prefixed < 2; prefixed++)
		if (contradicts(path, profile, prefixed ? PREFIXED_VENDOR : "", ROCE_PRIO,
				CNP_PRIO) ||
		    contradicts(path, profile, prefixed ? PREFIXED_VENDOR : "", ROCE_DSCP,
				CNP_DSCP))
			return MORI_EXIT_USAGE;
	return MORI_EXIT_OK;
}

static int read_profile(const char *path, json_t *profile)
{
	struct mori_input *input = mori_input_open(fopen(path, "re"), MAX_PROFILE_SIZE);
	MORI_AUTO_TEXT struct mori_text text = { 0 };
	int status = MORI_EXIT_USAGE;

	if (!mori_input_text(input, &text)) {
		mori_complain("cannot read the profile %s: %s", path, input->problem);
		status = input->too_large ? MORI_EXIT_USAGE : MORI_EXIT_INCOMPLETE;
	} else if (strlen(mori_text_get(&text)) != text.length) {
		mori_complain("%s: it is not text", path);
	} else {
		status = parse(path, text.data, profile);
	}
	mori_input_close(input);
	return status;
}

static char *find_profile(const char *root)
{
	const char *given = mori_env_text("MORI_QOS_CONFIG"), *home = mori_env_text("HOME");
	const char *sudo_user = mori_env_text("SUDO_USER");
	const struct passwd *account = sudo_user ? getpwnam(sudo_user) : NULL;

	if (given)
		return mori_format("%s", given);
	/* sudo changes HOME, and `sudo mori setup` must apply what `mori setup --dry-run` showed.
	 */
	if (account && mori_root_exists(root, "%s/.mori/mori.conf", account->pw_dir))
		home = account->pw_dir;
	if (home && mori_root_exists(root, "%s/.mori/mori.conf", home))
		return mori_format("%s%s/.mori/mori.conf", root, home);
	if (mori_root_exists(root, "/etc/mori/mori.conf"))
		return mori_format("%s/etc/mori/mori.conf", root);
	return NULL;
}

int mori_profile_load(const char *path, const char *root, json_t **out)
{
	MORI_AUTO_FREE char *found = path ? mori_format("%s", path) : find_profile(root);
	json_t *profile = json_pack("{s{}s{}}", "values", "lines");
	int status = found ? read_profile(found, profile) : MORI_EXIT_OK;

	mori_json_set_text(profile, "path", found);
	if (status)
		json_decref(profile);
	else
		*out = profile;
	return status;
}
