/* Durations as people write and read them. */
#ifndef MORI_UTIL_DURATION_H
#define MORI_UTIL_DURATION_H

#define MORI_DURATION_SIZE 48

/** mori_duration_parse() - the seconds of "90", "90s", "10m", "1.5h" or "1d12h"; -1 if it is none
 */
double mori_duration_parse(const char *text);

/** mori_duration_text() - such as "1 h 30 min 5 s"; returns @out */
const char *mori_duration_text(double seconds, char out[MORI_DURATION_SIZE]);

#endif
