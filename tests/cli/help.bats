#!/usr/bin/env bats
# --help, the man pages, the completions and the docs' examples name the same options.
load ../helpers

TOP=$TESTS/..
OPTION='--[a-z][a-z0-9_-]*'

commands() { "$MORI" --help | sed -n '/^Commands:/,/^$/s/^  \([a-z-]*\) .*/\1/p'; }

# --usage is made from the parser's own table.
own_options() { "$MORI" "$1" --usage | grep -oE -- "$OPTION" | sort -u; }

options() {
	{
		own_options "$1"
		[[ $1 != trace ]] || own_options bench-ep
	} | sort -u
}

# A loop over no commands would prove nothing.
setup() { (($(commands | wc -l) >= 6)); }

@test "every command has --json, examples in its help, -h, and a line in mori(1)" {
	for command in $(commands); do
		run -0 "$MORI" "$command" --help
		assert_contains "$output" "Examples:"
		assert_contains "$output" "--json"
		diff <("$MORI" "$command" -h) - <<<"$output"
		assert_contains "$(<"$TOP/man/mori.1.scd")" "*mori-$command*(1)"
	done
}

@test "a man page describes its command's options, and no others" {
	for command in $(commands); do
		diff <(own_options "$command" | grep -vxE -- '--help|--usage') \
			<(sed -n '/^# OPTIONS/,/^# [^O]/p' "$TOP/man/mori-$command.1.scd" | tr -d "\\\\" |
				grep -oE -- "\*$OPTION\*" | tr -d "*" | sort -u)
	done
}

# usage: complete_in_SHELL COMMAND WORD -- with no COMMAND, WORD is the first
complete_in_bash() {
	# shellcheck disable=SC2016 # for the other shell
	bash -c 'source "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _mori "$1" "${@: -1}"
		printf "%s\n" "${COMPREPLY[@]}"' "$TOP/packaging/completion.bash" "$MORI" "$@" | sort -u
}

complete_in_zsh() {
	# shellcheck disable=SC2016
	zsh -fc 'words=("$@") CURRENT=$# PREFIX=$@[-1]; compset() false
		_describe() print -l -- ${${(P)2}%%:*}; source $0' "$TOP/packaging/completion.zsh" "$MORI" "$@" | sort -u
}

assert_completes() {
	diff <(commands | sort) <("$1" '' | grep -v '^--')
	for command in $(commands); do
		diff <(options "$command") <("$1" "$command" --)
	done
}

@test "bash completes every command and option" {
	assert_completes complete_in_bash
}

@test "zsh completes every command and option" {
	command -v zsh >/dev/null || skip "zsh is not installed"
	assert_completes complete_in_zsh
}

@test "the commands in the help, the man pages, the docs and the rules' advice use options that exist" {
	local text
	text=$(
		for command in $(commands); do "$MORI" "$command" --help; done
		# The page on moving quotes the original's commands too.
		find "$TOP"/{README.md,docs,man,cli/rules} -type f ! -name moving.md -exec cat {} +
	)
	for command in $(commands); do
		# A command line ends at a quote, a bracket, a shell's operator or the gap before a comment.
		used=$(grep -oE "mori $command( [^][ \`'\"()|;&#]+)+" <<<"$text" | grep -oE -- " $OPTION" | tr -d ' ' | sort -u)
		[[ $used ]]
		diff /dev/null <(comm -23 <(echo "$used") <(options "$command"))
	done
}
