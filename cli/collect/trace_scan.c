/* Only the outer object and list are read here; jansson reads each value in them. */
#include "cli/collect/trace_scan.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/util/command.h"
#include "common/text.h"

#define LARGEST_VALUE ((size_t)1 << 20)
#define WINDOW (4 * LARGEST_VALUE)
#define LARGEST_FILE (UINT64_C(16) << 30)
#define TOO_LARGE "the file is larger than 16 GiB"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define TIMEOUT_SECONDS 30

struct scanner {
	const char *path;
	int fd;
	char *window;
	size_t at, end;
	uint64_t passed; /* bytes before the window */
	bool drained, failed;
	mori_event_visitor *visit;
	void *context;
};

static bool refuse(struct scanner *scanner, const char *why)
{
	if (!scanner->failed)
		mori_complain("%s: at byte %" PRIu64 ": %s", scanner->path,
			      scanner->passed + scanner->at, why);
	scanner->failed = true;
	return false;
}

/* Afterwards the window holds a largest value, or all that is left. */
static void refill(struct scanner *scanner)
{
	if (scanner->drained || scanner->end - scanner->at >= LARGEST_VALUE)
		return;
	memmove(scanner->window, scanner->window + scanner->at, scanner->end - scanner->at);
	scanner->passed += scanner->at;
	scanner->end -= scanner->at;
	scanner->at = 0;
	if (scanner->passed > LARGEST_FILE)
		refuse(scanner, TOO_LARGE);
	while (!scanner->drained && !scanner->failed && scanner->end < WINDOW) {
		ssize_t got = 0;

		if (poll(&(struct pollfd){ scanner->fd, POLLIN }, 1, TIMEOUT_SECONDS * 1000))
			got = read(scanner->fd, scanner->window + scanner->end,
				   WINDOW - scanner->end);
		else
			refuse(scanner, "nothing came for 30 s");
		if (got < 0 && errno != EINTR && errno != EAGAIN)
			refuse(scanner, strerror(errno));
		scanner->end += MAX(got, 0);
		scanner->drained = !got;
	}
}

/* The next byte that is not white space, or EOF. */
static int peek(struct scanner *scanner)
{
	for (;; scanner->at++) {
		unsigned char next;

		refill(scanner);
		if (scanner->failed || scanner->at == scanner->end)
			return EOF;
		next = scanner->window[scanner->at];
		if (next != ' ' && next != '\n' && next != '\r' && next != '\t')
			return next;
	}
}

static bool take(struct scanner *scanner, char wanted)
{
	bool found = peek(scanner) == wanted;

	scanner->at += found;
	return found;
}

static bool expect(struct scanner *scanner, char wanted, const char *otherwise)
{
	return take(scanner, wanted) ||
	       refuse(scanner, peek(scanner) == EOF ? "the file is cut short" : otherwise);
}

static json_t *take_value(struct scanner *scanner)
{
	json_error_t error;
	json_t *value;
	size_t size;

	peek(scanner);
	size = MIN(scanner->end - scanner->at, LARGEST_VALUE);
	value = json_loadb(scanner->window + scanner->at, size,
			   JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, &error);
	if (value)
		scanner->at += error.position;
	else if ((size_t)error.position < size)
		refuse(scanner, error.text);
	else
		refuse(scanner, size == LARGEST_VALUE ? "a value is larger than 1 MiB"
						      : "the file is cut short");
	return value;
}

static bool scan_events(struct scanner *scanner)
{
	if (!expect(scanner, '[', "traceEvents is not a list"))
		return false;
	if (take(scanner, ']'))
		return true;
	do {
		json_t *event = take_value(scanner);
		const char *wrong = json_is_object(event) ? scanner->visit(event, scanner->context)
							  : "an event is not an object";

		json_decref(event);
		if (wrong)
			return refuse(scanner, wrong);
	} while (take(scanner, ','));
	return expect(scanner, ']', "expected ',' or ']' after an event");
}

static bool scan_object(struct scanner *scanner)
{
	bool found = false;

	if (!take(scanner, '{'))
		return refuse(scanner, "this is no trace: expected Trace Event JSON");
	while (!scanner->failed && peek(scanner) == '"') {
		json_t *key = take_value(scanner);
		bool events = mori_same(json_string_value(key), "traceEvents");

		json_decref(key);
		if (!expect(scanner, ':', "expected ':' after a key"))
			return false;
		if (events)
			found = scan_events(scanner);
		else
			json_decref(take_value(scanner));
		if (!take(scanner, ','))
			break;
	}
	return expect(scanner, '}', "expected a key, ',' or '}'") &&
	       (found || refuse(scanner, "this is no trace: it has no traceEvents"));
}

bool mori_trace_scan(const char *path, mori_event_visitor *visit, void *context)
{
	struct scanner scanner = { path, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY),
				   .visit = visit, .context = context };
	struct stat status;

	if (scanner.fd < 0) {
		mori_complain("%s: %s", path, strerror(errno));
		return false;
	}
	if (!fstat(scanner.fd, &status) && (uint64_t)status.st_size > LARGEST_FILE)
		refuse(&scanner, TOO_LARGE);
	scanner.window = mori_alloc(WINDOW, 1);
	refill(&scanner);
	if (mori_starts_with(scanner.window, BYTE_ORDER_MARK))
		scanner.at = strlen(BYTE_ORDER_MARK);
	if ((peek(&scanner) == '[' ? scan_events(&scanner) : scan_object(&scanner)) &&
	    peek(&scanner) != EOF)
		refuse(&scanner, "something follows the trace");
	free(scanner.window);
	close(scanner.fd);
	return !scanner.failed;
}
