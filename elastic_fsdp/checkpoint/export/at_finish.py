"""`Config.export`: what can be checked before training, and the export once the run has finished."""

import shlex
from collections.abc import Callable, Mapping

from elastic_fsdp.checkpoint.export.description import Description
from elastic_fsdp.checkpoint.export.merge import unmergeable
from elastic_fsdp.checkpoint.export.output import Occupied, Output
from elastic_fsdp.checkpoint.export.weights import export
from elastic_fsdp.checkpoint.run.locate import open_run, open_storage
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.checkpoint.run.retention import best_of, metric_of
from elastic_fsdp.config import Config
from elastic_fsdp.errors import CheckpointError, ConfigError, ElasticError
from elastic_fsdp.text import listing


def check_output(config: Config, notify: Callable[[str], None]) -> None:
    """For a run that has steps left to train."""
    if config.export is None:
        return
    output = Output(config.export)
    try:
        output.check_free()
    except Occupied:
        raise ConfigError(
            f"{output.uri} exists, so the run could not be exported there when it finishes at step {config.steps}; "
            "give --export another name, or move it away"
        ) from None
    if config.early_stop and not config.keep_best:
        notify(f"--export will write the last step; for the best one, add --keep-best {shlex.quote(config.early_stop)}")


def check_models(config: Config, descriptions: Mapping[str, Description | None]) -> None:
    """Only the workers know what a program builds."""
    if config.export is None or not Output(config.export).is_folder:
        return
    later = f"leave out --export, and afterwards run `elastic-fsdp export {shlex.quote(config.run)} OUT"
    if len(descriptions) > 1:
        raise ConfigError(
            f"the run has the models {listing(descriptions)}, and the folder of --export holds one; give it a "
            f".safetensors file for all, or {later} --model {next(iter(descriptions))}`"
        )
    for description in descriptions.values():
        if description and description["peft"] and (kind := unmergeable(description["peft"])):
            raise ConfigError(f"--export merges only LoRA, and the adapter is {kind}; {later} --adapter`")


def export_finished(config: Config, last: Commit, notify: Callable[[str], None]) -> None:
    if config.export is None:
        return

    def command(out: str, step: int, *flags: str) -> str:
        return f"`{shlex.join(['elastic-fsdp', 'export', config.run, out, '--step', str(step), *flags])}`"

    best = config.keep_best and best_of(open_run(open_storage(config.run)).commits, config.keep_best)
    commit = best or last
    which = f", the best by eval/{metric_of(config.keep_best)}," if best and config.keep_best else ""
    notify(f"exporting step {commit.step}{which} to {config.export}")
    try:
        done = export(config.run, config.export, step=commit.directory, dtype="original", exist_ok=True)
    except Exception as error:
        known = isinstance(error, ElasticError)
        out = "OUT" if isinstance(error, Occupied) else config.export
        raise (type(error) if known else CheckpointError)(
            f"the run has finished and is saved, but its export failed: {error if known else repr(error)}. The same "
            f"command tries the export again, and so does {command(out, commit.step, '--dtype', 'original')}"
        ) from error
    if commit.step != last.step:
        notify(f"{command('OUT', last.step, '--dtype', 'original')} writes the last step")
    if done.merged:
        alone = command("OUT", commit.step, "--adapter")
        notify(f"the LoRA adapter is merged into the weights; {alone} writes it alone")
    for notice in done.notices:
        if "--adapter" not in notice:
            notify(f"{notice} (in `elastic-fsdp export`)" if " --" in notice else notice)
    notify(
        f"exported step {done.step} to {done.path}" if done.written else f"{done.path} already holds step {done.step}"
    )
