#!/usr/bin/env bats
# shellcheck disable=SC2154 # bats sets stderr
load ../helpers

@test "--version prints the name and a version" {
	run "$MORI" --version
	assert_status 0
	[[ $output =~ ^mori\ [0-9]+\.[0-9]+\.[0-9]+$ ]]
	[[ $("$MORI" version) == "$output" ]]
}

@test "an unknown command is wrong usage, and its name stays text" {
	run --separate-stderr "$MORI" $'chek\033[2J'
	assert_status 64
	assert_contains "$stderr" "'chek?[2J' is not a command"
}

@test "help with a command's name gives that command's help" {
	run -0 "$MORI" help setup
	assert_contains "$output" 'Usage: mori setup'
	run -64 "$MORI" help chek
}
