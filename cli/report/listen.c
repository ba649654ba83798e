#include "cli/report/listen.h"

#include "common/json.h"

void mori_print_listen_notice(const char *command, const char *token, const char *address,
			      bool json)
{
	MORI_AUTO_TEXT struct mori_text line = { 0 };

	mori_text_add(&line, "mori %s --token ", command);
	mori_text_quote(&line, token);
	mori_text_add(&line, " ");
	mori_text_quote(&line, address);
	if (json) {
		MORI_AUTO_JSON json_t *out =
			json_pack("{sisoso}", "schema", 1, "peer", mori_json_new_text(address),
				  "command", mori_json_new_text(line.data));

		json_dumpf(out, stdout, 0);
		putchar('\n');
	} else {
		printf("Waiting. On the other node, run:\n\n  %s\n\n",
		       mori_make_printable(line.data));
	}
}
