/* Our Python package and AMD's have one import name. */
#include "cli/rules/rules.h"

static bool may_be_same(const json_t *a, const json_t *b, enum mori_fact fact)
{
	return !mori_fact(a, fact) || !mori_fact(b, fact) || mori_fact_same(a, b, fact);
}

static void compare(struct mori_case *c, const json_t *ours, const json_t *theirs)
{
	const char *name = mori_fact_text(theirs, PACKAGE_NAME, "");
	const char *folder = mori_fact_text(theirs, PACKAGE_FOLDER, "");

	if (!may_be_same(ours, theirs, PACKAGE_ENVIRONMENT) ||
	    !may_be_same(ours, theirs, PACKAGE_PYTHON))
		return;
	if (mori_fact_is(ours, PACKAGE_FOLDER, folder))
		mori_warn(c, "%s and mori-runtime have written over each other's files in %s", name,
			  folder);
	else
		mori_warn(c, "%s in %s and mori-runtime in %s both answer to \"import mori\"", name,
			  folder, mori_fact_text(ours, PACKAGE_FOLDER, ""));
	mori_fix(c, "pip uninstall %s mori-runtime, then install only one of them",
		 mori_shell_word(c, name));
}

static void import_name_has_one_owner(struct mori_case *c)
{
	json_t *packages = mori_fact(c->node, NODE_PYTHON_PACKAGES);

	mori_each(ours, packages) {
		if (!mori_fact_is(ours, PACKAGE_NAME, "mori_runtime"))
			continue;
		mori_pass(c, "AMD's Python package was not found beside mori-runtime in %s",
			  mori_fact_text(ours, PACKAGE_FOLDER, ""));
		mori_each(theirs, packages)
			if (!mori_fact_is(theirs, PACKAGE_NAME, "mori_runtime"))
				compare(c, ours, theirs);
	}
}

const struct mori_rule mori_python_rules[] = {
	{ "host.python", MORI_PER_NODE, import_name_has_one_owner,
	  "a job imports the other package, or a mixture of the two" },
	{ 0 },
};
