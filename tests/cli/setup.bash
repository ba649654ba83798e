# What the tests of mori setup share, on described machines.
# shellcheck shell=bash disable=SC2034

load ../vendors

# Each call of a stand-in starts Python, so most tests keep to two cards.
TWO=ionic_0,ionic_7

set_up() { run --separate-stderr "$MORI" setup --root "$NODE" "$@"; }
updates() { grep -c update "$NODE/tools/calls.log" || true; }
files() { (cd "$NODE" && find . -path ./tools -prune -o -type f ! -name lock ! -name profile -exec cksum {} + | sort); }
assert_state() { diff <(echo "$1") <(tool_state); }

wait_for_update() {
	for _ in {1..600}; do
		(($(updates) < $1)) || return 0
		sleep 0.1
	done
	return 1
}

# usage: boot -- runs the command of the installed unit
boot() {
	local words
	read -ra words < <(sed -n 's/^ExecStart=[^ ]* //p' "$NODE/etc/systemd/system/mori-setup.service")
	run --separate-stderr "$MORI" "${words[@]/#\/var/$NODE/var}" --root "$NODE"
}

# usage: wrap_tool NAME SCRIPT -- the shell runs SCRIPT in the tool's place; $real is the stand-in
wrap_tool() {
	if [[ ! -d $NODE/real ]]; then
		mkdir "$NODE/real"
		mv "$NODE/tools/$1" "$NODE/real"
		ln -s ../tools/{state.json,calls.log} "$NODE/real"
	fi
	put "tools/$1" '#!/bin/sh' "cd '$NODE'; real=real/$1" "$2"
	chmod +x "$NODE/tools/$1"
}

# usage: eventually COMMAND...
eventually() {
	for _ in {1..600}; do
		! "$@" || return 0
		sleep 0.05
	done
	return 1
}
