# The product as it is installed, used from outside the checkout.
load ../helpers
load ../nodes/nodes

BUILD=$(cd "${MORI%/*}" && pwd)
KEPT=$BATS_TEST_DIRNAME/0.1

setup_file() {
	cmake --install "$BUILD" --prefix "$BATS_FILE_TMPDIR/first" >/dev/null
	# Everything is tested after a move, as from the tarball.
	mv "$BATS_FILE_TMPDIR"/{first,moved}
	export PREFIX=$BATS_FILE_TMPDIR/moved
	LIBRARIES=$(dirname "$(find "$PREFIX" -name libmori.a)")
	export LIBRARIES PKG_CONFIG_PATH=$LIBRARIES/pkgconfig
}

setup() { cd "$BATS_TEST_TMPDIR" || return; }

# usage: works_from ROOT
works_from() {
	run -0 "$1/bin/mori" check --transport tcp localhost --only fabric,runtime
	assert_contains "$output" 'Verdict: PASS'
	compgen -G "$1/share/man/man1/mori-check.1*"
	[[ -f $1/include/mori/ep.h && -f $1/share/zsh/site-functions/_mori && -f $1/share/mori/mori.conf.example ]]
	[[ -x $1/share/mori/slurm/prolog && -x $1/share/mori/slurm/health-check ]]
	[[ -f $1/share/mori/prometheus/alerts.yml && -f $1/share/mori/kubernetes/daemonset.yaml ]]
	# Nothing else, such as a link that would enable the timer.
	[[ $(ls "$1/lib/systemd/system") == $'mori-metrics.service\nmori-metrics.timer' ]]
}

exported() { nm -D --defined-only "$LIBRARIES/libmori.so" | awk '$2 != "A" { print $3 }'; }

# usage: declared INCLUDE_FOLDER
declared() {
	cat "$1"/mori/*.h | tr '\n' ' ' | grep -oE 'MORI_API [^(;]*mori_[a-z0-9_]+\(' |
		grep -oE 'mori_[a-z0-9_]+\($' | tr -d '(' | sort
}

pack() { cpack --config "$BUILD/CPackConfig.cmake" -B "$PWD" -G "$1" >/dev/null; }

@test "the installed binary checks a mesh" {
	works_from "$PREFIX"
}

@test "the shared library exports the public API and nothing else" {
	diff <(exported | cut -d @ -f 1 | sort) <(declared "$PREFIX/include")
}

@test "the symbols of version MORI_0.1 are exactly the functions of 0.1's headers" {
	diff <(exported | sed -n 's/@@\?MORI_0\.1$//p' | sort) <(declared "$KEPT/include")
}

@test "a program that was linked with 0.1's unversioned symbols runs with this library" {
	declared "$KEPT/include" | sed 's/.*/void &(void) {}/' |
		cc -xc -shared -Wl,-soname,libmori.so.0 -o libmori.so -
	cc "$KEPT/program.c" -I"$KEPT/include" -L. -lmori -o old
	LD_LIBRARY_PATH=$LIBRARIES ./old "$KEPT"/*.descriptor
}

@test "every exported function has a man page with its summary and prototype" {
	for name in $(declared "$PREFIX/include"); do
		grep -q "^$name \\\\- [a-z]" "$PREFIX/share/man/man3/$name.3"
		grep -q "[ *]$name(" "$PREFIX/share/man/man3/$name.3"
	done
	[[ $name ]]
	printf '/* A header. */\nMORI_API int mori_bare(void);\n' >bare.h
	run -1 "$TESTS/../man/from-headers" pages bare.h
	assert_contains "$output" 'mori_bare needs a comment'
}

@test "the static library's symbols cannot clash with a program's" {
	run -0 nm -g --defined-only "$LIBRARIES/libmori.a"
	[[ -z $(awk 'NF == 3 && $3 !~ /^mori_/' <<<"$output") ]]
}

@test "pkg-config builds a program against either library" {
	# shellcheck disable=SC2046
	cc "$KEPT/program.c" $(pkg-config --cflags --libs mori) -Wl,-rpath,"$LIBRARIES" -o shared
	# shellcheck disable=SC2046
	cc "$KEPT/program.c" $(pkg-config --cflags --libs --static mori | sed 's/-lmori/-l:libmori.a/') -o static
	./shared "$KEPT"/*.descriptor
	./static "$KEPT"/*.descriptor
}

@test "a program that was built with 0.1's headers runs with this library" {
	cc "$KEPT/program.c" -I"$KEPT/include" -L"$LIBRARIES" -lmori -Wl,-rpath,"$LIBRARIES" -o old
	./old "$KEPT"/*.descriptor
}

@test "the headers keep 0.1's layouts, constants and prototypes" {
	clang=$("$TESTS/fuzz/compiler") || skip 'clang is not installed'
	"$BATS_TEST_DIRNAME/abi" "$clang" "$KEPT/include" >kept.c
	cc -fsyntax-only -I"$PREFIX/include" kept.c
	for change in 's/^\tint rank, ranks;/\tint ranks, rank;/' 's/MORI_IO_RDMA = 2/MORI_IO_RDMA = 8/' \
		's/int peer, void \*stream);/long peer, void *stream);/'; do
		cp -r "$PREFIX/include" .
		sed -i "$change" include/mori/*.h
		run -1 cc -fsyntax-only -Iinclude kept.c
	done
}

@test "find_package builds a program against either library" {
	cat >CMakeLists.txt <<-END
		cmake_minimum_required(VERSION 3.16)
		project(user C)
		find_package(mori 0.1 REQUIRED)
		foreach(kind mori static)
		  add_executable(\${kind} $KEPT/program.c)
		  target_link_libraries(\${kind} mori::\${kind})
		endforeach()
	END
	cmake -B out -DCMAKE_PREFIX_PATH="$PREFIX" >/dev/null
	cmake --build out >/dev/null
	out/mori "$KEPT"/*.descriptor
	out/static "$KEPT"/*.descriptor
}

@test "the C programs in the docs compile, link and run" {
	awk '/^```c$/ { file = "example" ++count ".c"; next } /^```/ { file = "" } file { print >file }' \
		"$PREFIX"/share/doc/mori/docs/*.md
	run -0 grep -l '^int main' example*.c
	for example in "${lines[@]}"; do
		# shellcheck disable=SC2046
		cc -Wall -Werror "$example" $(pkg-config --cflags --libs mori) -Wl,-rpath,"$LIBRARIES" -o example
		MORI_RANK=0 MORI_WORLD_SIZE=1 MORI_LOCAL_WORLD_SIZE=1 MORI_SHMEM_HEAP_SIZE=256M timeout 100 ./example
	done
}

@test "bash completes commands and options" {
	# shellcheck disable=SC1091
	source "$PREFIX/share/bash-completion/completions/mori"
	COMP_WORDS=(mori di) COMP_CWORD=1
	_mori "$MORI" di
	[[ ${COMPREPLY[*]} == diagnose ]]
	COMP_WORDS=(mori check --m) COMP_CWORD=2
	_mori "$MORI" --m
	[[ ${COMPREPLY[*]} == '--max-lat --min-bw' ]]
}

@test "zsh completes commands and options" {
	# shellcheck disable=SC2016
	run -0 zsh -fc 'compset() { false; }; _describe() { print -l -- $choices; }; complete() { source $1; }
		words=($0 check --); CURRENT=2; complete $1; CURRENT=3; PREFIX=--; complete $1' \
		"$MORI" "$PREFIX/share/zsh/site-functions/_mori"
	assert_contains "$output" $'\ndiagnose:'
	assert_contains "$output" $'\n--min-bw:Fail a rail'
}

@test "systemd accepts the service and its timer" {
	command -v systemd-analyze >/dev/null || skip 'systemd is not installed'
	cp "$PREFIX"/lib/systemd/system/* .
	sed -i "s|^ExecStart=mori |ExecStart=$PREFIX/bin/mori |" mori-metrics.service
	# It only warns of a setting that it does not know.
	run -0 env MANPATH="$PREFIX/share/man" systemd-analyze verify --man="$(command -v man >/dev/null && echo yes || echo no)" \
		./mori-metrics.{service,timer}
	[[ $output != *mori-metrics* ]]
}

@test "the service's command writes the metrics of a node that fails, and that is no failure of its own" {
	unit=$PREFIX/lib/systemd/system/mori-metrics.service
	describe mlx5
	put "$(nic_path mlx5_3)/ports/1/state" '1: DOWN'
	# shellcheck disable=SC2046 # one variable a word
	run env $(sed -n 's/^Environment=//p' "$unit") PATH="$PREFIX/bin:$PATH" TEXTFILE_DIR=. \
		CHECK_OPTIONS="--root $NODE --only nic" sh -c "$(sed -n 's/^ExecStart=//p' "$unit")"
	grep -qx "SuccessExitStatus=$status" "$unit"
	grep -qx 'mori_verdict 3' mori.prom
}

@test "the prolog finds the mori that it was installed with, also through a link" {
	describe mlx5
	ln -s "$PREFIX/share/mori/slurm/prolog" prolog
	run -0 env -i CHECK_OPTIONS="--root $NODE --only nic" ./prolog
	[[ -z $output ]]
}

# usage: in_pod PATH_IN_THE_CONTAINER_SPEC -- runs that command of the DaemonSet, up to its first sleep
in_pod() {
	local command
	mapfile -d '' command < <(jq -j ".spec.template.spec.containers[0].$1[] | . + \"\\u0000\"" daemonset.json)
	# shellcheck disable=SC2016
	install -D /dev/stdin bin/sleep <<<$'#!/bin/sh\nkill $PPID'
	PATH=$PWD/bin:$PREFIX/bin:$PATH TEXTFILE_DIR=. CHECK_OPTIONS="--root $NODE --only nic" timeout 100 "${command[@]}"
}

@test "the manifests fit Kubernetes' schema, and a pod is ready only with a fresh report that does not fail" {
	only_in_full
	tools=$MORI_BUILD/kubernetes-validate
	[[ -x $tools/bin/kubernetes-validate ]] ||
		{ python3 -m venv "$tools" && "$tools/bin/pip" install --quiet 'kubernetes-validate>=1.31,<2'; }
	run -0 "$tools/bin/kubernetes-validate" --strict "$PREFIX"/share/mori/kubernetes/*.yaml
	[[ $(grep -c 'passed for resource' <<<"$output") == 2 ]]
	sed s/hostPID/hostPid/ "$PREFIX/share/mori/kubernetes/daemonset.yaml" >mistyped.yaml
	run ! "$tools/bin/kubernetes-validate" --strict mistyped.yaml
	"$tools/bin/python" -c 'import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout)' \
		<"$PREFIX/share/mori/kubernetes/daemonset.yaml" >daemonset.json
	describe mlx5
	run -1 in_pod readinessProbe.exec.command
	run in_pod command
	run -0 in_pod readinessProbe.exec.command
	touch -d '11 minutes ago' mori.prom
	run -1 in_pod readinessProbe.exec.command
	put "$(nic_path mlx5_3)/ports/1/state" '1: DOWN'
	run in_pod command
	grep -qx 'mori_verdict 3' mori.prom
	run -1 in_pod readinessProbe.exec.command
}

@test "the tarball works wherever it is unpacked" {
	pack TGZ
	mkdir here
	tar -xf mori-*.tar.gz -C here --strip-components 1
	works_from here
}

@test "the .deb works, and depends on what the binary needs" {
	command -v dpkg-shlibdeps >/dev/null || skip 'dpkg-dev is not installed'
	pack DEB
	assert_contains "$(dpkg-deb --field mori_*.deb Depends)" libibverbs1
	[[ $(dpkg-deb --ctrl-tarfile mori_*.deb | tar -xO) != *systemctl* ]]
	dpkg-deb --extract mori_*.deb root
	works_from root/usr
}

@test "the .rpm works, and depends on what the binary needs" {
	command -v rpmbuild >/dev/null || skip 'rpm is installed by --full'
	pack RPM
	assert_contains "$(rpm -qp --requires mori-*.rpm)" libibverbs.so.1
	rpm2cpio mori-*.rpm | cpio --quiet -id
	works_from usr
}
