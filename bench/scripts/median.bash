# Medians of files with one number to a line.
# shellcheck shell=bash

median() { sort -g "$1" | awk '{ v[NR] = $1 } END { print (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'; }

# usage: compare TITLE FILE OTHER_TITLE OTHER_FILE
compare() {
	awk -v title="$1" -v ours="$(median "$2")" -v other="$3" -v theirs="$(median "$4")" \
		'BEGIN { printf "%-22s %8.3g   %-13s %8.3g   ratio %.2f\n", title, ours, other, theirs, ours / theirs }'
}
