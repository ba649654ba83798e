#!/usr/bin/env bats
# A full disk or a closed pipe, on every output.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; scripts for other shells are quoted
load ../helpers
load ../nodes/nodes

setup_file() {
	describe ionic
	"$MORI" diagnose --root "$NODE" --save "$BATS_FILE_TMPDIR/node.json" >/dev/null
}

setup() {
	unset RANK WORLD_SIZE "${!SLURM_@}" "${!OMPI_@}" "${!MORI_TRACE_@}"
	cd "$BATS_TEST_TMPDIR" || return
	cp "$BATS_FILE_TMPDIR/node.json" .
	cp "$TESTS/fuzz/seeds/trace/two-ranks" .
	ln -s "$NODE" node
	small='--device cpu --world-size 2 --max-tokens 4 --hidden-dim 96 --iters 10'
	writers=('check --from node.json -o' 'check --from node.json --format html -o'
		'diagnose --from node.json --save' 'diagnose --rules -o' "trace $small -o")
}

# usage: to_closed_pipe COMMAND... -- the reader has gone before the command starts
to_closed_pipe() {
	python3 -c 'import os, signal, sys
reader, writer = os.pipe()
os.close(reader)
os.dup2(writer, 1)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])' "$@"
}
to_full_disk() { "$@" >/dev/full; }
to_nothing() { "$@" >&-; }

# usage: on_tiny_disk SCRIPT -- runs it where the folder disk holds 8 KiB
on_tiny_disk() {
	mkdir -p disk
	unshare -rm mount -t tmpfs none disk 2>/dev/null || skip 'needs user namespaces'
	run --separate-stderr unshare -rm bash -c "mount -t tmpfs -o size=8k none disk && $1"
}

@test "every command fails when its standard output is full, closed or has no reader" {
	while read -ra words; do
		run "$MORI" "${words[@]}"
		assert_status 0
		for way in to_full_disk to_closed_pipe to_nothing; do
			echo "$way ${words[*]}"
			run --separate-stderr $way "$MORI" "${words[@]}"
			assert_status 2
			assert_contains "$stderr" "cannot write to standard output: "
			[[ $stderr =~ No\ space|Broken\ pipe|Bad\ file|full\ or\ closed ]]
		done
	done <<-END
		--help
		--version
		check --help
		check --from node.json
		check --from node.json --json
		diagnose --from node.json --format prometheus
		diagnose --rules
		setup --root node --devices ionic_0 --dry-run --json
		setup --root node --path
		bench-ep $small
		bench-io --mem-type cpu --iters 1 --json
		trace --summary two-ranks
	END
}

@test "--listen does not wait for a caller whose token could not be printed" {
	run --separate-stderr to_full_disk timeout 100 "$MORI" check --listen=127.0.0.1:0
	assert_status 2
	assert_contains "$stderr" "cannot write to standard output"
}

@test "a file on a full device is an error" {
	for writer in "${writers[@]}"; do
		read -ra words <<<"$writer"
		run --separate-stderr "$MORI" "${words[@]}" /dev/full
		assert_status 2
		assert_contains "$stderr" "/dev/full: No space left"
	done
}

@test "past ulimit -f, a report or a snapshot leaves the old file and nothing else" {
	mkdir out
	echo old >out/file
	for writer in "${writers[@]::4}"; do
		run --separate-stderr bash -c "ulimit -f 1; \"\$MORI\" $writer out/file"
		assert_status 2
		assert_contains "$stderr" "out/file: File too large"
		[[ $(cat out/*) == old ]]
	done
}

@test "on a full disk the old file stays, also behind a link or mounted by itself" {
	touch mounted
	ln -s disk/file link
	for writer in "${writers[@]:2:1}" "${writers[@]:4}"; do
		for path in disk/file link mounted; do
			on_tiny_disk "echo old >disk/file && mount --bind disk/file mounted &&
				{ \"\$MORI\" $writer $path >/dev/null; echo \$? \$(cat disk/*); }"
			[[ $output == '2 old' ]]
			assert_contains "$stderr" "write $path: "
		done
	done
}

@test "a link stays a link, and a file that is mounted by itself is written in place" {
	ln -s file link
	echo old >file
	# shellcheck disable=SC2086 # it is several words
	"$MORI" trace $small -o link
	[[ -L link ]]
	"$MORI" trace --summary file
	on_tiny_disk 'head -c 8000 /dev/zero >disk/file && mount --bind disk/file file &&
		"$MORI" check --from node.json --format line -o file && cat disk/file'
	[[ $output == "$("$MORI" check --from node.json --format line)" ]]
}

@test "setup changes nothing when its journal cannot be written" {
	describe ionic unconfigured
	before=$(tool_state)
	mkdir -p "$NODE/var/lib/mori"
	on_tiny_disk 'head -c 8192 /dev/zero >disk/filler && mount --bind disk "$NODE/var/lib/mori" &&
		"$MORI" setup --root "$NODE" --devices ionic_0'
	assert_status 1
	assert_contains "$stderr" "pending.json: No space left"
	assert_contains "$stderr" "nothing was changed"
	[[ $(tool_state) == "$before" ]]
}
