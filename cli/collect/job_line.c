#include "cli/collect/job_line.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>

#include "common/text.h"
#include "vendors/vendor.h"

#define MAX_ERRNO 133
/* A message's level, or an errno that comes first, stands this near before its wording. */
#define LEAD_IN ((size_t)64)
/* NVSHMEM's own code for an internal error, where it otherwise prints an errno. */
#define NVSHMEM_INTERNAL 7

enum field {
	NIC,
	NIC_PREFIX,
	PEER,
	HOST,
	GID,
	PEER_GID,
	SIZE,
	MESSAGE,
	LIBRARY, /* plus its row */
};

/* In the search for an errno, its text has the errno for a number. */
enum {
	ERRNO_NUMBER = MAX_ERRNO + 1,
	RETRIED,
};

struct mori_job_reader {
	struct mori_needles *errnos, *fields;
};

/* What stands before each field, or for a prefix, at its start. */
static const char *const leads[] = {
	[NIC] = " hca |dev=|on dev |local_nic: |for context |event on |/infiniband/|"
		"/infiniband_verbs/|device |Device |device '|device: |devices '|_device(|NET/IB : |"
		", through |mori: error: |found on |failed on |exceeded on |QP on ",
	[NIC_PREFIX] = "mlx4_|rocep", /* and each vendor's */
	[PEER] = "from peer |peer_nic: |remote=|onnect to |, dest_addr=|connect()|remote peer |"
		 "by peer | peer=|recv from |Read error |] connect |did not answer at |"
		 ": lost rank * on ",
	[HOST] = ", ip=|[pod/",
	[GID] = "localGid |local GID ",
	[PEER_GID] = "remoteGids|remoteGid |remote GID |dgid=",
	[SIZE] = " size:|length=|cannot register ",
	[MESSAGE] =
		"NCCL WARN |UCX  ERROR |UCX ERROR |UCX  WARN |UCX WARN |libibverbs: |mori: error: |mori: warn: ",
};

static const int errnos[] = {
	EPERM,	      ENOENT,	    EIO,	  EBADF,      EAGAIN,	     ENOMEM,
	EACCES,	      EFAULT,	    EBUSY,	  ENODEV,     EINVAL,	     ENOSPC,
	ENOSYS,	      ENODATA,	    EOPNOTSUPP,	  EREMOTEIO,  ENETUNREACH,   ETIMEDOUT,
	ECONNABORTED, ECONNREFUSED, EHOSTUNREACH, ECONNRESET, EADDRNOTAVAIL, EPROTONOSUPPORT,
};

struct reading {
	struct mori_job_line *event;
	const char *line, *errno_digits;
	bool nic_after_lead; /* which is surer than a prefix */
};

void mori_job_teach_fields(struct mori_needles *needles)
{
	for (size_t i = 0; i < ARRAY_SIZE(errnos); i++)
		mori_needles_learn(needles, strerror(errnos[i]));
	for (size_t i = 0; i < ARRAY_SIZE(leads); i++)
		mori_needles_learn(needles, leads[i]);
	mori_each_vendor(vendor)
		if (vendor->device_prefix)
			mori_needles_learn(needles, vendor->device_prefix);
}

struct mori_job_reader *mori_job_reader_new(void)
{
	struct mori_job_reader *reader = mori_alloc(1, sizeof(*reader));

	*reader = (struct mori_job_reader){ mori_needles_new(6), mori_needles_new(4) };
	for (size_t i = 0; i < ARRAY_SIZE(errnos); i++)
		mori_needles_add(reader->errnos, strerror(errnos[i]), errnos[i]);
	mori_needles_add(reader->errnos,
			 "errno:|errno=|errno |with error=|: err=|failed with |non-zero status: ",
			 ERRNO_NUMBER);
	mori_needles_add(
		reader->errnos,
		"NCCL INFO|willRetry=1|UCX  DEBUG|UCX  DIAG|UCX  TRACE|UCX  INFO|UCX  WARN|"
		"UCX DEBUG|UCX DIAG|UCX TRACE|UCX INFO|UCX WARN",
		RETRIED);
	for (size_t i = 0; i < ARRAY_SIZE(leads); i++)
		mori_needles_add(reader->fields, leads[i], i);
	mori_each_vendor(vendor)
		if (vendor->device_prefix)
			mori_needles_add(reader->fields, vendor->device_prefix, NIC_PREFIX);
	for (int i = 0; mori_job_libraries[i].name; i++)
		mori_needles_add(reader->fields, mori_job_libraries[i].marks, LIBRARY + i);
	return reader;
}

void mori_job_reader_free(struct mori_job_reader *reader)
{
	mori_needles_free(reader->errnos);
	mori_needles_free(reader->fields);
	free(reader);
}

static bool is_word_byte(char byte)
{
	return isalnum((unsigned char)byte) || byte == '_' || byte == '-';
}

/* The length of the word at @text, which may also have the bytes of @more. */
static size_t measure(const char *text, const char *more)
{
	size_t length = 0;

	while (length < MORI_JOB_NAME_SIZE - 1 &&
	       (is_word_byte(text[length]) ||
		(*more && text[length] && strchr(more, text[length]))))
		length++;
	return length;
}

static void copy(char *out, const char *text, size_t length)
{
	*(char *)mempcpy(out, text, length) = '\0';
}

/* RDMA devices have all kinds of names, but they start with a letter and end with a number. */
static bool read_nic(const char *text, size_t prefix, char *nic)
{
	size_t length = measure(text, "");

	while (length && !isdigit((unsigned char)text[length - 1]))
		length--;
	if (length <= MAX(prefix, 2) || !islower((unsigned char)*text) || text[length] == '_')
		return false;
	copy(nic, text, length);
	return true;
}

/* An address or a host's name, without the port. Mooncake adds "@" and the peer's NIC. */
static bool read_peer(const char *text, char *peer)
{
	size_t length = measure(text += strspn(text, " [("), ".:%@");
	char *colon, *at;

	copy(peer, text, length);
	colon = strchr(peer, ':');
	at = strchrnul(peer, '@');
	if (colon && colon < at && colon == strrchr(peer, ':'))
		memmove(colon, at, strlen(at) + 1);
	if (!mori_starts_with(peer, "0x") && (strpbrk(peer, "0123456789") || text[length] != ' '))
		return *peer;
	*peer = '\0';
	return false;
}

static bool read_gid(const char *text, char *gid)
{
	size_t length = measure(text, ".:");

	if (memchr(text, ':', length))
		copy(gid, text, length);
	return *gid;
}

/* Returns whether the field is still wanted. */
static bool read_field(struct reading *reading, int field, const char *start, const char *end)
{
	struct mori_job_line *event = reading->event;

	switch (field) {
	case NIC:
		if (!reading->nic_after_lead)
			reading->nic_after_lead = read_nic(end, 0, event->nic);
		return !reading->nic_after_lead;
	case NIC_PREFIX:
		if (!*event->nic && (start == reading->line || !is_word_byte(start[-1])))
			read_nic(start, end - start, event->nic);
		return !*event->nic;
	case PEER:
		return !*event->peer && !read_peer(end, event->peer);
	case HOST:
		copy(event->host, end, measure(end, ".:"));
		return false;
	case GID:
	case PEER_GID:
		return !read_gid(end, field == GID ? event->gid : event->peer_gid);
	case SIZE:
		event->size = MAX(strtol(end, NULL, 10), event->size);
		return false;
	case MESSAGE:
		if (start <= event->at)
			event->message = end + strspn(end, " ");
		return false;
	default:
		if (!event->library || &mori_job_libraries[field - LIBRARY] < event->library)
			event->library = &mori_job_libraries[field - LIBRARY];
		return false;
	}
}

static enum mori_needle_wish on_field(void *context, int field, const char *start, const char *end)
{
	return read_field(context, field, start, end) ? MORI_NEEDLE_AGAIN : MORI_NEEDLE_OTHERS;
}

/* An errno's text is surer than a number, and ends the search. */
static enum mori_needle_wish on_errno(void *context, int number, const char *start, const char *end)
{
	struct reading *reading = context;

	if (number == RETRIED) {
		reading->event->retried = true;
	} else if (number == ERRNO_NUMBER) {
		reading->errno_digits = isdigit((unsigned char)*end) ? end : reading->errno_digits;
	} else {
		/* What stands before the wording may be of another error. */
		if (start < reading->event->at)
			return MORI_NEEDLE_AGAIN;
		reading->event->code = number;
		return MORI_NEEDLE_STOP;
	}
	return MORI_NEEDLE_OTHERS;
}

static void read_errno(struct mori_needles *needles, const struct mori_haystack *line,
		       struct mori_job_line *event)
{
	size_t at = event->at - line->text;
	struct mori_haystack part = { line->text, line->length, at - MIN(at, LEAD_IN),
				      line->length };
	struct reading reading = { event, line->text };
	long code;

	mori_needles_search(needles, &part, on_errno, &reading);
	if (event->code != MORI_JOB_NO_CODE || !reading.errno_digits)
		return;
	code = strtol(reading.errno_digits, NULL, 10);
	if (code > 0 && code <= MAX_ERRNO && code != NVSHMEM_INTERNAL)
		event->code = (int)code;
}

static const char *skip_digits(const char *text)
{
	while (isdigit((unsigned char)*text))
		text++;
	return text;
}

/* NCCL's "host:pid:thread [gpu]", or UCX's "[host:pid :thread]". Times look much like them. */
static void read_host(const char *line, const char *until, char *host)
{
	for (const char *colon = line; (colon = memchr(colon, ':', until - colon)); colon++) {
		const char *start = colon, *at = skip_digits(colon + 1);
		bool has_alpha = false;

		if (at == colon + 1 || *(at += strspn(at, " ")) != ':')
			continue;
		at += 1 + measure(at + 1, "");
		while (start > line && colon - start < MORI_JOB_NAME_SIZE - 1 &&
		       (is_word_byte(start[-1]) || start[-1] == '.')) {
			start--;
			has_alpha |= isalpha((unsigned char)*start) && *start != 'T';
		}
		if (has_alpha &&
		    ((mori_starts_with(at, " [") && isdigit((unsigned char)at[2])) ||
		     ((*at == ']' || *at == ':') && start > line && start[-1] == '['))) {
			copy(host, start, colon - start);
			return;
		}
	}
}

static void read_call(struct mori_job_line *event)
{
	static const char *const families[] = { "ibv_", "mlx5dv_", "bnxt_re_dv_" };
	const char *call = event->wording->call;

	for (const char *at = event->at; !call && at < event->end; at++)
		for (size_t i = 0; i < ARRAY_SIZE(families); i++)
			if (*at == *families[i] && mori_starts_with(at, families[i]))
				call = at;
	if (call)
		copy(event->name, call, measure(call, ""));
}

/* From "Driver ionic does", "driver 'libionic-rdmav34.so'" or "driver '/usr/lib/libionic'". */
static void read_provider(struct mori_job_line *event)
{
	const char *text = event->at + strcspn(event->wording->text, "*|");
	size_t length;

	for (const char *at = text; *at && *at != '\'' && *at != ' '; at++)
		if (*at == '/')
			text = at + 1;
	text += mori_starts_with(text, "lib") ? strlen("lib") : 0;
	length = measure(text, "");
	copy(event->name, text, MIN(length, strcspn(text, "-")));
}

void mori_job_read_what(struct mori_job_reader *reader, const struct mori_haystack *line,
			struct mori_job_line *event)
{
	enum mori_job_detail detail = event->wording->detail;

	event->name[0] = '\0';
	event->retried = false;
	event->code = detail == MORI_JOB_CODE ? event->wording->code : MORI_JOB_NO_CODE;
	if (detail == MORI_JOB_NUMBER)
		event->code = (int)MIN(strtol(event->end, NULL, 10), UCHAR_MAX);
	if (detail == MORI_JOB_ERRNO || detail == MORI_JOB_CALL)
		read_errno(reader->errnos, line, event);
	if (detail == MORI_JOB_CALL)
		read_call(event);
	if (detail == MORI_JOB_NAME)
		read_provider(event);
}

void mori_job_read_where(struct mori_job_reader *reader, const struct mori_haystack *line,
			 struct mori_job_line *event)
{
	struct mori_haystack whole = { line->text, line->length, 0, line->length };

	event->host[0] = event->nic[0] = event->peer[0] = event->gid[0] = event->peer_gid[0] = '\0';
	event->library = NULL;
	event->size = 0;
	event->message = event->at;
	while (event->message > line->text && is_word_byte(event->message[-1]) &&
	       is_word_byte(*event->at) && event->at - event->message < MORI_JOB_NAME_SIZE)
		event->message--;
	mori_needles_search(reader->fields, &whole, on_field,
			    &(struct reading){ event, line->text });
	read_host(line->text, event->at, event->host);
}
