# A second node, at its --listen on loopback.
# shellcheck shell=bash disable=SC2016

# usage: with_peer [VARIABLE=VALUE...] -- its address is $PEER, and its pid $listener
with_peer() {
	PEER=127.0.0.1:$(free_port)
	export MORI_TOKEN=0123456789abcdef
	env "$@" "$MORI" check --listen="$PEER" --timeout 100 >"$BATS_TEST_TMPDIR/listening" 2>&1 3>&- &
	listener=$!
	timeout 20 sh -c 'until test -s "$0"; do sleep 0.02; done' "$BATS_TEST_TMPDIR/listening"
}
teardown() { [[ -z ${listener:-} ]] || kill "$listener" 2>/dev/null || true; }
