/* The profile: what a site wants of its nodes. The file is parsed, never run. */
#ifndef MORI_MODEL_PROFILE_H
#define MORI_MODEL_PROFILE_H

#include "cli/model/facts.h"
#include "vendors/state.h"

/**
 * mori_profile_load() - read @path, or if it is NULL the first profile that is found
 * @out: set to new facts: "path" (null without a profile), and by key in upper case, "values"
 *       and the "lines" that gave them
 * Return: MORI_EXIT_OK, or the status to exit with after an error that has been printed.
 */
int mori_profile_load(const char *path, const char *root, json_t **out);

/**
 * mori_profile_policy() - what @profile, which may be NULL, wants of @vendor's NICs
 * Return: whether it states any QoS or DCQCN key for them. Keys that it leaves out take defaults.
 */
bool mori_profile_policy(const json_t *profile, const char *vendor, struct mori_policy *policy);

/** mori_profile_write() - add to @text a profile that reads back as @profile */
void mori_profile_write(const json_t *profile, struct mori_text *text);

/** mori_profile_state() - put @policy for @vendor's NICs into @profile */
void mori_profile_state(json_t *profile, const char *vendor, const struct mori_policy *policy);

#endif
