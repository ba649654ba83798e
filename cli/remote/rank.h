#ifndef MORI_REMOTE_RANK_H
#define MORI_REMOTE_RANK_H

/**
 * mori_rank_serve() - be one rank of check's runtime step, in a process of its own as in a job
 *
 * It reads its orders, and answers with {step, error, wrong} for each step until one cannot be
 * done. Return: the exit status.
 */
int mori_rank_serve(int in, int out);

#endif
