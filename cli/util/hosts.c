#include "cli/util/hosts.h"

#include <ctype.h>
#include <stdlib.h>

#include "cli/util/command.h"
#include "cli/util/input.h"
#include "runtime/base/hostlist.h"

#define DIGITS "0123456789"
#define MAX_DIGITS 9
#define MAX_NAME_LENGTH 320
/* Counting repeats too, so that ranges which only repeat each other still end. */
#define MAX_MENTIONS (64 * MORI_MAX_HOSTS)

const char *mori_host_name_problem(const char *destination)
{
	if (!*destination)
		return "it is empty";
	if (*destination == '-' || strstr(destination, "@-"))
		return "it starts with '-'";
	if (strlen(destination) > MAX_NAME_LENGTH)
		return "it is too long";
	/* ssh hands the name to a shell in ProxyCommand and Match exec. */
	if (destination[strspn(destination, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
					    "0123456789.-_@:%[]/+")])
		return "it has a character that no host name has";
	return NULL;
}

static void drop_decoration(const struct mori_hosts *hosts, char *name)
{
	char *colon = strrchr(name, ':'), *open = strchr(name, '['), *close = strchr(name, ']');

	if (hosts->with_ports || strstr(name, "://"))
		return;
	if (colon && (colon == strchr(name, ':') || colon - 1 == close) && colon[1] &&
	    !colon[1 + strspn(colon + 1, DIGITS)])
		*colon = '\0';
	/* ssh takes an IPv6 address bare. */
	if (open && close > open && !close[1]) {
		*close = '\0';
		memmove(open, open + 1, strlen(open));
	}
}

static char *add_name(struct mori_hosts *hosts, char *name)
{
	const char *problem;
	MORI_AUTO_FREE char *key = NULL;

	drop_decoration(hosts, name);
	problem = mori_host_name_problem(name);
	if (problem)
		return mori_format("'%.80s' cannot be a host: %s", name, problem);
	if (!hosts->seen)
		hosts->seen = json_object();
	key = mori_change_case(mori_format("%s", name), tolower);
	if (!json_object_get(hosts->seen, key)) {
		json_object_set_new(hosts->seen, key, json_true());
		hosts->names = mori_grow(hosts->names, hosts->count, sizeof(char *));
		hosts->names[hosts->count++] = mori_format("%s", name);
	}
	if (hosts->count > MORI_MAX_HOSTS || ++hosts->mentions > MAX_MENTIONS)
		return mori_format("there are more than %d hosts", MORI_MAX_HOSTS);
	return NULL;
}

struct addition {
	struct mori_hosts *hosts;
	char *problem;
};

static bool visit_name(void *context, char *name)
{
	struct addition *addition = context;

	addition->problem = add_name(addition->hosts, name);
	return !addition->problem;
}

char *mori_hosts_add(struct mori_hosts *hosts, const char *list)
{
	struct addition addition = { hosts };
	struct mori_hostlist_walk walk = { visit_name, &addition };

	mori_hostlist_expand(list, &walk);
	return *walk.error ? mori_format("%s", walk.error) : addition.problem;
}

/* What follows the hosts is for other programs: slots=8, or a bare count. */
static char *add_line(struct mori_hosts *hosts, char *line)
{
	char *equals, *word, *problem = NULL;

	line[strcspn(line, "#")] = '\0';
	line = mori_trim(line);
	equals = strchr(line, '=');
	while (equals && equals > line && isblank((unsigned char)equals[-1]))
		equals--;
	while (equals && equals > line && !isblank((unsigned char)equals[-1]))
		equals--;
	if (equals && equals > line)
		*equals = '\0';
	/* The heading of a group, as in an Ansible inventory. */
	if (*line == '[' && isalpha((unsigned char)line[1]) && !strchr(line, ':') &&
	    line[strlen(line) - 1] == ']')
		return NULL;
	for (bool first = true; !problem && (word = strsep(&line, " \t")); first = false)
		if (word[strspn(word, ",")] && (first || word[strspn(word, DIGITS)]))
			problem = mori_hosts_add(hosts, word);
	return problem;
}

char *mori_hosts_parse(struct mori_hosts *hosts, const char *bytes, size_t size)
{
	MORI_AUTO_FREE char *text = memcpy(mori_alloc(size + 1, 1), bytes, size);
	long mentions = hosts->mentions, number = 1;

	if (memchr(bytes, 0, size))
		return mori_format("it is not text");
	for (char *rest = text; rest; number++) {
		MORI_AUTO_FREE char *problem = add_line(hosts, strsep(&rest, "\n"));

		if (problem)
			return mori_format("line %ld: %s", number, problem);
	}
	return hosts->mentions > mentions ? NULL : mori_format("it names no host");
}

int mori_hosts_load(struct mori_hosts *hosts, const char *path)
{
	struct mori_input *input = mori_input_open(mori_input_stream(path), MORI_MAX_HOST_FILE);
	MORI_AUTO_TEXT struct mori_text text = { 0 };
	int status = MORI_EXIT_USAGE;
	MORI_AUTO_FREE char *problem = NULL;

	if (!mori_input_text(input, &text)) {
		mori_complain("cannot read %s: %s", path, input->problem);
		status = input->too_large ? MORI_EXIT_USAGE : MORI_EXIT_INCOMPLETE;
	} else if ((problem = mori_hosts_parse(hosts, mori_text_get(&text), text.length))) {
		mori_complain("%s: %s", path, problem);
	} else {
		status = MORI_EXIT_OK;
	}
	mori_input_close(input);
	return status;
}

void mori_hosts_free(struct mori_hosts *hosts)
{
	while (hosts->count)
		free(hosts->names[--hosts->count]);
	free(hosts->names);
	json_decref(hosts->seen);
	*hosts = (struct mori_hosts){ 0 };
}

struct numbered {
	const char *name;
	int stem, width; /* the lengths of the name before its last digits, and of those */
	long number;	 /* -1 if it cannot be in a range */
};

static struct numbered split_number(const json_t *names, size_t index)
{
	const char *name = mori_json_text(json_array_get(names, index), "", "");
	int length = (int)strlen(name), stem = length;

	while (stem && isdigit((unsigned char)name[stem - 1]))
		stem--;
	return (struct numbered){ name, stem, length - stem,
				  stem == length || length - stem > MAX_DIGITS || strchr(name, ':')
					  ? -1
					  : strtol(name + stem, NULL, 10) };
}

static bool share_stem(struct numbered a, struct numbered b)
{
	return a.number >= 0 && b.number >= 0 && a.stem == b.stem &&
	       !strncmp(a.name, b.name, a.stem);
}

static bool continues(struct numbered first, struct numbered last, struct numbered next)
{
	char expected[24];

	snprintf(expected, sizeof(expected), "%0*ld", first.width, last.number + 1);
	return share_stem(first, next) && !strcmp(next.name + next.stem, expected);
}

void mori_hosts_compress(json_t *names, struct mori_text *text)
{
	for (size_t i = 0; i < json_array_size(names);) {
		struct numbered head = split_number(names, i);
		char separator = '[';

		if (!share_stem(head, split_number(names, i + 1))) {
			mori_text_item(text, ",", "%s", head.name);
			i++;
			continue;
		}
		mori_text_item(text, ",", "%.*s", head.stem, head.name);
		for (; share_stem(head, split_number(names, i)); separator = ',') {
			struct numbered first = split_number(names, i++), last = first;

			while (continues(first, last, split_number(names, i)))
				last = split_number(names, i++);
			mori_text_add(text, "%c%s", separator, first.name + first.stem);
			if (last.name != first.name)
				mori_text_add(text, "-%s", last.name + last.stem);
		}
		mori_text_add(text, "]");
	}
}

void mori_group_add(json_t *groups, const char *key, const char *name)
{
	if (!json_object_get(groups, key))
		json_object_set_new_nocheck(groups, key, json_array());
	json_array_append_new(json_object_get(groups, key), mori_json_new_text(name));
}
