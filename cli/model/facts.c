#include "cli/model/facts.h"

#include <assert.h>

#include "runtime/base/root.h"

#define NEEDS_ROOT "needs_root"

const struct mori_fact_info mori_schema[] = {
#define FACT(name, path, type, unit, help) [name] = { path, help, MORI_FACT_##type },
#include "cli/model/schema.def"
};

static const char *typed_path(enum mori_fact fact, enum mori_fact_type type MORI_UNUSED)
{
	assert(mori_schema[fact].type == type);
	return mori_schema[fact].path;
}

const char *mori_fact_key(enum mori_fact fact)
{
	const char *dot = strrchr(mori_schema[fact].path, '.');

	return dot ? dot + 1 : mori_schema[fact].path;
}

json_t *mori_fact(const json_t *record, enum mori_fact fact)
{
	return mori_json(record, mori_schema[fact].path);
}

json_t *mori_fact_stored(const json_t *record, enum mori_fact fact)
{
	return mori_json_walk(record, mori_schema[fact].path);
}

const char *mori_fact_why(const json_t *record, enum mori_fact fact)
{
	json_t *why = json_object_get(mori_fact_stored(record, fact), MORI_UNREAD);

	return mori_json_text(why, "", "no such fact was collected");
}

bool mori_fact_needs_root(const json_t *record, enum mori_fact fact)
{
	return json_object_get(mori_fact_stored(record, fact), NEEDS_ROOT) == json_true();
}

const char *mori_fact_text(const json_t *record, enum mori_fact fact, const char *if_absent)
{
	return mori_json_text(record, typed_path(fact, MORI_FACT_TEXT), if_absent);
}

bool mori_fact_true(const json_t *record, enum mori_fact fact)
{
	return mori_json_true(record, typed_path(fact, MORI_FACT_BOOL));
}

bool mori_fact_false(const json_t *record, enum mori_fact fact)
{
	return mori_json_false(record, typed_path(fact, MORI_FACT_BOOL));
}

bool mori_fact_is(const json_t *record, enum mori_fact fact, const char *text)
{
	return mori_same(mori_fact_text(record, fact, NULL), text);
}

bool mori_fact_same(const json_t *a, const json_t *b, enum mori_fact fact)
{
	return mori_fact_is(a, fact, mori_fact_text(b, fact, NULL));
}

long(mori_fact_int)(const json_t *record, enum mori_fact fact, long if_absent)
{
	return mori_json_int(record, mori_schema[fact].path, if_absent);
}

double(mori_fact_real)(const json_t *record, enum mori_fact fact, double if_absent)
{
	return mori_json_real(record, mori_schema[fact].path, if_absent);
}

long mori_fact_count(const json_t *record, enum mori_fact fact)
{
	return mori_json_int(record, typed_path(fact, MORI_FACT_COUNT), 0);
}

json_t *mori_fact_find(const json_t *record, enum mori_fact list, enum mori_fact key,
		       const char *text)
{
	return mori_json_find(mori_fact(record, list), typed_path(key, MORI_FACT_TEXT), text);
}

/* The object that has @fact's key. With @make, missing objects on the way are added. */
static json_t *parent_of(json_t *record, enum mori_fact fact, bool make)
{
	MORI_AUTO_FREE char *path = mori_format("%s", mori_schema[fact].path);

	for (char *rest = path, *key; (key = strsep(&rest, ".")) && rest;) {
		if (make && !json_object_get(record, key))
			mori_json_add_object(record, key);
		record = json_object_get(record, key);
	}
	return record;
}

json_t *mori_fact_set(json_t *record, enum mori_fact fact, json_t *value)
{
	int err = json_object_set_new(parent_of(record, fact, true), mori_fact_key(fact), value);

	return err ? NULL : value;
}

void mori_fact_delete(json_t *record, enum mori_fact fact)
{
	json_object_del(parent_of(record, fact, false), mori_fact_key(fact));
}

void mori_fact_set_text(json_t *record, enum mori_fact fact, const char *text)
{
	mori_fact_set(record, fact, text ? mori_json_new_text(text) : json_null());
}

void mori_fact_set_format(json_t *record, enum mori_fact fact, const char *format, ...)
{
	MORI_AUTO_FREE char *text = MORI_FORMAT_ARGUMENTS(format);

	mori_fact_set_text(record, fact, text);
}

json_t *mori_fact_set_unread(json_t *record, enum mori_fact fact, const char *format, ...)
{
	MORI_AUTO_FREE char *why = MORI_FORMAT_ARGUMENTS(format);

	return mori_fact_set(record, fact, json_pack("{so}", MORI_UNREAD, mori_json_new_text(why)));
}

void mori_unread_needs_root(json_t *unread)
{
	mori_json_set_bool(unread, NEEDS_ROOT, true);
}

void mori_fact_read(json_t *record, enum mori_fact fact, const char *root, const char *format, ...)
{
	MORI_AUTO_FREE char *path = MORI_FORMAT_ARGUMENTS(format);
	bool is_integer = mori_schema[fact].type == MORI_FACT_INT;
	char text[4096];
	long value;
	int err = is_integer ? mori_root_read_long(root, &value, "%s", path)
			     : mori_root_read(root, text, sizeof(text), "%s", path);

	if (err)
		mori_fact_set_unread(record, fact, "%s: %s", path, strerror(-err));
	else
		mori_fact_set(record, fact,
			      is_integer ? json_integer(value) : mori_json_new_text(text));
}

int mori_count_fabric_nics(const json_t *node)
{
	int count = 0;

	mori_each_fabric_nic(nic, node)
		count++;
	return count;
}

int mori_count_fabric_functions(const json_t *node)
{
	int count = 0;

	mori_each_fact(nic, node, NODE_NICS)
		count += mori_fact_true(nic, NIC_FABRIC);
	return count;
}

const char *mori_node_env(const json_t *node, const char *name, const char *if_unset)
{
	return mori_json_text(mori_fact(node, NODE_ENV), name, if_unset);
}
