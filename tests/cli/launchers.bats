#!/usr/bin/env bats
# Jobs on one host stay apart, whatever started them.
# shellcheck disable=SC2016,SC2030,SC2031 # inner shells expand their scripts; each test has its own variables
load ../helpers

setup() {
	unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT "${!SLURM_@}" "${!OMPI_@}"
	rank=("$MORI" bench-ep --device cpu --max-tokens 4 --hidden-dim 96 --iters 1)
	cd "$BATS_TEST_TMPDIR" || return
	started=()
}

teardown() { kill -KILL "${started[@]}" 2>/dev/null || true; }

# usage: launch VARIABLE RANKS OPTION... -- as a launcher of its own, which starts those ranks
launch() {
	bash -c 'for r in $2; do env "$1=$r" "${@:3}" & pids+=($!); done
		for pid in "${pids[@]}"; do wait "$pid" || exit; done' launcher "$1" "$2" "${rank[@]}" "${@:3}"
}

# usage: stay_apart VARIABLE -- two jobs of two ranks, in each of which one never comes
stay_apart() {
	launch "$1" 1 --timeout 1 &>other 3>&- &
	started+=($!)
	run -2 launch "$1" 0 --timeout 1
	assert_contains "$output" 'rank 1 of 2 did not come'
	wait $! || true
	assert_contains "$(<other)" 'rank 0 '
	run -0 launch "$1" '0 1'
}

@test "two jobs of mpiexec stay apart" {
	PMI_SIZE=2 MPI_LOCALNRANKS=2 stay_apart PMI_RANK
}

@test "two jobs with mori's own variables stay apart" {
	MORI_WORLD_SIZE=2 MORI_LOCAL_WORLD_SIZE=2 stay_apart MORI_RANK
}

@test "a rank that is left over from the last torchrun does not join the next" {
	WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$(($(free_port) - 1)) \
		TORCHELASTIC_RUN_ID=none stay_apart RANK
}

@test "torchrun's launchers on two nodes meet, and a rank that is older than one of them does not" {
	export WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=$(($(free_port) - 1)) \
		TORCHELASTIC_RUN_ID=none
	launch RANK 1 --timeout 3 &>other 3>&- &
	started+=($!)
	sleep 0.5
	run -2 launch RANK 0 --timeout 3
	assert_contains "$output" 'but a rank of another job did'
	wait $! || true

	# Like torchrun's, these start their ranks once they have met.
	rank=(sh -c 'RANK=$NODE exec "$@"' rank "${rank[@]}")
	met='touch "$NODE"; until [[ -e 0 && -e 1 ]]; do sleep 0.01; done; "$@"; exit'
	NODE=1 bash -c "$met" launcher "${rank[@]}" &>other 3>&- &
	started+=($!)
	NODE=0 run -0 bash -c "$met" launcher "${rank[@]}"
	wait $!
}

@test "ranks that different processes start meet by MORI_JOB_ID, and are told so" {
	export MORI_WORLD_SIZE=2 MORI_LOCAL_WORLD_SIZE=2
	run -2 launch MORI_RANK 1 --timeout 0.2
	assert_contains "$output" 'need the same MORI_JOB_ID'
	export MORI_JOB_ID=$$
	launch MORI_RANK 1 3>&- &
	started+=($!)
	run -0 launch MORI_RANK 0
	wait $!
}

@test "a job on several nodes that nothing tells from others is refused" {
	MORI_WORLD_SIZE=2 MORI_LOCAL_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 run launch MORI_RANK 0
	assert_contains "$output" 'give every rank the same MORI_JOB_ID'
}

@test "a job listens only on its address, and starts although another program has its port" {
	export WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$(($(free_port) - 1))
	RANK=0 "${rank[@]}" 3>&- &
	started+=($!)
	for _ in {1..400}; do
		listening=$(ss -Hltn "sport = $((MASTER_PORT + 1))")
		[[ -z $listening ]] || break
		sleep 0.05
	done
	assert_contains "$listening" " 127.0.0.1:$((MASTER_PORT + 1)) "
	run -0 launch RANK '0 1'
}

@test "torchrun's ranks meet although their pod has a RANK of its own" {
	export WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$(($(free_port) - 1))
	rank=(env TORCHELASTIC_RUN_ID=none "${rank[@]}")
	RANK=0 run -0 launch RANK '0 1' --timeout 20
}

@test "a shell from srun --pty is alone, but the tasks of an srun that was typed in it are not" {
	export SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.1 SLURM_JOB_ID=$$ SLURM_PTY_PORT=1
	run -0 script -qec "${rank[*]@Q}" /dev/null </dev/null
	run -2 setsid -w "${rank[@]}" --timeout 0.2
	assert_contains "$output" 'rank 1 of 2 did not come'
}

@test "rank 0 of bench-io cannot name a file on another node" {
	export MORI_JOB_ID=no-files OMPI_COMM_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$((21000 + $$ % 5000))
	small=("$MORI" bench-io --backend tcp --mem-type cpu --iters 1 --transfer-batch-size 1)
	OMPI_COMM_WORLD_RANK=1 MORI_NODE_ID=other "${small[@]}" 3>&- &
	started+=($!)
	OMPI_COMM_WORLD_RANK=0 MORI_TRACE_FILE=job run -0 "${small[@]}"
	wait $!
	files=(job.io-*)
	((${#files[@]} == 1)) # the initiator's
}
