#!/usr/bin/env bats
# The linter of layers, on a small tree with one fault at a time.
load ../helpers

# usage: write FILE LINE...
write() {
	mkdir -p "$(dirname "$1")"
	printf '%s\n' "${@:2}" >"$1"
}

lint() {
	local source
	for source in cli/rules/rule.c cli/helper.c runtime/base/base.c; do
		cc -O2 -fPIC -w -c $source -o "build/${source##*/}.o"
		jq -n --arg top "$PWD" --arg source $source \
			'{directory: $top, file: "\($top)/\($source)", command: "cc -o build/\($source | sub(".*/"; "")).o"}'
	done | jq -s . >build/compile_commands.json
	run "$TESTS/layers" .
}

setup() {
	cd "$BATS_TEST_TMPDIR" || return
	mkdir build
	for folder in cli bench vendors runtime runtime/include/mori kernels tests; do write $folder/own.h; done
	write cli/rules/rule.c 'int helper(void);' 'int rule(void) { return helper() + 1; }'
	write cli/helper.c '#include <stdio.h>' 'int helper(void) { return 1; }' 'void other(void) { puts("x"); }'
	write runtime/base/base.c 'const char *const names[] = { "a" };' '_Thread_local int error;'
}

@test "includes that point down pass, and so does I/O that no rule reaches" {
	write cli/a.h '#include "bench/own.h"' '#include "vendors/own.h"' '#include <pci/pci.h>'
	write bench/a.h '#include "runtime/own.h"' '#include <mori/own.h>' '#include <jansson.h>'
	write runtime/a.h '#include "kernels/own.h"'
	lint
	assert_status 0
}

@test "an include that points up or across fails, however it is written" {
	write bench/a.h '#include "vendors/own.h"' '#include "cli/own.h"'
	write vendors/a.h '#include <bench/own.h>'
	write runtime/a.h '#  include "../cli/own.h"' '#include <pci/pci.h>' '#include <jansson.h>'
	write runtime/include/mori/a.h '#include "runtime/own.h"'
	write kernels/a.h '#include <mori/own.h>'
	write cli/a.h '#include "tests/own.h"'
	lint
	assert_status 1
	diff <(cut -d ' ' -f 2,6 <<<"$output" | sort) <(sort <<-END
		bench vendors/own.h
		bench cli/own.h
		vendors bench/own.h
		runtime cli/own.h
		runtime pci/pci.h
		runtime jansson.h
		runtime/include runtime/own.h
		kernels runtime/include/mori/own.h
		cli tests/own.h
	END
	)
}

@test "a folder of cli includes only those below it" {
	write cli/model/own.h
	write cli/probe/own.h '#include "cli/model/own.h"'
	write cli/rules/own.h '#include "cli/probe/own.h"'
	lint
	assert_status 0
	write cli/model/a.h '#include "cli/rules/own.h"' '#include "cli/own.h"'
	write cli/extra/a.h
	lint
	assert_status 1
	assert_contains "$output" 'cli/model may not include cli/rules/own.h'
	assert_contains "$output" 'cli/model may not include cli/own.h'
	assert_contains "$output" 'cli/extra is no layer'
}

@test "a call that points up fails, even without an include" {
	write cli/helper.c 'int helper(void) { return 1; }' 'int mori_high(void) { return 2; }'
	write cli/rules/rule.c 'int mori_high(void);' 'int rule(void) { return mori_high() + 1; }'
	lint
	assert_status 1
	assert_contains "$output" "cli/rules may not call mori_high in cli/helper.c"
}

@test "a rule that does I/O fails, also through another file's static function" {
	write cli/helper.c '#include <stdio.h>' \
		'__attribute__((noinline)) static int peek(void) { return !fopen("/sys", "r"); }' \
		'int helper(void) { return peek() + 1; }'
	lint
	assert_status 1
	assert_contains "$output" "rule -> helper -> peek -> fopen"
}

@test "a runtime that prints, exits or keeps global state fails" {
	write runtime/base/base.c '#include <stdio.h>' '#include <stdlib.h>' 'static int count;' \
		'void quit(void) { printf("%d", count++); exit(1); }'
	lint
	assert_status 1
	assert_contains "$output" "printf"
	assert_contains "$output" "end the program: exit"
	assert_contains "$output" "no global state: count"
}

@test "a file that starts a process by itself fails, whichever call it uses" {
	for call in fork vfork execvp execl posix_spawn system popen; do
		write cli/helper.c 'int helper(void) { return 1; }' "int $call();" "int other(void) { return $call(0); }"
		lint
		assert_status 1
		assert_contains "$output" "cli/helper.c: start processes through common/subprocess.h, and not $call"
	done
}
