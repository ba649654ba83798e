#!/usr/bin/env bats
# Files as people save them, inputs past the limits of docs/limits.md, and odd host names.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; scripts for other shells are quoted
load ../helpers
load ../nodes/nodes

setup_file() {
	describe ionic
	"$MORI" diagnose --root "$NODE" --save "$BATS_FILE_TMPDIR/node.json" >/dev/null
}

# The ssh here writes down its arguments, and reaches nobody.
setup() {
	cd "$BATS_TEST_TMPDIR" || return
	cp "$BATS_FILE_TMPDIR/node.json" .
	mkdir bin
	printf '#!/bin/sh\nprintf "<%%s>" "$@" >>"%s/ssh.log"\nexit 255\n' "$PWD" >bin/ssh
	chmod +x bin/ssh
	PATH=$PWD/bin:$PATH
}

# usage: same_in_every_form FILE COMMAND... -- the command reads the file "saved"
same_in_every_form() {
	local expected
	cp "$1" saved
	expected=$("${@:2}" || echo "status $?")
	for form in 'utf-8-sig \n' 'utf-8 \r\n' 'utf-8 \r' 'utf-16 \r\n' 'utf-16-le \r\n' 'utf-16-be \n'; do
		echo "$form"
		python3 -c 'import sys
encoding, end = sys.argv[2].split()
with open("saved", "w", encoding=encoding, newline=end.encode().decode("unicode_escape")) as out:
    out.write(open(sys.argv[1], encoding="utf-8").read())' "$1" "$form"
		diff <(echo "$expected") <("${@:2}" || echo "status $?")
	done
	output=$expected
}

# usage: refused STATUS MESSAGE ARGUMENT... -- within 256 MiB; the time only stops a hang
refused() {
	run --separate-stderr bash -c 'ulimit -v 262144 && exec timeout 120 "$MORI" "$@"' - "${@:3}"
	assert_status "$1"
	assert_contains "$stderr" "$2"
}

@test "a profile is the same with a byte order mark, any line ends, or in UTF-16" {
	printf '# größe\nEXPECT_NICS=9\nEXPECT_GPUS=9\n' >profile
	same_in_every_form profile "$MORI" check --from node.json --config saved
	assert_contains "$output" "status 1"
}

@test "so is a host file" {
	printf 'node1 slots=8\n# größe\nnode[2-3]\n' >hosts
	unreached() {
		"$MORI" check --passive --hosts saved --only fabric.peer --json | jq -c '[.findings[].node]'
	}
	same_in_every_form hosts unreached
	[[ $output == '["node1","node2","node3"]' ]]
}

@test "so is a log, wherever its blocks end" {
	for n in {1..3000}; do
		echo "[ $n.0] amdgpu 0000:05:00.0: é€😀😀😀😀 [gfxhub0] retry page fault (src_id:0 ring:0)"
	done >log
	events() {
		"$MORI" diagnose --from node.json --log saved --save out.json >/dev/null
		jq -c '.nodes[0].log | [.lines, (.events[] | .count, .line)]' out.json
	}
	same_in_every_form log events
	assert_contains "$output" '[3000,3000,"amdgpu 0000:05:00.0: é€😀😀😀😀 ['
}

@test "so is a log that was pasted with no-break spaces" {
	echo "mlx5_core 0000:06:00.0: device's health compromised" | sed 's/ /\xc2\xa0/g' >log
	run "$MORI" diagnose --from node.json --log log --json
	assert_finding kernel.nic_firmware fail
}

@test "so is a snapshot" {
	jq '.nodes[0].name = "nœud😀"' node.json >named.json
	same_in_every_form named.json "$MORI" diagnose --from saved
	assert_contains "$output" "nœud😀"
}

@test "UTF-16 with a character across two blocks, or a lone surrogate, is read to its end" {
	python3 -c 'import sys
text = "x" * 32766 + "\U0001f600\n\ud800 \udc00\nKernel panic - not syncing: \U0001f600\n"
sys.stdout.buffer.write(text.encode("utf-16", "surrogatepass"))' >log
	run --separate-stderr "$MORI" diagnose --from node.json --log log --json --only kernel
	assert_finding kernel.log pass "" "read 3 lines"
	assert_finding kernel.host fail "" "not syncing: 😀"
}

@test "UTF-32 is refused, and not taken for a clean log" {
	python3 -c 'open("log", "w", encoding="utf-32").write("GPU reset begin!\n")'
	refused 2 "it is UTF-32; save it as UTF-8" diagnose --from node.json --log log
}

@test "a file past its limit is refused without being read" {
	truncate -s 17G huge
	refused 64 "larger than 64 KiB" check --from node.json --config huge
	refused 64 "larger than 16 MiB" check --hosts huge
	refused 2 "larger than 2 GiB" check --from huge
	refused 2 "larger than 2 GiB" check --from node.json --baseline huge
	refused 2 "larger than 16 GiB" diagnose --from node.json --log huge
	refused 2 "larger than 16 GiB" trace --summary huge
	mkdir -p "$NODE/var/lib/mori"
	mv huge "$NODE/var/lib/mori/journal.json"
	refused 2 "larger than 4 MiB" setup --root "$NODE" --undo
	rm "$NODE/var/lib/mori/journal.json"
}

@test "so is a stream without an end" {
	refused 64 "larger than 64 KiB" check --from node.json --config /dev/zero
	refused 64 "larger than 16 MiB" check --hosts /dev/zero
	refused 2 "is not a snapshot" check --from /dev/zero
	refused 2 "this is no trace" trace --summary /dev/zero
	refused 2 "out of memory" check --from <(echo '[' && yes '{},')
}

@test "so is nesting without an end" {
	yes '[' | head -n 1000000 >deep
	refused 2 "maximum parsing depth" check --from deep
	refused 2 "maximum parsing depth" trace --summary deep
}

@test "so are too many hosts, nodes, devices or entries" {
	refused 64 "more than 16384 hosts" check 'n[1-999999999][1-999999999]'
	refused 64 "too long" check "$(printf 'n%.0s' {1..321})"
	while IFS='|' read -r message filter; do
		jq -c "$filter" node.json >many.json
		refused 2 "has more than $message" check --from many.json
	done <<-END
		32768 nodes|.nodes = [range(32769) | {name: "n", nics: []}]
		2048 NICs in a node|.nodes[0].nics = [range(2049) | {}]
		128 GPUs in a node|.nodes[0].gpus = [range(129) | {}]
		65536 entries in one fact|.nodes[0].log.events = [range(65537)]
	END
}

@test "a tool that never stops printing leaves its facts unknown" {
	describe ionic
	rm "$NODE/tools/nicctl"
	printf '#!/bin/sh\nexec yes eth_bdf Classification Pause type ROCE device\n' >"$NODE/tools/nicctl"
	chmod +x "$NODE/tools/nicctl"
	refused 0 "" diagnose --root "$NODE" --only qos.pfc --json
	assert_finding qos.pfc unknown ionic_0 "nicctl printed more than 4 MiB"
}

@test "a peer whose line never ends is given up" {
	printf '#!/bin/sh\necho "@mori protocol %s"\nexec cat /dev/zero\n' "$("$MORI" agent --protocol)" >bin/ssh
	# Each thread would reserve an arena.
	MALLOC_ARENA_MAX=1 refused 2 "" check --passive --only fabric.peer --json node1
	assert_finding fabric.peer unknown "" "it sent something that is no answer"
}

@test "a host name that is an option, or means something to a shell, never reaches ssh" {
	for name in -oProxyCommand=touch+ran me@-E 'a;>ran' '$(>ran)' '`>ran`' 'a|b' "a'b" 'a&b' 'a\b' '*'; do
		echo "$name" >hosts
		refused 64 "cannot be a host" check -- "$name"
		refused 64 "cannot be a host" check --hosts hosts
		for command in 'bench-io --mem-type cpu' 'bench-ep --device cpu'; do
			read -ra words <<<"$command"
			run --separate-stderr "$MORI" "${words[@]}" -- "$name"
			[[ $status == 64 || $status == 2 ]]
			[[ $stderr =~ "starts with '-'"|"no host name has" ]]
		done
	done
	[[ ! -e ssh.log && ! -e ran ]]
}

@test "any other name is one argument of ssh, after its options" {
	run "$MORI" check --passive 'me+x@a-b_c.example'
	assert_contains "$(<ssh.log)" '<--><me+x@a-b_c.example><sh>'
}
