#include "cli/remote/pmix.h"

#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

#include "cli/remote/pmix_abi.h"
#include "cli/util/text.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"

#define KEY "mori.door"
#define END_SECONDS 5

/* A process is one rank, and PMIx has one state for it. */
static struct {
	int (*init)(struct mori_pmix_process *self, void *info, size_t count);
	int (*put)(uint8_t scope, const char *key, struct mori_pmix_value *value);
	int (*commit)(void);
	int (*get)(const struct mori_pmix_process *owner, const char *key, const void *info,
		   size_t count, struct mori_pmix_value **value);
	int (*finalize)(const void *info, size_t count);
	struct mori_pmix_process self;
	struct mori_pmix_value *fetched;
	bool started, stuck;
	atomic_int result; /* of the call under way; 1 until it returns */
} pmix;

static void *call_init(void *unused MORI_UNUSED)
{
	pmix.result = -!!pmix.init(&pmix.self, NULL, 0);
	return NULL;
}

static void *call_get(void *unused MORI_UNUSED)
{
	struct mori_pmix_process root = pmix.self;

	root.rank = 0;
	pmix.result = -!!pmix.get(&root, KEY, NULL, 0, &pmix.fetched);
	return NULL;
}

static void *call_finalize(void *unused MORI_UNUSED)
{
	pmix.result = -!!pmix.finalize(NULL, 0);
	return NULL;
}

/* PMIx's calls can wait for ever, so each gets a thread that can be left behind. */
static bool within(void *(*call)(void *), int64_t deadline)
{
	pthread_t thread;

	pmix.result = 1;
	if (pmix.stuck || pthread_create(&thread, NULL, call, NULL))
		return false;
	pthread_detach(thread);
	while (pmix.result == 1 && !mori_deadline_passed(deadline))
		poll(NULL, 0, 5);
	pmix.stuck = pmix.result == 1;
	return !pmix.result;
}

bool mori_pmix_start(int64_t deadline)
{
	/* Its plugins look for its symbols among the global ones. */
	void *library =
		mori_env_text("PMIX_RANK") ? dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL) : NULL;

	if (!library)
		return false;
	*(void **)&pmix.init = dlsym(library, "PMIx_Init");
	*(void **)&pmix.put = dlsym(library, "PMIx_Put");
	*(void **)&pmix.commit = dlsym(library, "PMIx_Commit");
	*(void **)&pmix.get = dlsym(library, "PMIx_Get");
	*(void **)&pmix.finalize = dlsym(library, "PMIx_Finalize");
	pmix.started = pmix.init && pmix.put && pmix.commit && pmix.get && pmix.finalize &&
		       within(call_init, deadline);
	return pmix.started;
}

bool mori_pmix_publish(const char *text)
{
	struct mori_pmix_value value = { MORI_PMIX_STRING, { .string = text } };

	return !pmix.put(MORI_PMIX_GLOBAL, KEY, &value) && !pmix.commit();
}

/* There is no fence, which one dead rank would hold up for all. */
char *mori_pmix_fetch(int64_t deadline)
{
	while (!within(call_get, deadline)) {
		if (mori_deadline_passed(deadline))
			return NULL;
		poll(NULL, 0, 200);
	}
	if (pmix.fetched->type != MORI_PMIX_STRING || !pmix.fetched->data.string)
		return NULL;
	return mori_format("%s", pmix.fetched->data.string);
}

void mori_pmix_end(void)
{
	if (pmix.started)
		within(call_finalize, mori_deadline_in(END_SECONDS));
	pmix.started = false;
}
