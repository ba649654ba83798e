# The Soft-RoCE lab, for bats files and benchmarks; docs/lab.md is its manual.
# NODE is node1, node2, ... and RAIL is 0, 1, ...: the device rxeRAIL on the netdev rRAIL.
# shellcheck shell=bash

LAB_SOURCE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)

# usage: lab_unavailable -- succeeds, and prints why, on a machine that cannot have the lab
lab_unavailable() {
	if ! command -v apt-get >/dev/null || ! grep -qsx ID=debian /etc/os-release; then
		echo "the lab takes its kernel from Debian, through apt"
	elif [[ $(uname -m) != x86_64 ]]; then
		echo "the lab runs this machine's programs in x86-64 guests"
	else
		return 1
	fi
}

# usage: lab_start NODES RAILS -- in setup_file, or once in a script
# Boots node1 to nodeNODES. They end with lab_stop, or with the calling script at the latest.
# Exports LAB_NODES, LAB_RAILS, LAB_DIR (nodeN.log there is a guest's console) and LAB_SHARE, a
# folder that the host and every guest read and write at the same path.
lab_start() {
	local why
	if why=$(lab_unavailable); then
		echo "lab: $why" >&2
		return 1
	fi
	if [[ $1 != [1-8] || $2 != [1-8] ]]; then
		echo "lab: nodes and rails must each be 1 to 8" >&2
		return 64
	fi
	read -r LAB_DIR < <("$LAB_SOURCE/boot" "$1" "$2" $$ </dev/null) || return
	export LAB_DIR LAB_NODES=$1 LAB_RAILS=$2 LAB_SHARE=$LAB_DIR/share
}

# usage: lab_stop -- in teardown_file; returns once the guests are gone
# The console of a guest that had ended by itself goes to stderr.
lab_stop() {
	local n deadline=$((SECONDS + 60))
	[[ -d ${LAB_DIR:-} ]] || return 0
	for ((n = 1; n <= LAB_NODES; n++)); do
		[[ -S $LAB_DIR/node$n ]] || tail -vn 100 "$LAB_DIR/node$n.log" >&2
	done
	kill "$(<"$LAB_DIR/pid")"
	while [[ -d $LAB_DIR ]]; do
		((SECONDS < deadline)) || return 1
		sleep 0.05
	done
}

# usage: on NODE COMMAND [ARGUMENT...]
# Runs COMMAND as root in the checkout's folder, with its exact arguments, stdin, stdout, stderr
# and status (128 + N after signal N). For a pipeline use `sh -c`; for variables, `env`.
# After LAB_TIMEOUT seconds (300) it is killed, with status 124. Calls may overlap, and no network
# fault affects them. In the background: `on node2 COMMAND 3>&- &`, as bats waits for fd 3.
# Ending `on` does not signal COMMAND: use `on NODE pkill -INT NAME`.
on() {
	local node=$1 word words=() status=0 record=/run/on.$BASHPID
	if [[ ! -S ${LAB_DIR:-}/$node ]]; then
		echo "on: no guest named '$node' is running" >&2
		return 255
	fi
	for word in "${LAB_SOURCE%/tests/lab}" "${@:2}"; do words+=("'${word//\'/\'\\\'\'}'"); done
	# The shell stays to report a signal as a status, and its own remark on that is dropped.
	lab_shell "$node" "${LAB_TIMEOUT:-300}" "echo \$\$ >$record; cd ${words[0]} || exit
		exec 3>&2 2>/dev/null; (exec 2>&3 3>&-; exec ${words[*]:1}); exit" || status=$?
	# While it runs, the command would hold the caller's stdout open.
	((status != 124)) ||
		lab_shell "$node" 60 "read group <$record && kill -KILL -\$group" </dev/null &>/dev/null || true
	return "$status"
}

# usage: lab_shell NODE SECONDS SCRIPT -- what `on` is built on
# The script goes in the environment, so that pgrep -f in the guest does not find its shell.
lab_shell() {
	# shellcheck disable=SC2016
	LAB_COMMAND="unset LAB_COMMAND SSH_CLIENT SSH_CONNECTION; $3" timeout --foreground "$2" \
		ssh -F none -T -S "$LAB_DIR/$1" -o ProxyCommand=false -o SendEnv=LAB_COMMAND \
		"$1" 'eval "$LAB_COMMAND"'
}

# usage: on_all COMMAND [ARGUMENT...] -- on every node at once, without stdin; fails if any does
on_all() {
	local n job jobs=() failed=0
	for ((n = 1; n <= LAB_NODES; n++)); do
		on "node$n" "$@" </dev/null &
		jobs+=($!)
	done
	for job in "${jobs[@]}"; do wait "$job" || failed=$?; done
	return "$failed"
}

# usage: as_tester NODE COMMAND [ARGUMENT...] -- like `on`, as the ordinary user "tester"
# It has sudo, its own key, and a ~/.ssh/config in which "peer" means node2.
as_tester() {
	on "$1" setpriv --reuid tester --regid tester --init-groups --reset-env "${@:2}"
}

# usage: lab_address NODE [RAIL] -- prints a rail's address, or else the management address
# After lab_routed, a rail of nodeN has 198.18.N.(10 + RAIL) instead.
lab_address() {
	if (($# > 1)); then
		echo "192.0.2.$((10 * ${1#node} + $2))"
	else
		echo "198.51.100.${1#node}"
	fi
}

# usage: lab_wait SECONDS COMMAND... -- repeats COMMAND on the host until it succeeds
lab_wait() {
	local deadline=$((SECONDS + $1))
	until "${@:2}"; do
		if ((SECONDS >= deadline)); then
			echo "lab_wait: still failing after $1 s: ${*:2}" >&2
			return 1
		fi
		sleep 0.2
	done
}

# shellcheck source=tests/lab/faults.bash
source "$LAB_SOURCE/faults.bash"
# shellcheck source=tests/lab/dcb.bash
source "$LAB_SOURCE/dcb.bash"
# shellcheck source=tests/lab/lldp.bash
source "$LAB_SOURCE/lldp.bash"
