/* One rank's part of a file: a process, with a thread for each wave, peer and host thread. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/log.h"
#include "runtime/shmem/shmem.h"
#include "runtime/topo/topo.h"
#include "runtime/trace/format.h"

/* Perfetto gives process 0 and thread 0 to the kernel's idle task. */
#define FIRST_PROCESS 1
/* Perfetto also needs thread ids to be unique in the file, so each rank has a range of them. */
#define RANK_THREADS (1 << 20)
static_assert(RANK_THREADS <= INT32_MAX / (MORI_MAX_RANKS + 1), "thread ids are 32 bits");
/* Over a shorter time, two readings give a clock's rate less exactly than its nominal value. */
#define MIN_BASELINE MORI_SECOND

struct writer {
	struct mori_trace *trace;
	FILE *out;
	int process;
	uint32_t thread; /* the latest that was named */
	int64_t origin;
	double tick; /* of the device, in the host's nanoseconds */
	struct mori_trace_totals totals;
	uint32_t waves_left_out;
};

static const char *name_of(const struct writer *writer, unsigned slot)
{
	const char *name = mori_trace_slot_name(slot);
	unsigned index = slot - MORI_TRACE_FIRST_NAMED;

	pthread_mutex_lock(&writer->trace->lock);
	if (index < (unsigned)writer->trace->name_count)
		name = writer->trace->names[index];
	pthread_mutex_unlock(&writer->trace->lock);
	return name ? name : "unnamed";
}

static void begin_metadata(const struct writer *writer, const char *name)
{
	fprintf(writer->out, ",\n{\"name\":\"%s\",\"ph\":\"M\",\"pid\":%d,\"tid\":%u,\"args\":{",
		name, writer->process, writer->thread);
}

static void begin_event(struct writer *writer, unsigned slot, const char *category, char type,
			int64_t time)
{
	fputs(",\n", writer->out);
	mori_trace_print_event(writer->out, name_of(writer, slot), category, type, writer->process,
			       writer->thread, time);
	writer->totals.events += type == 'X' ? 2 : 1;
}

static void name_track(struct writer *writer, uint32_t track, const char *owner)
{
	writer->thread++;
	begin_metadata(writer, "thread_name");
	if (!owner)
		fprintf(writer->out, "\"name\":\"host thread %u\"}}", track);
	else if (track >= MORI_TRACE_PEER_TRACK)
		fprintf(writer->out, "\"name\":\"%s waits for rank %u\"}}", owner,
			track - MORI_TRACE_PEER_TRACK);
	else
		fprintf(writer->out, "\"name\":\"%s wave %u\"}}", owner, track);
}

/* @owner names the kernels' handle, and is NULL for the host. */
static void write_marks(struct writer *writer, struct mori_trace_mark *marks, size_t count,
			const char *owner)
{
	writer->totals.unpaired += mori_trace_pair(marks, count);
	for (const struct mori_trace_mark *mark = marks; mark < marks + count; mark++) {
		bool wait = owner && mark->track >= MORI_TRACE_PEER_TRACK;
		const char *category = wait ? "wait" : owner ? "gpu_kernel" : "host";

		if (mark == marks || mark->track != mark[-1].track)
			name_track(writer, mark->track, owner);
		if (!mark->paired || mark->kind == MORI_MARK_END)
			continue;
		begin_event(writer, mark->slot, category, mark->kind == MORI_MARK_BEGIN ? 'X' : 'i',
			    mark->time);
		if (mark->kind == MORI_MARK_BEGIN)
			mori_trace_print_usec(writer->out, "dur",
					      MAX(marks[mark->end].time, 0) - MAX(mark->time, 0));
		if (wait)
			fprintf(writer->out, ",\"args\":{\"peer\":%u}",
				mark->track - MORI_TRACE_PEER_TRACK);
		fputc('}', writer->out);
	}
}

static void write_ring(struct writer *writer, const struct mori_trace_event *ring, uint64_t count,
		       struct mori_trace_mark *marks, const char *owner)
{
	const struct mori_clock_reading *first = &writer->trace->first_reading;
	uint64_t room = writer->trace->config.wave_events, kept = MIN(count, room), used = 0;

	writer->totals.overwritten += count - kept;
	for (uint64_t i = count - kept; i < count; i++) {
		const struct mori_trace_event *event = &ring[i % room];

		if (!event->time)
			continue;
		marks[used] = mori_trace_mark_of(event);
		marks[used].time = first->host - writer->origin +
				   llround((int64_t)(event->time - first->device) * writer->tick);
		marks[used++].order = i;
	}
	write_marks(writer, marks, used, owner);
}

static int write_source(struct writer *writer, const struct mori_trace_source *source,
			const char *owner)
{
	struct mori_gpu *gpu = writer->trace->shmem->gpu;
	size_t rings = source->header.waves + writer->trace->ranks, room = source->header.room;
	struct mori_trace_mark *marks = calloc(room, sizeof(*marks));
	struct mori_trace_event *ring = calloc(room, sizeof(*ring));
	uint64_t *counts = calloc(rings, sizeof(*counts));
	struct mori_trace_buffer header = { 0 };
	int err = marks && ring && counts ? 0 : mori_log_errno(ENOMEM, "read the kernels' events");

	if (!err)
		err = mori_gpu_copy(gpu, &header, source->buffer, sizeof(header));
	if (!err)
		err = mori_gpu_copy(gpu, counts, source->header.counts, rings * sizeof(*counts));
	if (header.waves_wanted)
		writer->waves_left_out =
			MAX(writer->waves_left_out, header.waves_wanted - header.waves);
	/* The peers' rings come last, and are shown first. */
	for (size_t turn = 0; turn < rings && !err; turn++) {
		size_t i = (turn + source->header.waves) % rings;

		if (!counts[i])
			continue;
		err = mori_gpu_copy(gpu, ring, source->header.events + i * room,
				    MIN(counts[i], room) * sizeof(*ring));
		if (!err)
			write_ring(writer, ring, counts[i], marks, owner);
	}
	free(counts);
	free(ring);
	free(marks);
	return err;
}

static int write_kernels(struct writer *writer)
{
	struct mori_trace *trace = writer->trace;
	const struct mori_clock_reading *first = &trace->first_reading;
	struct mori_clock_reading last;
	int number = 0, err = mori_timer_read(&trace->timer, &last);
	char owner[32];

	writer->tick = 1e9 / mori_gpu_info(trace->shmem->gpu)->clock_hz;
	if (!err && last.host - first->host > MIN_BASELINE && last.device > first->device)
		writer->tick = (double)(last.host - first->host) / (last.device - first->device);
	for (const struct mori_trace_source *source = trace->shmem->trace_sources; source && !err;
	     source = source->next, number++) {
		snprintf(owner, sizeof(owner),
			 number > 1 ? "ep %d"
			 : number   ? "ep"
				    : "shmem",
			 number);
		if (source->buffer)
			err = write_source(writer, source, owner);
	}
	return err;
}

/* Spans that may overlap are asynchronous events, which a viewer lays out on separate rows. */
static void write_span(struct writer *writer, const struct mori_trace_note *note, size_t id)
{
	bool is_io = note->slot == MORI_TRACE_IO_WRITE || note->slot == MORI_TRACE_IO_READ;

	for (int end = 0; end < 2; end++) {
		begin_event(writer, note->slot, is_io ? "io" : "proxy", end ? 'e' : 'b',
			    note->time + end * note->duration - writer->origin);
		fprintf(writer->out, ",\"id2\":{\"local\":\"%#zx\"}", id + 1);
		if (!end)
			fprintf(writer->out, ",\"args\":{\"%s\":%" PRIu64,
				is_io ? "bytes" : "amount", note->amount);
		if (!end && note->peer >= 0)
			fprintf(writer->out, ",\"peer\":%d", note->peer);
		fputs(end ? "}" : "}}", writer->out);
	}
}

static int write_notes(struct writer *writer)
{
	struct mori_trace *trace = writer->trace;
	size_t room = trace->config.host_events, kept = 0, used = 0;
	struct mori_trace_note *notes = calloc(room, sizeof(*notes));
	struct mori_trace_mark *marks = calloc(room, sizeof(*marks));
	int err = notes && marks ? 0 : mori_log_errno(ENOMEM, "read the host's events");

	pthread_mutex_lock(&trace->lock);
	kept = err ? 0 : MIN(trace->note_count, room);
	writer->totals.overwritten += trace->note_count - kept;
	for (size_t i = 0; i < kept; i++)
		notes[i] = trace->notes[(trace->note_count - kept + i) % room];
	pthread_mutex_unlock(&trace->lock);
	for (size_t i = 0; i < kept; i++) {
		if (notes[i].duration >= 0)
			write_span(writer, &notes[i], i);
		else
			marks[used++] = (struct mori_trace_mark){ notes[i].time - writer->origin, i,
								  .track = notes[i].thread,
								  .slot = notes[i].slot,
								  .kind = notes[i].mark };
	}
	if (used)
		write_marks(writer, marks, used, NULL);
	free(marks);
	free(notes);
	return err;
}

/* The NIC that the rank uses or, on one node, the one that it would use. */
static void find_nic(const struct mori_shmem *shmem, char name[MORI_NIC_NAME_SIZE])
{
	const struct mori_topo_config config = { "", mori_env_text("MORI_RDMA_DEVICES") };
	const char *pci = mori_gpu_info(shmem->gpu)->pci;
	const struct mori_nic *nic;
	struct mori_topo topo;

	snprintf(name, MORI_NIC_NAME_SIZE, "%s", shmem->nic);
	if (*name || !*pci || mori_topo_read(&config, &topo))
		return;
	nic = mori_topo_nic_of_pci(&topo, pci);
	snprintf(name, MORI_NIC_NAME_SIZE, "%s", nic ? nic->name : "");
	mori_topo_free(&topo);
}

static void write_identity(const struct writer *writer, int64_t error)
{
	const struct mori_trace *trace = writer->trace;
	char node[HOST_NAME_MAX + 1] = "", gpu[160] = "", nic[MORI_NIC_NAME_SIZE] = "", title[128];
	const char *const keys[] = { "node", "gpu", "nic" }, *values[] = { node, gpu, nic };

	gethostname(node, sizeof(node) - 1);
	if (trace->shmem) {
		const struct mori_gpu_info *info = mori_gpu_info(trace->shmem->gpu);

		if (info->kind != MORI_DEVICE_CPU)
			snprintf(gpu, sizeof(gpu), "%d (%s, %s)", info->index, info->name,
				 info->pci);
		find_nic(trace->shmem, nic);
	}
	snprintf(title, sizeof(title), "rank %d on %s", trace->rank, node);
	begin_metadata(writer, "process_name");
	fputs("\"name\":", writer->out);
	mori_trace_print_text(writer->out, title);
	fputs("}}", writer->out);
	begin_metadata(writer, "process_sort_index");
	fprintf(writer->out, "\"sort_index\":%d}}", trace->rank);
	begin_metadata(writer, "mori_rank");
	fprintf(writer->out, "\"schema\":1,\"rank\":%d,\"ranks\":%d", trace->rank, trace->ranks);
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
		fprintf(writer->out, ",\"%s\":", keys[i]);
		mori_trace_print_text(writer->out, values[i]);
	}
	mori_trace_print_usec(writer->out, "clock_error_usec", error);
	fprintf(writer->out,
		",\"unpaired\":%" PRIu64 ",\"overwritten\":%" PRIu64 ",\"waves_left_out\":%u}}",
		writer->totals.unpaired, writer->totals.overwritten, writer->waves_left_out);
}

int mori_trace_describe(struct mori_trace *trace, int64_t origin, int64_t error,
			struct mori_trace_part *part)
{
	struct writer writer = { trace, open_memstream(&part->text, &part->size),
				 FIRST_PROCESS + trace->rank, (trace->rank + 1) * RANK_THREADS,
				 origin };
	bool failed;
	int err;

	if (!writer.out)
		return mori_log_errno(ENOMEM, "describe the events");
	err = write_notes(&writer);
	if (!err && trace->timer.gpu)
		err = write_kernels(&writer);
	write_identity(&writer, error);
	failed = ferror(writer.out);
	failed |= fclose(writer.out) != 0;
	part->totals = writer.totals;
	return !err && failed ? mori_log_errno(ENOMEM, "describe the events") : err;
}

int64_t mori_trace_earliest(struct mori_trace *trace)
{
	int64_t earliest = trace->timer.gpu ? trace->first_reading.host : mori_now();

	pthread_mutex_lock(&trace->lock);
	for (uint64_t i = 0; i < MIN(trace->note_count, (uint64_t)trace->config.host_events); i++)
		earliest = MIN(earliest, trace->notes[i].time);
	pthread_mutex_unlock(&trace->lock);
	return earliest;
}
