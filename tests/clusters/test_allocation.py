"""The parts of the Slurm batch step that need no Ray instance."""

from clusters import allocation


def test_only_requeues_at_the_time_limit_count_toward_the_maximum(tmp_path, monkeypatch):
    requeued_restart_counts = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    # The job is preempted ten times before each time limit.
    for restart_count in (10, 21, 32):
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restart_count))
        monkeypatch.setattr(allocation, "_run_scontrol", lambda *_, n=restart_count: requeued_restart_counts.append(n))
        allocation._requeue_job(max_requeue_count=2)
    assert requeued_restart_counts == [10, 21]
    assert not list(tmp_path.iterdir())


def test_memory_per_cpu_is_multiplied_by_the_cpu_count(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000")
    assert allocation.get_allocated_resources().memory_bytes == 3000 * 2**20
