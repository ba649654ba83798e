/*
 * The Python distributions that own the import name mori. Folders are read, and no Python is run.
 */
#include <strings.h>
#include <unistd.h>

#include "cli/collect/node.h"
#include "runtime/base/env.h"
#include "runtime/base/root.h"

struct search {
	const char *root;
	json_t *found, *seen;
};

/* Such as amd_mori-1.2.0.dist-info, or mori.egg-link from an editable install. */
static const char *distribution_of(const char *entry)
{
	static const char *const names[] = { "mori_runtime", "amd_mori", "amd_mori_nightly",
					     "mori" };
	const char *kind = strrchr(entry, '.');
	size_t length = strcspn(entry, "-.");

	if (!kind || !mori_list_has(".dist-info,.egg-info,.egg-link", kind))
		return NULL;
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (length == strlen(names[i]) && !strncasecmp(entry, names[i], length))
			return names[i];
	return NULL;
}

/* A NULL @environment or @python means that every one imports from this folder. */
static void read_folder(struct search *search, const char *folder, const char *environment,
			const char *python)
{
	MORI_AUTO_NAMES struct mori_names entries = { 0 };
	char real[PATH_MAX];

	if (mori_root_resolve(search->root, real, "%s", folder) ||
	    json_object_get(search->seen, real))
		return;
	json_object_set_new_nocheck(search->seen, real, json_true());
	mori_root_list(search->root, &entries, "%s", real);
	for (size_t i = 0; i < entries.count; i++) {
		const char *name = distribution_of(entries.names[i]);
		json_t *package = name ? mori_json_append_object(search->found) : NULL;

		if (!package)
			continue;
		mori_fact_set_text(package, PACKAGE_NAME, name);
		mori_fact_set_text(package, PACKAGE_FOLDER, real);
		if (environment)
			mori_fact_set_text(package, PACKAGE_ENVIRONMENT, environment);
		if (python)
			mori_fact_set_text(package, PACKAGE_PYTHON, python);
	}
}

static void read_prefix(struct search *search, const char *prefix, const char *environment)
{
	static const char *const libraries[] = { "lib", "lib64" }, *const kinds[] = { "site",
										      "dist" };
	struct mori_names pythons;

	for (size_t i = 0; i < ARRAY_SIZE(libraries); i++) {
		mori_root_list(search->root, &pythons, "%s/%s", prefix, libraries[i]);
		for (size_t j = 0; j < pythons.count * ARRAY_SIZE(kinds); j++) {
			const char *python = pythons.names[j / ARRAY_SIZE(kinds)];
			MORI_AUTO_FREE char *folder = NULL;

			if (!mori_starts_with(python, "python3"))
				continue;
			folder = mori_format("%s/%s/%s/%s-packages", prefix, libraries[i], python,
					     kinds[j % ARRAY_SIZE(kinds)]);
			read_folder(search, folder, environment,
				    strchr(python, '.') ? python : NULL);
		}
		mori_names_free(&pythons);
	}
}

/* The environment that holds @program, such as /opt/venv for /opt/venv/bin/mori. */
static void read_around(struct search *search, char *program)
{
	char *bin = strstr(program, "/bin/");

	if (!bin || bin == program)
		return;
	*bin = 0;
	if (strcmp(program, "/usr") && strcmp(program, "/usr/local"))
		read_prefix(search, program, program);
}

static void read_environment(struct search *search)
{
	const char *path = mori_env_text("PATH"), *imports = mori_env_text("PYTHONPATH");

	char own[PATH_MAX] = "";

	mori_each_word(item, imports ? imports : "", ":")
		if (*item == '/')
			read_folder(search, item, NULL, NULL);
	if (mori_env_text("HOME")) {
		MORI_AUTO_FREE char *own_prefix = mori_format("%s/.local", mori_env_text("HOME"));

		read_prefix(search, own_prefix, "system");
	}
	if (readlink("/proc/self/exe", own, sizeof(own) - 1) > 0)
		read_around(search, own);
	mori_each_word(item, path ? path : "", ":") {
		MORI_AUTO_FREE char *program = mori_format("%s/python3", item);

		if (*item == '/' && !access(program, X_OK))
			read_around(search, program);
	}
}

void mori_collect_python(const struct mori_collection *node)
{
	struct search search = { node->root,
				 mori_fact_set(node->facts, NODE_PYTHON_PACKAGES, json_array()),
				 json_object() };

	if (!*node->root)
		read_environment(&search);
	read_prefix(&search, "/usr", "system");
	read_prefix(&search, "/usr/local", "system");
	/* Where the ROCm and PyTorch images keep theirs. */
	read_prefix(&search, "/opt/venv", "/opt/venv");
	read_prefix(&search, "/opt/conda", "/opt/conda");
	json_decref(search.seen);
}
