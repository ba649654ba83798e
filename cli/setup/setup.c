/* What all parts of setup share: messages, and the node as a run for the rules. */
#include "cli/setup/setup.h"

void mori_setup_print(const struct mori_setup *setup, enum mori_setup_message kind,
		      const char *format, ...)
{
	MORI_AUTO_FREE char *text = MORI_FORMAT_ARGUMENTS(format);

	setup->printer->message(setup, kind, text);
}

static void start_run(const struct mori_setup *setup, struct mori_run *run)
{
	mori_run_start(run);
	mori_fact_set(run->facts, RUN_PROFILE, json_incref(setup->profile));
	mori_run_add_node(run, json_incref(setup->node), "localhost");
}

json_t *mori_setup_exports(const struct mori_setup *setup)
{
	json_t *env = json_object();
	struct mori_run run;

	start_run(setup, &run);
	mori_class_exports(&run, env);
	mori_run_free(&run);
	return env;
}

/* Jobs are judged as they will run after the exports, so the variables that those replace go. */
void mori_setup_final_run(const struct mori_setup *setup, struct mori_run *run)
{
	json_t *env = mori_fact(setup->node, NODE_ENV), *exports, *value;
	const char *name;
	void *next;

	json_object_del(env, "MORI_RDMA_SL");
	json_object_del(env, "MORI_RDMA_TC");
	exports = mori_setup_exports(setup);
	json_object_foreach_safe(env, next, name, value)
		if (!json_equal(value, json_object_get(exports, name)))
			json_object_del(env, name);
	json_decref(exports);
	start_run(setup, run);
}
