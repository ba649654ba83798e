#include "cli/remote/pmix.h"

#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

#include "common/text.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"

#ifdef MORI_HAVE_PMIX

#include <pmix.h>

#define END_SECONDS 5

static const pmix_key_t key = "mori.rendezvous";

/* A process is one rank, and PMIx has one state for it. */
static struct {
	__typeof__(PMIx_Init) *init;
	__typeof__(PMIx_Put) *put;
	__typeof__(PMIx_Commit) *commit;
	__typeof__(PMIx_Get) *get;
	__typeof__(PMIx_Finalize) *finalize;
	pmix_proc_t self;
	pmix_value_t *fetched;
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
	pmix_proc_t root = pmix.self;

	root.rank = 0;
	pmix.result = -!!pmix.get(&root, key, NULL, 0, &pmix.fetched);
	return NULL;
}

static void *call_finalize(void *unused MORI_UNUSED)
{
	pmix.result = -!!pmix.finalize(NULL, 0);
	return NULL;
}

/* PMIx's calls can wait for ever, so each gets a thread that can be left behind. */
static bool call_with_deadline(void *(*call)(void *), int64_t deadline)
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
		       call_with_deadline(call_init, deadline);
	return pmix.started;
}

bool mori_pmix_publish(const char *text)
{
	pmix_value_t value = { PMIX_STRING, .data.string = (char *)text };

	return !pmix.put(PMIX_GLOBAL, key, &value) && !pmix.commit();
}

/* There is no fence, which one dead rank would hold up for all. */
char *mori_pmix_fetch(int64_t deadline)
{
	while (!call_with_deadline(call_get, deadline)) {
		if (mori_deadline_passed(deadline))
			return NULL;
		poll(NULL, 0, 200);
	}
	if (pmix.fetched->type != PMIX_STRING || !pmix.fetched->data.string)
		return NULL;
	return mori_format("%s", pmix.fetched->data.string);
}

void mori_pmix_end(void)
{
	if (pmix.started)
		call_with_deadline(call_finalize, mori_deadline_in(END_SECONDS));
	pmix.started = false;
}

#else

bool mori_pmix_start(int64_t deadline MORI_UNUSED)
{
	return false;
}

bool mori_pmix_publish(const char *text MORI_UNUSED)
{
	return false;
}

char *mori_pmix_fetch(int64_t deadline MORI_UNUSED)
{
	return NULL;
}

void mori_pmix_end(void)
{
}

#endif
