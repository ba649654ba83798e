/* The variables that hide GPUs: ROCr filters KFD's devices, and HIP filters what is left. */
#include <strings.h>

#include "cli/rules/devices.h"

/* Returns the place in @devices, an array of UUIDs, that @token names; or -1. */
typedef long device_finder(json_t *devices, char *token);

/* ROCr takes blanks, any base, and the start of just one UUID in either case. */
static long find_as_rocr(json_t *devices, char *token)
{
	char *word = mori_trim(token), *end;
	long found = strtol(word, &end, 0), count = 0;

	if (*word != 'G' && *word != 'g')
		return *word && !*end ? found : -1;
	mori_each(device, devices) {
		if (!strncasecmp(mori_json_text(device, "", ""), word, strlen(word))) {
			found = (long)device_index;
			count++;
		}
	}
	return count == 1 && strlen(word) > strlen("GPU-") ? found : -1;
}

/* HIP takes a plain decimal number, or the first UUID that starts so. */
static long find_as_hip(json_t *devices, char *token)
{
	mori_each(device, devices) {
		char number[24];

		snprintf(number, sizeof(number), "%zu", device_index);
		if (!strcmp(token, number) ||
		    (mori_starts_with(token, "GPU-") &&
		     mori_starts_with(mori_json_text(device, "", ""), token)))
			return (long)device_index;
	}
	return -1;
}

/*
 * Returns the places that the list names as keys of a new object, with their UUIDs. Both libraries
 * drop everything from the first entry that they cannot use, which is put in @stop as new text.
 */
static json_t *read_list(json_t *devices, const char *list, device_finder *find, char **stop)
{
	char *copy = mori_format("%s", list), *rest = copy, *token, key[24];
	json_t *visible = json_object();

	while (!*stop && (token = strsep(&rest, ",")) && (*token || rest)) {
		long place = find(devices, token);
		json_t *device = place < 0 ? NULL : json_array_get(devices, place);

		snprintf(key, sizeof(key), "%ld", place);
		/* Only ROCr stops at a repeat. */
		if (!device || (find == find_as_rocr && json_object_get(visible, key)))
			*stop = mori_format("%s", token);
		else
			json_object_set(visible, key, device);
	}
	free(copy);
	return visible;
}

/* Returns what is left of @devices, as a new array. */
static json_t *filter(struct mori_case *c, json_t *devices, const char *variable,
		      device_finder *find)
{
	const char *list = mori_node_env(c->node, variable, NULL), *key;
	bool second = find == find_as_hip && mori_node_env(c->node, "ROCR_VISIBLE_DEVICES", NULL);
	const char *among = second ? " that ROCR_VISIBLE_DEVICES leaves" : "";
	size_t count = json_array_size(devices);
	json_t *visible, *left, *device;
	char *stop = NULL;
	bool cut_short;

	if (!list || !count)
		return json_incref(devices);
	visible = read_list(devices, list, find, &stop);
	left = json_array();
	json_object_foreach(visible, key, device)
		json_array_append(left, device);
	/* -1 ends a list on purpose, and a list that is too long hides nothing. */
	cut_short = stop && strcmp(stop, "-1") && json_array_size(left) < count;
	if (!json_array_size(left))
		mori_fail(c, "%s is '%.80s', which hides all %zu GPUs%s", variable, list, count,
			  among);
	else if (cut_short)
		mori_warn(c, "%s is read only up to '%.40s', so jobs see %zu of the %zu GPUs%s",
			  variable, stop, json_array_size(left), count, among);
	if (!json_array_size(left) || cut_short)
		mori_fix(c, "unset %s, or list numbers from 0 to %zu, once each and without blanks",
			 variable, count - 1);
	json_decref(visible);
	free(stop);
	return left;
}

static void gpus_are_visible(struct mori_case *c)
{
	json_t *devices = mori_fact(c->node, KFD_DEVICES);
	const char *variable = mori_node_env(c->node, "HIP_VISIBLE_DEVICES", NULL)
				       ? "HIP_VISIBLE_DEVICES"
				       : "CUDA_VISIBLE_DEVICES";
	MORI_AUTO_JSON json_t *of_rocr = NULL, *of_hip = NULL;

	if (!mori_has_amd_gpu(c) || !mori_known(c, c->node, KFD_DEVICES, "which GPUs HIP shows") ||
	    !json_array_size(devices))
		return;
	of_rocr = filter(c, devices, "ROCR_VISIBLE_DEVICES", find_as_rocr);
	of_hip = filter(c, of_rocr, variable, find_as_hip);
	mori_pass(c, "HIP shows %zu of the %zu GPUs that may be used", json_array_size(of_hip),
		  json_array_size(devices));
}

const struct mori_rule mori_visible_gpu_rules[] = {
	{ "host.env_hip", MORI_PER_NODE, gpus_are_visible,
	  "HIP drops the rest of a list of GPUs at the first entry that it cannot use, without an error",
	  NULL, "gpu" },
	{ 0 },
};
