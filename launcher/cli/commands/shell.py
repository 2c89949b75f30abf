import click

from ...control.handle import RunHandle
from ...control.shell import open_plain_shell, open_task_shell
from ...hardware.target import GpuRequest
from ..options import gpu_option, run_and_task, run_argument, task_argument
from ..render.text import notify


@click.command()
@run_argument
@task_argument
@click.option("--on", metavar="WHERE", help="slurm, ssh://HOST or a site. By default, where the run's files are.")
@gpu_option
def shell(run_id: str | None, task: str | None, on: str | None, gpu: GpuRequest | None) -> int:
    """Open a terminal with a task's environment, code and inputs, and print its command.

    With no run and no task, it is a plain terminal with the card's settings.

    \b
    Example: launch shell train
    Example: launch shell --on slurm --gpu a100
    """
    if run_id is None:
        return open_plain_shell(on, gpu, notify)
    run_id, task = run_and_task(run_id, task)
    return open_task_shell(RunHandle.open(run_id, notify), task, on, gpu, notify)
