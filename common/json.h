/*
 * Untyped JSON, for RPC messages, journals and reports; facts have cli/model/facts.h.
 *
 * Getters take a dotted path and any JSON at all, NULL included: a value that is missing, of the
 * wrong type or marked {"unread": "why"} is absent.
 */
#ifndef MORI_COMMON_JSON_H
#define MORI_COMMON_JSON_H

#include <jansson.h>

#include "common/text.h"

#define MORI_UNREAD "unread"
#define MORI_AUTO_JSON __attribute__((cleanup(json_decrefp)))

/* Loops over a JSON array; one that is NULL is empty. */
#define mori_each(item, array)                                                                     \
	for (json_t *item##_all = (array), *item##_once = item##_all, *(item) = NULL; item##_once; \
	     item##_once = NULL)                                                                   \
		for (size_t item##_index = 0; ((item) = json_array_get(item##_all, item##_index)); \
		     item##_index++)

/** mori_json_new_text() - a new JSON string that is safe to print */
json_t *mori_json_new_text(const char *text);

/** mori_json_new_hex() - a new JSON string of @size bytes in hexadecimal */
json_t *mori_json_new_hex(const void *bytes, size_t size);

void mori_json_set_text(json_t *object, const char *key, const char *text);
void mori_json_set_format(json_t *object, const char *key, const char *format, ...)
	MORI_PRINTF(3, 4);
void mori_json_set_int(json_t *object, const char *key, long value);
void mori_json_set_real(json_t *object, const char *key, double value);
void mori_json_set_bool(json_t *object, const char *key, bool value);
void mori_json_set_unread(json_t *object, const char *key, const char *format, ...)
	MORI_PRINTF(3, 4);

/* These return the new value, which its parent owns. */
json_t *mori_json_add_object(json_t *object, const char *key);
json_t *mori_json_add_array(json_t *object, const char *key);
json_t *mori_json_append_object(json_t *array);

/** mori_json() - the value at @path, borrowed; NULL if it is missing or unread */
json_t *mori_json(const json_t *object, const char *path);

/** mori_json_walk() - the same, but it gives null, and the mark of an unread value on the path */
json_t *mori_json_walk(const json_t *object, const char *path);

/* Each gives @fallback if the value is absent. */
const char *mori_json_text(const json_t *object, const char *path, const char *fallback);
long mori_json_int(const json_t *object, const char *path, long fallback);
double mori_json_real(const json_t *object, const char *path, double fallback);

/* Both are false for an absent value. */
bool mori_json_true(const json_t *object, const char *path);
bool mori_json_false(const json_t *object, const char *path);

bool mori_json_is(const json_t *object, const char *path, const char *text);

/** mori_json_find() - the first object in @array whose @key is @text, or NULL */
json_t *mori_json_find(const json_t *array, const char *key, const char *text);

/** mori_json_join() - add the strings of @array to the list in @text */
void mori_json_join(struct mori_text *text, const char *separator, json_t *array);

/** mori_json_clean() - make every string in JSON from elsewhere safe to print */
void mori_json_clean(json_t *value);

#endif
