# The build finds what was installed after its first run, and keeps what the user chose.
load ../helpers

# A machine like this one, but without any clang, nvcc or scdoc.
setup() {
	CLANG=$(sed -n 's/^MORI_CLANG_FOUND:INTERNAL=//p' "$MORI_BUILD/CMakeCache.txt")
	[[ $CLANG && -f $MORI_BUILD/kernels/mori_ep_program.gfx942 ]] ||
		skip 'there is no compiler for gfx942'
	[[ ! -d /opt/rocm ]] || skip "ROCm's compiler cannot be hidden"
	BIN=$BATS_TEST_TMPDIR/bin BUILD=$BATS_TEST_TMPDIR/build
	mkdir "$BIN"
	ln -s /usr/bin/* "$BIN"
	rm -f "$BIN"/{clang*,amdclang,scdoc}
}

there() { run env -u ROCM_PATH -u HIP_PATH PATH="$BIN" "$@"; }
configure() {
	there cmake -S "$TESTS/.." -B "$BUILD" -DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF \
		-DMORI_GPU_TARGETS=gfx942 "$@"
}

# Builds one kernel for gfx942, after whatever make does first.
build_a_kernel() {
	there cmake --build "$BUILD" --target cmake_check_build_system
	assert_status 0
	there make -C "$BUILD" -f runtime/CMakeFiles/mori_objects.dir/build.make \
		kernels/mori_timer_program.gfx942
}

# usage: install_clang NAME [OPTION] -- the real one, which leaves NAME.used when it builds a kernel
install_clang() {
	# shellcheck disable=SC2016
	printf '#!/bin/sh\ncase "$*" in *timer.c*) touch "$0.used" ;; esac\nexec %s %s "$@"\n' "$CLANG" "${2:-}" |
		install -m 755 /dev/stdin "$BIN/$1"
}
OLD='-U__clang_major__ -D__clang_major__=14'

@test "a compiler that is installed after an old one is used by the next build" {
	install_clang clang "$OLD"
	configure
	assert_status 0
	assert_contains "$output" 'Kernels for gfx942 are left out'
	build_a_kernel
	assert_status 2

	install_clang clang-22
	build_a_kernel
	assert_status 0
	[[ -s $BUILD/kernels/mori_timer_program.gfx942 && -e $BIN/clang-22.used ]]
}

@test "the user's compiler is kept when a newer one comes, and so is the choice of none" {
	install_clang own-clang
	configure -DMORI_CLANG="$BIN/own-clang"
	install_clang clang-22
	configure
	build_a_kernel
	assert_status 0
	[[ -e $BIN/own-clang.used && ! -e $BIN/clang-22.used ]]

	configure -DMORI_CLANG=OFF
	configure
	assert_contains "$output" 'Kernels for gfx942 are left out'
	assert_contains "$output" 'MORI_CLANG is OFF'
}

@test "a library or a tool that is installed later is found" {
	export PKG_CONFIG_LIBDIR=$BATS_TEST_TMPDIR/pkgconfig
	cp -r "$(env -u PKG_CONFIG_LIBDIR pkg-config --variable=pcfiledir jansson)" "$PKG_CONFIG_LIBDIR"
	mv "$PKG_CONFIG_LIBDIR/jansson.pc" "$BATS_TEST_TMPDIR"
	configure
	assert_status 1
	assert_contains "$output" jansson
	mv "$BATS_TEST_TMPDIR/jansson.pc" "$PKG_CONFIG_LIBDIR"
	configure
	assert_status 0
	assert_contains "$output" "the commands' man pages are left out"

	ln -s "$(command -v scdoc)" "$BIN"
	there cmake --build "$BUILD" --target cmake_check_build_system
	there cmake --build "$BUILD" --target man
	assert_status 0
	[[ -s $BUILD/man/mori.1 ]]
}

@test "quickstart goes on without a compiler, and says how to get one" {
	command -v apt-get >/dev/null || skip 'it stands in for apt'
	mkdir "$BATS_TEST_TMPDIR/clone"
	cd "$BATS_TEST_TMPDIR/clone"
	ln -s "$TESTS"/../{CMakeLists.txt,LICENSE,README.md,bench,cli,common,docs,kernels,man,packages,packaging,runtime,vendors} .
	cp "$TESTS/../quickstart.sh" .
	rm -f "$BIN"/{apt-get,sudo,cmake}
	printf '#!/bin/sh\necho "E: no mirror" >&2; exit 100\n' | tee "$BIN/apt-get" >"$BIN/sudo"
	# shellcheck disable=SC2016
	printf '#!/bin/sh\n[ "$1" = --build ] && exit 42\nexec /usr/bin/cmake "$@"\n' >"$BIN/cmake"
	chmod +x "$BIN"/{apt-get,sudo,cmake}
	there ./quickstart.sh
	# The stand-in for cmake ends the run when the build would begin.
	assert_status 42
	assert_contains "$output" 'could not install clang and lld'
	assert_contains "$(tr -s '\n ' ' ' <<<"$output")" 'Install them, from your distribution'
}
