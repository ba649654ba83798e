# check on this machine: real probes over TCP on loopback, and every way of reaching a peer.
# shellcheck disable=SC2154,SC2030,SC2031 # bats sets stderr, and runs each test in a subshell
load ../helpers

# The machine that runs the tests may have faults of its own.
tcp() { run --separate-stderr "$MORI" check --transport tcp --only fabric,fleet --json "$@"; }

# An ssh that logs its arguments, runs $1 and then the remote command, on this machine.
fake_ssh() {
	mkdir -p "$BATS_TEST_TMPDIR"/{bin,remote}
	cat >"$BATS_TEST_TMPDIR/bin/ssh" <<-END
		#!/bin/bash
		printf '%s\n' "\$*" >>"$BATS_TEST_TMPDIR/ssh.log"
		export TMPDIR=$BATS_TEST_TMPDIR/remote SSH_CONNECTION='127.0.0.1 1 127.0.0.1 22'
		${1:-}
		exec sh -c "\${*: -1}"
	END
	chmod +x "$BATS_TEST_TMPDIR/bin/ssh"
	PATH=$BATS_TEST_TMPDIR/bin:$PATH
}

listen() {
	"$MORI" check --listen=127.0.0.1:0 --json --timeout 60 >"$BATS_TEST_TMPDIR/invitation" 3>&- &
	listener=$!
	for _ in {1..200}; do
		[[ -s $BATS_TEST_TMPDIR/invitation ]] && break
		sleep 0.1
	done
	address=$(jq -r .peer "$BATS_TEST_TMPDIR/invitation")
	token=$(jq -r '.command | split(" ")[3]' "$BATS_TEST_TMPDIR/invitation")
}

teardown() { [[ -z ${listener:-} ]] || kill "$listener" 2>/dev/null || true; }

@test "TCP to localhost passes, with figures and no speed verdict" {
	tcp localhost
	assert_status 0
	assert_json '[.schema, .verdict, .transport, .fabric]' '[1,"pass","tcp","full"]'
	assert_json '[.probes[] | [.kind, .memory, .ok, .gbps > 0, .usec > 0]]' \
		'[["bandwidth","host",true,true,false],["bandwidth","host",true,true,false],["latency","host",true,false,true]]'
	assert_finding fabric.bandwidth info lo --min-bw
	[[ -z $stderr ]]
}

@test "the text report has the steps, and ends with what was not checked and what to do" {
	run "$MORI" check --transport tcp --only fabric localhost
	assert_status 0
	[[ $output == *'Step 4'*'Step 5'*'lo <-> lo'*'Step 6'*'Verdict: PASS'*'Not checked'*'What to do'* ]]
	refute_contains "$output" $'\033'
}

@test "progress shows on a terminal, and is erased" {
	run python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' env TERM=xterm NO_COLOR=1 \
		"$MORI" check --transport tcp --only fabric localhost </dev/null
	assert_contains "$output" 'localhost: bandwidth, lo <-> lo'
	assert_contains "$output" $'\033[Kmori check:'
}

@test "--min-bw and --max-lat are applied" {
	tcp localhost --min-bw 100000 --max-lat 0.001
	assert_status 1
	assert_finding fabric.bandwidth fail lo 'below 1e+05 (--min-bw)'
	assert_finding fabric.latency fail lo 'above 0.001 (--max-lat)'
	tcp localhost --min-bw 0.001 --max-lat 1000000
	assert_status 0
	assert_finding fabric.bandwidth pass lo
	assert_finding fabric.latency pass lo
}

@test "without a peer, steps 5 and 6 are skipped and say so" {
	tcp
	assert_status 0
	assert_finding fabric.bandwidth skip '' 'no peer was named'
	assert_finding fabric.latency skip '' 'no peer was named'
}

@test "--passive sends nothing" {
	tcp localhost --passive
	assert_json .probes '[]'
	assert_finding fabric.reach skip '' --passive
}

@test "auto never falls back to TCP" {
	[[ -z $(ls /sys/class/infiniband 2>/dev/null) ]] || skip 'this machine has an RDMA device'
	run --separate-stderr "$MORI" check localhost --json
	assert_status 1
	assert_finding nic.fabric fail
	assert_json .probes '[]'
}

@test "an interface that does not exist fails" {
	tcp localhost --devices lo,nosuch0
	assert_status 1
	assert_finding fabric.open fail nosuch0 'no interface'
}

@test "a snapshot keeps the figures and gives the same findings" {
	tcp localhost --save "$BATS_TEST_TMPDIR/run.json"
	local live=$output
	tcp --from "$BATS_TEST_TMPDIR/run.json"
	[[ $output == "$live" ]]
	tcp --from "$BATS_TEST_TMPDIR/run.json" --min-bw 100000
	assert_status 1
}

@test "wrong usage exits 64 and names the cause" {
	while IFS='|' read -r arguments message; do
		read -ra words <<<"$arguments"
		run "$MORI" check "${words[@]}"
		assert_status 64
		assert_contains "$output" "$message"
	done <<-'END'
		--transport udp|auto
		--min-bw fast|--min-bw
		--timeout 0|--timeout
		--engine perftest --transport tcp|perftest
		--root / node2|no peer
		--listen node2|takes no peer
		--listen=127.0.0.1:70000|65535
		--remote-exec env|needs a peer
		-- -oProxyCommand=x|starts with '-'
		a;b|no host name has
	END
}

@test "a peer without mori gets a private copy over one connection, and it is removed" {
	fake_ssh 'echo Welcome; printf "no line end"; PATH=/usr/bin:/bin'
	! command -v /usr/bin/mori /usr/local/bin/mori || skip 'mori is installed here'
	tcp peer
	assert_status 0
	assert_json '[.probes[].ok] | unique' '[true]'
	[[ $(wc -l <"$BATS_TEST_TMPDIR/ssh.log") == 1 ]]
	[[ -z $(ls -A "$BATS_TEST_TMPDIR/remote") ]]
}

# usage: other_build PATH -- a copy of mori that differs in its build id alone
other_build() {
	local id
	id=$("$MORI" agent --protocol)
	[[ $id =~ ^[0-9a-f]{16}$ ]]
	LC_ALL=C sed "s/$id/0123456789abcdef/" "$MORI" >"$1"
	chmod +x "$1"
}

@test "a peer's mori is used only if it is this build" {
	fake_ssh
	cd "$BATS_TEST_TMPDIR"
	other_build other
	for installed in "$PWD/other" "$MORI"; do
		printf '#!/bin/sh\necho "$*" >>%s/calls\nexec %s "$@"\n' "$PWD" "$installed" >bin/mori
		chmod +x bin/mori
		tcp peer
		assert_finding fabric.reach pass
	done
	[[ $(<calls) == $'agent --protocol\nagent --protocol\nagent' ]]
}

@test "another build at its --listen is refused by check and the benchmarks" {
	other_build "$BATS_TEST_TMPDIR/other"
	for command in 'check --transport tcp' 'bench-io --mem-type cpu' 'bench-ep --device cpu'; do
		rm -f "$BATS_TEST_TMPDIR/invitation"
		MORI=$BATS_TEST_TMPDIR/other listen
		# shellcheck disable=SC2086 # it is several words
		run "$MORI" $command --token "$token" "$address"
		assert_status 2
		assert_contains "$output" 'another build (0123456789abcdef'
		wait "$listener"
	done
}

@test "under a launcher, the ranks of bench-ep refuse another build" {
	other_build "$BATS_TEST_TMPDIR/other"
	export MORI_JOB_ID=two-builds WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$((21000 + $$ % 5000))
	small=(bench-ep --device cpu --max-tokens 4 --hidden-dim 96 --iters 1)
	RANK=1 "$BATS_TEST_TMPDIR/other" "${small[@]}" &>/dev/null 3>&- &
	RANK=0 run "$MORI" "${small[@]}"
	assert_status 2
	assert_contains "$output" 'rank 1 runs another build'
	wait $! || true
}

@test "the build id follows every source of the binary, and not its folder" {
	cd "$BATS_TEST_TMPDIR"
	list=$(realpath "${MORI%/*}/bench/build_id.list")
	id_here() { cmake -DROOT="$PWD" -DLIST="$list" -DOUTPUT=id.c -P "$TESTS/../bench/build_id.cmake" && tail -1 id.c; }
	tar -C "$TESTS/.." -cT "$list" | tar -x
	assert_contains "$(id_here)" "$("$MORI" agent --protocol)"
	for source in cli/collect/nics.c bench/build_id.h common/subprocess.c runtime/include/mori/io.h; do
		before=$(id_here)
		echo >>$source
		[[ $(id_here) != "$before" ]]
	done
}

@test "hosts that ssh cannot reach keep no descriptors" {
	mkdir "$BATS_TEST_TMPDIR/bin"
	ln -s /bin/false "$BATS_TEST_TMPDIR/bin/ssh"
	PATH=$BATS_TEST_TMPDIR/bin:$PATH run --separate-stderr prlimit --nofile=200 \
		"$MORI" check --transport tcp --only fabric.peer --json 'node[1-300]'
	assert_json '[.findings[].message] | [length, unique]' '[300,["it was not reached: ssh ended without a word"]]'
}

@test "SSH_USER is the user of a peer that names none" {
	fake_ssh 'exit 255'
	SSH_USER=tester tcp one admin@two
	[[ $(grep -o -- '-- [^ ]*' "$BATS_TEST_TMPDIR/ssh.log" | sort) == $'-- admin@two\n-- tester@one' ]]
	SSH_USER='a b' tcp three
	assert_finding fabric.peer unknown '' 'correct SSH_USER'
	run ! grep three "$BATS_TEST_TMPDIR/ssh.log"
}

@test "--remote-exec goes before the remote command" {
	fake_ssh
	tcp peer --remote-exec 'env MORI_NODE_ID=boxed' --save "$BATS_TEST_TMPDIR/run.json"
	assert_status 0
	[[ $(jq -r '.nodes[1].id' "$BATS_TEST_TMPDIR/run.json") == boxed ]]
	tcp peer --remote-exec 'true'
	assert_status 2
}

@test "a peer that ssh cannot reach is exit 2, with ssh's words made safe" {
	fake_ssh 'printf "ssh: \033[31mNo route to host\n" >&2; exit 255'
	tcp peer
	assert_status 2
	assert_json .verdict unknown
	assert_json '.findings[] | select(.rule == "fabric.peer") | .node' peer
	assert_finding fabric.peer unknown '' 'ssh: ?[31mNo route to host'
}

@test "a peer that hangs is given up at the deadline, and its ssh is ended" {
	fake_ssh "echo \$\$ >$BATS_TEST_TMPDIR/pid; exec sleep 100"
	tcp peer --timeout 3
	assert_status 2
	assert_finding fabric.peer unknown '' 'deadline passed'
	run ! kill -0 "$(<"$BATS_TEST_TMPDIR/pid")"
}

@test "a peer that answers with garbage is lost, not believed" {
	fake_ssh "echo @mori protocol $("$MORI" agent --protocol)"'; echo "[not json"; exec cat >/dev/null'
	tcp peer
	assert_status 2
	assert_finding fabric.peer unknown '' 'no answer'
}

@test "--listen serves the token once, and gives others nothing" {
	listen
	exec {silent}<>"/dev/tcp/${address/://}" {wrong}<>"/dev/tcp/${address/://}"
	printf '%-256s\n' '{"do":"facts"}' >&"$wrong"
	[[ -z $(cat <&"$wrong") ]]
	tcp --token "${token%?}" "$address"
	assert_status 2
	assert_finding fabric.peer unknown '' 'refused the token'

	tcp --token "$token" "$address"
	assert_status 0
	assert_finding fabric.reach pass
	wait "$listener"
	[[ -z $(cat <&"$silent") ]]
	tcp --token "$token" "$address"
	assert_status 2
}

@test "MORI_TOKEN serves on both nodes" {
	export MORI_TOKEN=agreed-beforehand
	listen
	tcp "$address" --save "$BATS_TEST_TMPDIR/run.json"
	assert_status 0
	run ! grep -q "$MORI_TOKEN" "$BATS_TEST_TMPDIR/run.json"
}

@test "the token of --listen does not let its holder name a file there" {
	cd "$BATS_TEST_TMPDIR"
	listen
	MORI_TRACE_FILE=$PWD/job run "$MORI" bench-io --backend tcp --mem-type cpu --iters 1 \
		--transfer-batch-size 1 --token "$token" "$address"
	assert_status 0
	wait "$listener"
	files=(job.io-*)
	((${#files[@]} == 1)) # the initiator's
}

@test "ranks at a --listen run although only the coordinator has MORI_TRACE_FILE" {
	listen
	MORI_SHMEM_TRANSPORT=tcp MORI_TRACE_FILE=$BATS_TEST_TMPDIR/job run "$MORI" bench-ep --device cpu \
		--max-tokens 4 --hidden-dim 64 --iters 1 --timeout 20 --token "$token" "$address"
	assert_status 0
	wait "$listener"
}

@test "a rank of check that crashes is the coordinator's finding, and --listen ends with 0" {
	listen
	exec {agent}<>"/dev/tcp/${address/://}"
	{ printf %s "$token" && head -c $((257 - ${#token})) /dev/zero; } >&"$agent"
	# With no time at all, the rank is killed at once.
	echo '{"do":"run-workers","seconds_left":30,"workload":"selftest","first_rank":0,"count":1,"world_size":1,"timeout":0}' >&"$agent"
	output=$(sed '/^{}$/q' <&"$agent")
	exec {agent}>&-
	assert_contains "$output" '"signal":9'
	wait "$listener"
}

@test "--listen has a deadline" {
	run "$MORI" check --listen=127.0.0.1:0 --timeout 0.2
	assert_status 2
	assert_contains "$output" 'mori check --token '
}

@test "an agent starts nothing but a workload" {
	run "$MORI" agent <<<'{"do":"run-workers","seconds_left":5,"workload":"setup","first_rank":0,"count":1,"world_size":1}'
	assert_contains "$output" '"refused":"that is not a workload"'
}

@test "a report goes to a file that is mounted, as into a container" {
	unshare --mount true || skip 'mounting needs root'
	cd "$BATS_TEST_TMPDIR"
	touch outside inside
	# shellcheck disable=SC2016
	unshare --mount sh -ec 'mount --bind outside inside; "$0" "$@"' \
		"$MORI" check --transport tcp --only fabric --format line -o inside
	[[ $(<outside) == 'mori: pass' ]]
}

@test "a number or a file in a peer's place is wrong usage, and reaches no ssh" {
	fake_ssh 'exit 255'
	cd "$BATS_TEST_TMPDIR"
	touch hosts.txt
	tcp 8
	assert_status 64
	assert_contains "$stderr" "'8' is a number, and no peer"
	tcp hosts.txt
	assert_status 64
	assert_contains "$stderr" "--hosts"
	[[ ! -e ssh.log ]]
}

@test "a folder for the report that is missing is found before any peer is reached" {
	fake_ssh 'exit 255'
	for option in -o --save; do
		tcp peer $option "$BATS_TEST_TMPDIR/missing/file"
		assert_status 2
		assert_contains "$stderr" "missing/file: No such file"
	done
	[[ ! -e $BATS_TEST_TMPDIR/ssh.log ]]
}

@test "a peer that was not reached is under 'What to do', and rules skipped alike share a line" {
	fake_ssh 'echo refused >&2; exit 255'
	run --separate-stderr "$MORI" check --transport tcp --only fabric peer
	assert_status 2
	assert_contains "${output#*What to do}" "1. UNKNOWN peer: it was not reached: refused"
	assert_contains "${output#*What to do}" "fix  make 'ssh peer true' work"
	[[ $output =~ skipped\ 3\ rules\ +no\ peer\ was\ reached ]]
}

@test "the name after -o chooses the format, unless one is given" {
	cd "$BATS_TEST_TMPDIR"
	check=("$MORI" check --transport tcp --only fabric --passive)
	for name in report.{json,html,prom,txt}; do "${check[@]}" -o "$name"; done
	jq -en 'input.verdict' report.json
	grep -qi '<html' report.html
	grep -q '^mori_verdict' report.prom
	grep -q 'No fault was found in what could be judged' report.txt
	"${check[@]}" -o report.json --format text
	cmp report.json report.txt
}
