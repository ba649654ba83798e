/* Creating and destroying an engine. */
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "runtime/base/env.h"
#include "runtime/base/identity.h"
#include "runtime/io/client.h"
#include "runtime/io/peer.h"

#define DEFAULT_TIMEOUT_MS 30000
#define ALL_BACKENDS (MORI_IO_LOCAL | MORI_IO_RDMA | MORI_IO_TCP)

/* A pid is not enough: containers and nodes repeat them. */
static uint64_t identify_address_space(struct mori_process process)
{
	const uint64_t facts[] = { process.pid_namespace, process.pid,
				   (uintptr_t)identify_address_space };

	return mori_hash(facts, sizeof(facts));
}

static int take_config(struct mori_io_engine *engine, const struct mori_io_config *config)
{
	struct mori_io_engine_desc *desc = &engine->desc;
	long timeout_ms = config->timeout_ms ? config->timeout_ms : DEFAULT_TIMEOUT_MS;
	int err;

	if (!config->key || !*config->key || strlen(config->key) >= MORI_IO_KEY_SIZE)
		return mori_log_error(EINVAL, "an engine needs a key of 1 to %d bytes",
				      MORI_IO_KEY_SIZE - 1);
	if (timeout_ms < 0)
		return mori_log_error(EINVAL, "timeout_ms is %ld; every transfer has a deadline",
				      timeout_ms);
	if (mori_env_long("MORI_IO_TIMEOUT_MS", 1, INT_MAX, &timeout_ms) ||
	    mori_env_bool("MORI_IO_FLUSH", &engine->flushes) ||
	    mori_env_bool("MORI_ENABLE_RAIL_ONLY", &engine->rail_only) ||
	    mori_env_bool("MORI_IO_RAIL_AFFINITY", &engine->rail_only))
		return -EINVAL;
	engine->timeout = timeout_ms * MORI_MILLISECOND;
	engine->device_kind = config->device_kind;
	engine->address_space = identify_address_space(engine->process);
	MORI_COPY_TEXT(desc->key, config->key);
	gethostname(desc->hostname, sizeof(desc->hostname) - 1);
	desc->pid = getpid();
	err = mori_node_id("", desc->node_id);
	if (err)
		return mori_log_errno(err, "read this node's id");
	err = mori_random(&desc->instance, sizeof(desc->instance));
	err = err ? err : mori_random(&engine->chunk_socket_id, sizeof(engine->chunk_socket_id));
	return err ? err : mori_random(desc->secret, sizeof(desc->secret));
}

static int listen_at(struct mori_io_engine *engine, const struct mori_io_config *config)
{
	struct mori_endpoint at;
	int err = mori_io_resolve_address(config->host, config->port, &at);

	if (err)
		return err;
	mori_address_text(at.address, engine->desc.host);
	err = mori_io_listen(engine, &at);
	if (err)
		return mori_log_errno(err, "listen at %s port %d", engine->desc.host, config->port);
	engine->desc.port = ntohs(at.port_be);
	engine->channels = epoll_create1(EPOLL_CLOEXEC);
	if (engine->channels < 0)
		return mori_log_errno(errno, "epoll_create1");
	return mori_io_rail_open_tcp(engine, at.address);
}

static int open_wakeup(struct mori_io_wakeup *wakeup)
{
	wakeup->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	return wakeup->fd < 0 ? mori_log_errno(errno, "eventfd") : 0;
}

static int start_thread(struct mori_io_engine *engine, void *(*run)(void *), const char *name)
{
	int err = mori_thread_start(&engine->threads[engine->thread_count], name, run, engine);

	engine->thread_count += !err;
	return err;
}

static struct mori_io_engine *allocate_engine(void)
{
	struct mori_io_engine *engine = calloc(1, sizeof(*engine));

	if (!engine)
		return NULL;
	pthread_mutex_init(&engine->lock, NULL);
	pthread_mutex_init(&engine->setup, NULL);
	mori_condition_init(&engine->changed);
	TAILQ_INIT(&engine->busy_path_sets);
	TAILQ_INIT(&engine->active);
	TAILQ_INIT(&engine->ended);
	TAILQ_INIT(&engine->spare);
	TAILQ_INIT(&engine->host_copies);
	TAILQ_INIT(&engine->unflushed);
	TAILQ_INIT(&engine->clients);
	TAILQ_INIT(&engine->ended_jobs);
	STAILQ_INIT(&engine->failures);
	engine->process = mori_process_self();
	engine->flushes = true;
	engine->channels = engine->spare_fd = -1;
	engine->control_wakeup.fd = engine->progress_wakeup.fd = engine->driver_wakeup.fd = -1;
	return engine;
}

int mori_io_engine_create(const struct mori_io_config *config, struct mori_io_engine **out)
{
	struct mori_io_engine *engine;
	int err;

	if (!config || !out)
		return mori_log_error(EINVAL,
				      "an engine needs a config and a place for its handle");
	engine = allocate_engine();
	if (!engine)
		return mori_log_errno(ENOMEM, "allocate an engine");
	err = take_config(engine, config);
	err = err ? err : open_wakeup(&engine->control_wakeup);
	err = err ? err : open_wakeup(&engine->progress_wakeup);
	err = err ? err : open_wakeup(&engine->driver_wakeup);
	err = err ? err : mori_gpu_open(MORI_DEVICE_CPU, 0, &engine->cpu);
	err = err ? err : listen_at(engine, config);
	err = err ? err : mori_io_engine_set_backends(engine, config->backends, &config->tuning);
	err = err ? err : mori_trace_from_environment(NULL, &engine->trace);
	engine->trace_is_own = engine->trace;
	err = err ? err : start_thread(engine, mori_io_control_main, "mori-io-control");
	err = err ? err : start_thread(engine, mori_io_progress_main, "mori-io");
	if (err)
		mori_io_engine_destroy(engine);
	else
		*out = engine;
	return err;
}

static int stop(struct mori_io_engine *engine)
{
	struct mori_io_peer *peer;
	int err;

	mori_io_lock(engine);
	engine->closing = true;
	mori_io_wake(&engine->control_wakeup);
	err = mori_io_memories_close(engine);
	LIST_FOREACH(peer, &engine->peers, link)
		mori_io_peer_retire(peer, "the engine is ending");
	if (!err)
		err = mori_io_results_await(engine);
	if (!err)
		err = mori_io_mappings_await(engine);
	engine->stopping = !err;
	mori_io_wake(&engine->control_wakeup);
	mori_io_wake(&engine->progress_wakeup);
	mori_io_unlock(engine);
	for (int i = 0; i < engine->thread_count && !err; i++)
		pthread_join(engine->threads[i], NULL);
	return err;
}

int mori_trace_add_io(struct mori_trace *trace, struct mori_io_engine *engine)
{
	struct mori_trace *before;

	if (!trace || !engine)
		return mori_log_error(EINVAL, "tracing an engine needs a trace and an engine");
	mori_io_lock(engine);
	before = engine->trace;
	engine->trace = mori_trace_hold(trace);
	engine->trace_is_own = false;
	mori_io_unlock(engine);
	mori_trace_close(before);
	return 0;
}

int mori_io_engine_destroy(struct mori_io_engine *engine)
{
	int err;

	if (!engine)
		return 0;
	/* A forked child has none of the threads, and shares only what the parent still needs. */
	if (engine->process.pid != (uint64_t)getpid())
		return 0;
	err = stop(engine);
	if (err)
		return err;
	if (engine->trace_is_own)
		mori_trace_write_at_end(engine->trace);
	mori_trace_close(engine->trace);
	LIST_FOREACH_SAFE(route, &engine->orphans, in_bucket)
		free(route);
	mori_io_transfers_free(engine);
	mori_io_memories_free(engine);
	mori_io_rails_close(engine);
	mori_io_inbox_free(&engine->inbox);
	mori_io_failures_free(engine);
	mori_gpu_close(engine->cpu);
	mori_io_identities_free(engine);
	mori_listener_close(&engine->listener);
	mori_listener_close(&engine->chunk_listener);
	mori_fd_close(&engine->channels);
	mori_fd_close(&engine->spare_fd);
	mori_fd_close(&engine->control_wakeup.fd);
	mori_fd_close(&engine->progress_wakeup.fd);
	mori_fd_close(&engine->driver_wakeup.fd);
	pthread_cond_destroy(&engine->changed);
	pthread_mutex_destroy(&engine->setup);
	pthread_mutex_destroy(&engine->lock);
	free(engine->paths);
	free(engine);
	return 0;
}

static int set_backends(struct mori_io_engine *engine, unsigned int backends,
			const struct mori_io_tuning *tuning)
{
	bool named = backends & MORI_IO_RDMA, has_memory;
	int err = 0;

	mori_io_lock(engine);
	has_memory = !LIST_EMPTY(&engine->memories);
	mori_io_unlock(engine);
	if (named && has_memory && !(engine->backends & MORI_IO_RDMA))
		return mori_log_error(EBUSY, "turn RDMA on before registering memory");
	if ((named || !backends) && !has_memory && engine->rail_count == MORI_IO_FIRST_NIC)
		err = mori_io_rails_open_nics(engine, named);
	if (err)
		return err;
	mori_io_lock(engine);
	engine->backends_named = backends;
	if (!backends)
		backends = engine->rail_count > MORI_IO_FIRST_NIC ? ALL_BACKENDS
								  : MORI_IO_LOCAL | MORI_IO_TCP;
	engine->backends = backends & ALL_BACKENDS;
	if (tuning)
		engine->tuning = *tuning;
	mori_io_unlock(engine);
	return 0;
}

int mori_io_engine_set_backends(struct mori_io_engine *engine, unsigned int backends,
				const struct mori_io_tuning *tuning)
{
	struct mori_io_tuning resolved;
	int err;

	if (!engine)
		return mori_log_error(EINVAL, "the engine is NULL");
	if (backends & ~ALL_BACKENDS && backends != MORI_IO_NO_BACKEND)
		return mori_log_error(EINVAL, "%#x is not a set of backends", backends);
	err = tuning ? mori_io_resolve_tuning(tuning, &resolved) : 0;
	if (err)
		return err;
	pthread_mutex_lock(&engine->setup);
	err = set_backends(engine, backends, tuning ? &resolved : NULL);
	pthread_mutex_unlock(&engine->setup);
	return err;
}

unsigned int mori_io_engine_backends(struct mori_io_engine *engine)
{
	unsigned int backends;

	mori_io_lock(engine);
	backends = engine->backends;
	mori_io_unlock(engine);
	return backends ? backends : MORI_IO_NO_BACKEND;
}

void mori_io_engine_describe(struct mori_io_engine *engine, struct mori_io_engine_desc *out)
{
	*out = engine->desc;
}

uint64_t mori_io_engine_next_id(struct mori_io_engine *engine)
{
	return atomic_fetch_add(&engine->next_id, 1);
}

void mori_io_engine_stats(struct mori_io_engine *engine, struct mori_io_stats *out)
{
	mori_io_lock(engine);
	*out = engine->stats;
	mori_io_unlock(engine);
}
