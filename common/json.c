#include "common/json.h"

/* Whatever a file or a peer says, a figure fits a long, and sums of them stay finite. */
#define LARGEST_REAL 1e18

static json_t *take_text(char *text)
{
	json_t *value = json_string(mori_make_printable(text));

	free(text);
	return value;
}

json_t *mori_json_new_text(const char *text)
{
	return take_text(mori_format("%s", text));
}

json_t *mori_json_new_hex(const void *bytes, size_t size)
{
	MORI_AUTO_FREE char *text = mori_alloc(2 * size + 1, 1);

	return json_string(mori_to_hex(bytes, size, text));
}

void mori_json_set_text(json_t *object, const char *key, const char *text)
{
	json_object_set_new(object, key, text ? mori_json_new_text(text) : json_null());
}

void mori_json_set_format(json_t *object, const char *key, const char *format, ...)
{
	json_object_set_new(object, key, take_text(MORI_FORMAT_ARGUMENTS(format)));
}

void mori_json_set_int(json_t *object, const char *key, long value)
{
	json_object_set_new(object, key, json_integer(value));
}

void mori_json_set_real(json_t *object, const char *key, double value)
{
	json_object_set_new(object, key, json_real(value));
}

void mori_json_set_bool(json_t *object, const char *key, bool value)
{
	json_object_set_new(object, key, json_boolean(value));
}

void mori_json_set_unread(json_t *object, const char *key, const char *format, ...)
{
	json_object_set_new(
		object, key,
		json_pack("{so}", MORI_UNREAD, take_text(MORI_FORMAT_ARGUMENTS(format))));
}

json_t *mori_json_add_object(json_t *object, const char *key)
{
	json_object_set_new(object, key, json_object());
	return json_object_get(object, key);
}

json_t *mori_json_add_array(json_t *object, const char *key)
{
	json_object_set_new(object, key, json_array());
	return json_object_get(object, key);
}

json_t *mori_json_append_object(json_t *array)
{
	json_array_append_new(array, json_object());
	return json_array_get(array, json_array_size(array) - 1);
}

/* Stops early at an unread fact, since nothing lies below one. */
json_t *mori_json_walk(const json_t *object, const char *path)
{
	char key[128];

	while (object && *path && !json_object_get(object, MORI_UNREAD)) {
		size_t length = strcspn(path, ".");

		if (length >= sizeof(key))
			return NULL;
		memcpy(key, path, length);
		key[length] = '\0';
		object = json_object_get(object, key);
		path += length + (path[length] == '.');
	}
	return (json_t *)object;
}

json_t *mori_json(const json_t *object, const char *path)
{
	json_t *value = mori_json_walk(object, path);

	return json_is_null(value) || json_object_get(value, MORI_UNREAD) ? NULL : value;
}

const char *mori_json_text(const json_t *object, const char *path, const char *fallback)
{
	const char *text = json_string_value(mori_json(object, path));

	return text ? text : fallback;
}

long mori_json_int(const json_t *object, const char *path, long fallback)
{
	json_t *value = mori_json(object, path);

	return json_is_integer(value) ? (long)json_integer_value(value) : fallback;
}

double mori_json_real(const json_t *object, const char *path, double fallback)
{
	json_t *value = mori_json(object, path);

	if (!json_is_number(value))
		return fallback;
	return MAX(-LARGEST_REAL, MIN(json_number_value(value), LARGEST_REAL));
}

bool mori_json_true(const json_t *object, const char *path)
{
	json_t *value = mori_json(object, path);

	return json_is_true(value);
}

bool mori_json_false(const json_t *object, const char *path)
{
	json_t *value = mori_json(object, path);

	return json_is_false(value);
}

bool mori_json_is(const json_t *object, const char *path, const char *text)
{
	return mori_same(mori_json_text(object, path, NULL), text);
}

json_t *mori_json_find(const json_t *array, const char *key, const char *text)
{
	mori_each(item, (json_t *)array)
		if (mori_json_is(item, key, text))
			return item;
	return NULL;
}

void mori_json_join(struct mori_text *text, const char *separator, json_t *array)
{
	mori_each(item, array)
		mori_text_item(text, separator, "%s", mori_json_text(item, "", "?"));
}

/* Nearly all text is, and then needs no copy. */
static bool is_plain(const char *text)
{
	while (*text >= ' ' && *text <= '~')
		text++;
	return !*text;
}

void mori_json_clean(json_t *value)
{
	const char *key;
	json_t *member;
	void *next;

	if (json_is_string(value) && !is_plain(json_string_value(value))) {
		MORI_AUTO_FREE char *text =
			mori_make_printable(mori_format("%s", json_string_value(value)));

		json_string_set(value, text);
	}
	mori_each(item, value)
		mori_json_clean(item);
	json_object_foreach_safe(value, next, key, member) {
		MORI_AUTO_FREE char *clean =
			is_plain(key) ? NULL : mori_make_printable(mori_format("%s", key));

		if (clean && strcmp(clean, key))
			json_object_del(value, key);
		else
			mori_json_clean(member);
	}
}
