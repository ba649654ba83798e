#include "runtime/bootstrap/launcher.h"

#include <fcntl.h>
#include <unistd.h>

#include "runtime/base/env.h"
#include "runtime/base/process.h"
#include "runtime/base/util.h"

/* In order of precedence: torchrun and mpirun are often started by srun. */
static const struct mori_launcher_kind kinds[] = {
	{
		.name = "mori",
		.rank = "MORI_RANK",
		.ranks = "MORI_WORLD_SIZE",
		.local_rank = "MORI_LOCAL_RANK",
		.local_ranks = "MORI_LOCAL_WORLD_SIZE",
		.ambient = true,
	},
	{
		.name = "torchrun",
		.rank = "RANK",
		.ranks = "WORLD_SIZE",
		.local_rank = "LOCAL_RANK",
		.local_ranks = "LOCAL_WORLD_SIZE",
		.job = { "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT" },
		.reuses_ids = true,
		.ambient = true,
	},
	{
		.name = "Open MPI",
		.rank = "OMPI_COMM_WORLD_RANK",
		.ranks = "OMPI_COMM_WORLD_SIZE",
		.local_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
		.local_ranks = "OMPI_COMM_WORLD_LOCAL_SIZE",
		.job = { "PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports" },
	},
	{
		.name = "Slurm",
		.rank = "SLURM_PROCID",
		/* A batch script has SLURM_PROCID and SLURM_NTASKS too, but is no rank. */
		.ranks = "SLURM_STEP_NUM_TASKS",
		.local_rank = "SLURM_LOCALID",
		.local_ranks = "SLURM_STEP_TASKS_PER_NODE",
		.job = { "SLURM_JOB_ID", "SLURM_STEP_ID" },
		.nodes = "SLURM_STEP_NODELIST",
		.shell = "SLURM_PTY_PORT",
		/* mpiexec starts its proxies with srun. */
		.unless = "MPI_LOCALRANKID",
	},
	/* Intel MPI too. It follows Slurm, whose --mpi=pmi2 sets the first two as well. */
	{
		.name = "MPICH",
		.rank = "PMI_RANK",
		.ranks = "PMI_SIZE",
		.local_rank = "MPI_LOCALRANKID",
		.local_ranks = "MPI_LOCALNRANKS",
		.job = { "I_MPI_HYDRA_UUID" },
		.job_option = "--control-port",
	},
};

const char *mori_launcher_text(const char *variable)
{
	const char *text = variable ? mori_env_text(variable) : NULL;

	return text ? text : "";
}

/* The tasks of an srun typed in that shell inherit the variable, but have no terminal. */
bool mori_launcher_is_shell(const struct mori_launcher_kind *kind)
{
	int terminal =
		*mori_launcher_text(kind->shell) ? open("/dev/tty", O_RDONLY | O_CLOEXEC) : -1;

	return terminal >= 0 && !close(terminal);
}

const struct mori_launcher_kind *mori_launcher_find(bool ambient)
{
	const struct mori_launcher_kind *shell = NULL;

	for (const struct mori_launcher_kind *kind = kinds; kind < kinds + ARRAY_SIZE(kinds);
	     kind++) {
		if ((kind->ambient && !ambient) || !mori_env_text(kind->rank) ||
		    !mori_env_text(kind->ranks) || *mori_launcher_text(kind->unless))
			continue;
		if (!mori_launcher_is_shell(kind))
			return kind;
		/* Another launcher may have been typed in that shell. */
		shell = kind;
	}
	return shell;
}

bool mori_launcher_is_local(const struct mori_launcher_kind *kind)
{
	return mori_same(mori_env_text(kind->local_ranks), mori_env_text(kind->ranks));
}

/* True of a wrapper script. A pod may give torchrun a RANK too, but not all these variables. */
static bool was_started_as_this_rank(int pid, const struct mori_launcher_kind *kind)
{
	const char *const names[] = { kind->rank, kind->ranks, kind->local_rank, kind->job[0] };
	char variable[512];

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		if (!*mori_launcher_text(names[i]))
			continue;
		snprintf(variable, sizeof(variable), "%s=%s", names[i], mori_env_text(names[i]));
		if (!mori_process_find_text(pid, "environ", variable, NULL, 0))
			return false;
	}
	return true;
}

/* The nearest ancestor that was not started as this rank; 0 if there is none. */
static int find_launcher(const struct mori_launcher_kind *kind, struct mori_job *job)
{
	int pid = 0, parent = 0;

	if (mori_process_read(getpid(), &pid, &job->started_ms))
		return 0;
	for (; pid && !mori_process_read(pid, &parent, &job->launcher_started_ms); pid = parent) {
		if (!was_started_as_this_rank(pid, kind))
			return pid;
		job->started_ms = job->launcher_started_ms;
	}
	return 0;
}

/* The launcher whose rank and size a script has copied into the variables of @kind, if one has. */
static const struct mori_launcher_kind *copied_from(const struct mori_launcher_kind *kind)
{
	const struct mori_launcher_kind *outer = mori_launcher_find(false);

	return outer && !*mori_launcher_text(kind->job[0]) &&
			       mori_same(mori_env_text(kind->rank), mori_env_text(outer->rank)) &&
			       mori_same(mori_env_text(kind->ranks), mori_env_text(outer->ranks))
		       ? outer
		       : kind;
}

void mori_launcher_read_job(const struct mori_launcher_kind *kind, struct mori_job *out)
{
	const char *given = mori_env_text("MORI_JOB_ID"), *id, *attempt;
	char option[256] = "";
	int pid;

	kind = kind->ambient ? copied_from(kind) : kind;
	id = mori_launcher_text(kind->job[0]);
	attempt = mori_launcher_text(kind->job[1]);
	*out = (struct mori_job){ 0 };
	pid = find_launcher(kind, out);
	if (pid)
		snprintf(out->launcher, sizeof(out->launcher), "%llx %d %lld %.20s",
			 (unsigned long long)mori_process_self().pid_namespace, pid,
			 (long long)out->launcher_started_ms, attempt);
	if (pid && !*id && kind->job_option &&
	    mori_process_find_text(pid, "cmdline", kind->job_option, option, sizeof(option)))
		id = option;
	/* torchrun's default. Such launchers are often started by srun. */
	if (kind->ambient && (!*id || !strcmp(id, "none")))
		id = mori_launcher_text("SLURM_JOB_ID");
	out->is_unique = given || (*id && !kind->ambient);
	/* Each torchrun counts its own restarts, so those of two nodes may differ. */
	if (given || *id)
		snprintf(out->id, sizeof(out->id), "%.200s %.100s", given ? given : id,
			 given || kind->reuses_ids ? "" : attempt);
}
