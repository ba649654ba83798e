/* Our Python package and AMD's have one import name. */
#include "cli/rules/rules.h"

static bool may_be_same(const json_t *a, const json_t *b, const char *key)
{
	const char *text = mori_json_text(a, key, NULL);

	return !text || !mori_json(b, key) || mori_json_is(b, key, text);
}

static void compare(struct mori_case *c, const json_t *ours, const json_t *theirs)
{
	const char *name = mori_json_text(theirs, "name", "");
	const char *folder = mori_json_text(theirs, "folder", "");

	if (!may_be_same(ours, theirs, "environment") || !may_be_same(ours, theirs, "python"))
		return;
	if (mori_json_is(ours, "folder", folder))
		mori_warn(c, "%s and mori-runtime have written over each other's files in %s", name,
			  folder);
	else
		mori_warn(c, "%s in %s and mori-runtime in %s both answer to \"import mori\"", name,
			  folder, mori_json_text(ours, "folder", ""));
	mori_fix(c, "pip uninstall %s mori-runtime, then install only one of them",
		 mori_shell_word(c, name));
}

static void import_name_has_one_owner(struct mori_case *c)
{
	json_t *packages = mori_json(c->node, "python_packages");

	mori_each(ours, packages) {
		if (!mori_json_is(ours, "name", "mori_runtime"))
			continue;
		mori_pass(c, "AMD's Python package was not found beside mori-runtime in %s",
			  mori_json_text(ours, "folder", ""));
		mori_each(theirs, packages)
			if (!mori_json_is(theirs, "name", "mori_runtime"))
				compare(c, ours, theirs);
	}
}

const struct mori_rule mori_python_rules[] = {
	{ "host.python", MORI_PER_NODE, import_name_has_one_owner,
	  "a job imports the other package, or a mixture of the two" },
	{ 0 },
};
