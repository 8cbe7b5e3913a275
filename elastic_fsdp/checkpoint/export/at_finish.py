"""`Config.export`: what can be checked before training, and the export once the run has finished."""

import shlex
from collections.abc import Callable, Mapping

from elastic_fsdp.checkpoint.export.description import Description
from elastic_fsdp.checkpoint.export.merge import unmergeable
from elastic_fsdp.checkpoint.export.output import Occupied, Output
from elastic_fsdp.checkpoint.export.weights import export
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.config import Config
from elastic_fsdp.errors import CheckpointError, ConfigError, ElasticError
from elastic_fsdp.text import listing


def check_output(config: Config) -> None:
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


def export_finished(config: Config, commit: Commit, notify: Callable[[str], None]) -> None:
    if config.export is None:
        return

    def command(out: str, *flags: str) -> str:
        return f"`{shlex.join(['elastic-fsdp', 'export', config.run, out, '--step', str(commit.step), *flags])}`"

    notify(f"exporting step {commit.step} to {config.export}")
    try:
        done = export(config.run, config.export, step=commit.directory, dtype="original", exist_ok=True)
    except Exception as error:
        known = isinstance(error, ElasticError)
        out = "OUT" if isinstance(error, Occupied) else config.export
        raise (type(error) if known else CheckpointError)(
            f"the run has finished and is saved, but its export failed: {error if known else repr(error)}. The same "
            f"command tries the export again, and so does {command(out, '--dtype', 'original')}"
        ) from error
    if done.merged:
        notify(f"the LoRA adapter is merged into the weights; {command('OUT', '--adapter')} writes it alone")
    for notice in done.notices:
        if "--adapter" not in notice:
            notify(f"{notice} (in `elastic-fsdp export`)" if " --" in notice else notice)
    notify(
        f"exported step {done.step} to {done.path}" if done.written else f"{done.path} already holds step {done.step}"
    )
