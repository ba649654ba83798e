/*
 * Reading and writing facts by the constants of schema.def.
 *
 * Facts are JSON, so a peer's and a snapshot's need no conversion. A fact is a value, or
 * {"unread": "why"}. Each function takes the record that holds the fact, such as a node or a NIC.
 * To a getter, a fact that is missing, unread or of the wrong type is absent, as is every fact of a
 * NULL record.
 */
#ifndef MORI_MODEL_FACTS_H
#define MORI_MODEL_FACTS_H

#include "common/json.h"

enum mori_fact {
	NO_FACT, /* ends a list */
#define RECORD(title, place)
#define FACT(name, path, type, unit, help) name,
#include "cli/model/schema.def"
#undef FACT
};

enum mori_fact_type {
	MORI_FACT_TEXT,
	MORI_FACT_BOOL,
	MORI_FACT_INT,
	MORI_FACT_COUNT, /* an integer that may be left out when it is 0 */
	MORI_FACT_REAL,
	MORI_FACT_LIST,
	MORI_FACT_OBJECT, /* its members are in the schema */
	MORI_FACT_MAP,	  /* the schema does not name its keys */
};

struct mori_fact_info {
	const char *path, *help;
	enum mori_fact_type type;
};

extern const struct mori_fact_info mori_schema[];

/** mori_fact_key() - the last word of @fact's path */
const char *mori_fact_key(enum mori_fact fact);

/** mori_fact() - the value, borrowed; NULL if it is absent */
json_t *mori_fact(const json_t *record, enum mori_fact fact);

/** mori_fact_stored() - the same, but an unread fact's {"unread": "why"} counts as a value */
json_t *mori_fact_stored(const json_t *record, enum mori_fact fact);

/* Why a fact is absent, and whether root could have read it. */
const char *mori_fact_why(const json_t *record, enum mori_fact fact);
bool mori_fact_needs_root(const json_t *record, enum mori_fact fact);

const char *mori_fact_text(const json_t *record, enum mori_fact fact, const char *if_absent);

/* Each is false for an absent fact. */
bool mori_fact_true(const json_t *record, enum mori_fact fact);
bool mori_fact_false(const json_t *record, enum mori_fact fact);
bool mori_fact_is(const json_t *record, enum mori_fact fact, const char *text);

/** mori_fact_same() - whether both records have the text @fact, and agree in it */
bool mori_fact_same(const json_t *a, const json_t *b, enum mori_fact fact);

/*
 * A number's caller names the value that stands for an absent fact, and 0 does not compile: it
 * would pass for "off" or "no errors". Rules mostly use mori_known_int() instead.
 */
#define MORI_NOT_ZERO(value)                                                                       \
	__extension__({                                                                            \
		_Static_assert(__builtin_strcmp(#value, "0"), "an absent fact is not 0");          \
		(value);                                                                           \
	})
long(mori_fact_int)(const json_t *record, enum mori_fact fact, long if_absent);
double(mori_fact_real)(const json_t *record, enum mori_fact fact, double if_absent);
#define mori_fact_int(record, fact, absent) mori_fact_int(record, fact, MORI_NOT_ZERO(absent))
#define mori_fact_real(record, fact, absent) mori_fact_real(record, fact, MORI_NOT_ZERO(absent))

/** mori_fact_count() - a fact of the type COUNT, for which the schema makes absence 0 */
long mori_fact_count(const json_t *record, enum mori_fact fact);

/** mori_fact_find() - the first record in the list @list of @record whose @key is @text, or NULL */
json_t *mori_fact_find(const json_t *record, enum mori_fact list, enum mori_fact key,
		       const char *text);

/** mori_fact_set() - take over @value, making the objects above it; returns it, borrowed */
json_t *mori_fact_set(json_t *record, enum mori_fact fact, json_t *value);
void mori_fact_delete(json_t *record, enum mori_fact fact);

/* A NULL @text becomes JSON's null, which is absent. */
void mori_fact_set_text(json_t *record, enum mori_fact fact, const char *text);
void mori_fact_set_format(json_t *record, enum mori_fact fact, const char *format, ...)
	MORI_PRINTF(3, 4);
#define mori_fact_set_int(record, fact, value) mori_fact_set(record, fact, json_integer(value))
#define mori_fact_set_real(record, fact, value) mori_fact_set(record, fact, json_real(value))
#define mori_fact_set_bool(record, fact, value) mori_fact_set(record, fact, json_boolean(value))

/** mori_fact_set_unread() - store why @fact could not be read; returns that object, borrowed */
json_t *mori_fact_set_unread(json_t *record, enum mori_fact fact, const char *format, ...)
	MORI_PRINTF(3, 4);
void mori_unread_needs_root(json_t *unread);

/** mori_fact_read() - set a text or an integer from a file under @root, or set it unread */
void mori_fact_read(json_t *record, enum mori_fact fact, const char *root, const char *format, ...)
	MORI_PRINTF(4, 5);

/* Loops over a fact that is a list. */
#define mori_each_fact(item, record, list) mori_each(item, mori_fact(record, list))

/* Loops over a node's fabric NICs that have an RDMA device. */
#define mori_each_fabric_nic(nic, node)                                                            \
	mori_each_fact(nic, node, NODE_NICS)                                                       \
		if (mori_fact_true(nic, NIC_FABRIC) && mori_fact_true(nic, NIC_HAS_DEVICE))

/* The second also counts fabric NICs without an RDMA device. */
int mori_count_fabric_nics(const json_t *node);
int mori_count_fabric_functions(const json_t *node);

static inline json_t *mori_node_nic(const json_t *node, const char *name)
{
	return mori_fact_find(node, NODE_NICS, NIC_NAME, name);
}

static inline json_t *mori_node_pci(const json_t *node, const char *address)
{
	return json_object_get(mori_fact(node, NODE_PCI), address);
}

/** mori_node_env() - the value of the variable @name on @node, or @if_unset */
const char *mori_node_env(const json_t *node, const char *name, const char *if_unset);

#endif
