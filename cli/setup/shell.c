/* --env and --path: getting the class into the user's shell. */
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/setup/journal.h"
#include "cli/util/output.h"

bool mori_own_path(const struct mori_setup *setup, char path[PATH_MAX])
{
	if (realpath("/proc/self/exe", path))
		return true;
	mori_setup_warn(setup, "cannot tell where this program is: %m");
	return false;
}

static int explain_no_class(const struct mori_setup *setup)
{
	struct mori_qos qos;
	bool needed = false;

	mori_each_fabric_nic(nic, setup->node) {
		if (mori_qos_of(nic, &qos)) {
			mori_setup_fail(setup,
					"the NICs have no lossless class; run 'mori setup' first");
			return MORI_EXIT_FAILED;
		}
		needed |= mori_view_of(nic) != MORI_VIEW_INFINIBAND &&
			  mori_view_of(nic) != MORI_VIEW_SOFTWARE;
	}
	if (!needed)
		return MORI_EXIT_OK;
	mori_setup_fail(setup, "the NICs' QoS cannot be read here ('mori check' says why), and no "
			       "setup has recorded a class");
	return MORI_EXIT_INCOMPLETE;
}

int mori_setup_print_env(struct mori_setup *setup)
{
	struct mori_choice choice;
	const char *name;
	json_t *env, *value;
	int status;

	mori_setup_read(setup);
	choice = mori_class_choose(setup->profile, setup->node);
	/* Variables that cannot be checked may predate the setup, so its record comes first. */
	if (!choice.found && mori_fact(setup->node, HOST_RECORDED_CLASS)) {
		json_object_del(mori_fact(setup->node, NODE_ENV), "MORI_RDMA_SL");
		json_object_del(mori_fact(setup->node, NODE_ENV), "MORI_RDMA_TC");
	}
	env = mori_setup_exports(setup);
	status = json_object_get(env, "MORI_RDMA_TC") ? MORI_EXIT_OK : explain_no_class(setup);
	if (status)
		json_object_clear(env);
	json_object_set_new(setup->out, "env", env);
	if (choice.guess) {
		MORI_AUTO_FREE char *doubt = mori_choice_doubt(&choice);

		mori_setup_warn(setup, "%s; " MORI_SETTLE_GUESS, doubt);
	}
	json_object_foreach(env, name, value) {
		MORI_AUTO_TEXT struct mori_text word = { 0 };

		mori_text_quote(&word, json_string_value(value));
		mori_setup_info(setup, "export %s=%s", name, word.data);
	}
	return status;
}

static void add_option(struct mori_text *command, const char *option, const char *value)
{
	mori_text_add(command, " %s ", option);
	mori_text_quote(command, value);
}

/*
 * A script that is sourced without arguments sees its caller's, so it takes none, and has the
 * options of this run written into it. Status 2 is a part left out, with the rest applied.
 */
static void write_script(const struct mori_setup *setup, const char *program,
			 struct mori_text *script)
{
	const struct mori_node_options *node = &setup->target.node;
	MORI_AUTO_TEXT struct mori_text command = { 0 }, waiting = { 0 };
	char config[PATH_MAX];

	mori_text_quote(&command, program);
	mori_text_add(&command, " setup");
	if (*node->root)
		add_option(&command, node->live ? "--live --root" : "--root", node->root);
	if (node->devices)
		add_option(&command, "--devices", node->devices);
	if (setup->target.config)
		add_option(&command, "--config",
			   realpath(setup->target.config, config) ? config : setup->target.config);
	if (setup->wait_given)
		mori_text_add(&waiting, " --wait %g", setup->wait_seconds);
	mori_text_add(script,
		      "# For 'source $(mori setup --path)', in bash or zsh.\n"
		      "_mori_setup() {\n"
		      "\tlocal code=0 exports\n"
		      "\tunset -f _mori_setup\n"
		      "\t%s%s%s%s || code=$?\n"
		      "\t[ $code = 0 ] || [ $code = 2 ] || return $code\n"
		      "\texports=$(%s --env) || return\n"
		      "\teval \"$exports\"\n"
		      "\treturn $code\n"
		      "}\n"
		      "_mori_setup\n",
		      command.data, setup->force ? " --force" : "",
		      setup->persist ? " --persist" : "", mori_text_get(&waiting), command.data);
}

/* The script runs in the user's shell, so nobody else may be able to write where it lies. */
static char *make_private_folder(const struct mori_setup *setup)
{
	const char *root = setup->target.node.root, *runtime = getenv("XDG_RUNTIME_DIR");
	bool has_runtime = !*root && runtime && *runtime == '/' && !strpbrk(runtime, " \t\n*?[") &&
			   !access(runtime, W_OK);
	char *folder = mori_format("%s%s/mori-%u", root, has_runtime ? runtime : "/tmp", geteuid());
	struct stat status;

	if (*root && !mori_store_make_folders(setup, "/tmp/"))
		errno = EACCES;
	else if ((!mkdir(folder, 0700) || errno == EEXIST) && !lstat(folder, &status))
		errno = S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
					!(status.st_mode & 022)
				? 0
				: EPERM;
	if (!errno)
		return folder;
	mori_setup_fail(setup, "cannot keep the script in %s, a folder for this user alone: %s",
			folder, strerror(errno));
	free(folder);
	return NULL;
}

int mori_setup_print_path(struct mori_setup *setup)
{
	MORI_AUTO_TEXT struct mori_text script = { 0 };
	MORI_AUTO_FREE char *folder = NULL, *path = NULL;
	char program[PATH_MAX];
	bool written;

	if (!mori_own_path(setup, program) || !(folder = make_private_folder(setup)))
		return MORI_EXIT_INCOMPLETE;
	write_script(setup, program, &script);
	/* Scripts with different options must not replace each other. */
	path = mori_format("%s/setup-%016llx.sh", folder,
			   (unsigned long long)mori_hash(script.data, script.length));
	written = mori_write_file(path, script.data, script.length);
	if (written)
		mori_setup_print(setup, MORI_SETUP_VERBATIM, "%s\n", path);
	mori_json_set_text(setup->out, "path", written ? path : NULL);
	return written ? MORI_EXIT_OK : MORI_EXIT_INCOMPLETE;
}
