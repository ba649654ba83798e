# A cluster of network namespaces on this machine: node1, node2, ... on one bridge, with no way out.
# shellcheck shell=bash

FLEET_SOURCE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)

fleet_unavailable() {
	unshare --net --uts --mount --pid --fork true 2>/dev/null && return 1
	echo "making namespaces needs root"
}

# usage: fleet_hold NAME -- a process that keeps NAME's namespaces until this script ends
fleet_hold() {
	local deadline=$((SECONDS + 60))
	# shellcheck disable=SC2016
	unshare --net --uts --mount sh -ec 'hostname "$1"; mount --bind "$2/hosts" /etc/hosts
		ip link set lo up; echo $$ >"$2/$1.new"; mv "$2/$1.new" "$2/$1.pid"
		exec tail --pid "$3" -f /dev/null' sh "$1" "$FLEET_DIR" $$ </dev/null &>/dev/null 3>&- &
	disown
	until [[ -e $FLEET_DIR/$1.pid ]]; do
		((SECONDS < deadline)) || return 1
		sleep 0.01
	done
}

# usage: fleet_start NODES -- also puts a stand-in for ssh, and mori, first on the PATH
fleet_start() {
	local n
	FLEET_DIR=$(mktemp -d)
	mkdir "$FLEET_DIR/bin"
	ln -s "$MORI" "$FLEET_SOURCE/ssh" "$FLEET_DIR/bin"
	export FLEET_DIR PATH=$FLEET_DIR/bin:$PATH
	echo '127.0.0.1 localhost' >"$FLEET_DIR/hosts"
	for ((n = 1; n <= $1; n++)); do echo "198.51.100.$n node$n"; done >>"$FLEET_DIR/hosts"
	fleet_hold switch
	inside switch ip link add bridge up type bridge
	for ((n = 1; n <= $1; n++)); do
		fleet_hold "node$n"
		inside switch ip link add "p$n" up master bridge type veth peer eth0 netns "$(<"$FLEET_DIR/node$n.pid")"
		inside "node$n" sh -ec "ip address add 198.51.100.$n/24 dev eth0; ip link set eth0 up"
	done
}

fleet_stop() {
	[[ -d ${FLEET_DIR:-} ]] || return 0
	local pid
	cat "$FLEET_DIR"/*.pid | xargs kill 2>/dev/null || true
	# Daemons write their state as they end.
	while read -r pid; do
		timeout 10 tail --pid "$pid" --sleep-interval 0.05 -f /dev/null || true
	done < <(cat "$FLEET_DIR"/*.pid)
	rm -rf "$FLEET_DIR"
}

# usage: inside NODE COMMAND...
inside() { nsenter --net --uts --mount --target "$(<"$FLEET_DIR/$1.pid")" --wd="$PWD" "${@:2}"; }

# usage: fleet_fault NODE dead|hung -- ssh to it fails, or its agent stops after its banner
fleet_fault() { echo "$2" >"$FLEET_DIR/$1.fault"; }
