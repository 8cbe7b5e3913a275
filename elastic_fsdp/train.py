"""`python -m elastic_fsdp.train`: flags in, exit status out."""

import json
import sys
from collections.abc import Sequence

from elastic_fsdp.errors import ElasticError
from elastic_fsdp.flags import parse_command
from elastic_fsdp.storage import redact
from elastic_fsdp.text import error_text
from elastic_fsdp.tracebacks import user_traceback

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Train until the run has reached its last step, or check, or evaluate, and return the exit status."""
    resumes = ""
    try:
        command = parse_command(sys.argv[1:] if arguments is None else arguments)
        # torch takes seconds to import, which a mistyped flag should not wait for.
        from elastic_fsdp.trainer import ElasticTrainer

        trainer = ElasticTrainer(command.recipe, command.config)
        if command.check:
            report = trainer.check()
            print(report)
            return 0 if report.ok else 1
        try:
            if command.eval_only is None:
                resumes = "; the same command resumes the run"
                trainer.fit()
            else:
                from elastic_fsdp.observe.event_writer import json_safe

                print(json.dumps(json_safe(vars(trainer.evaluate(command.eval_only)))))
        except Exception as error:
            if command.config.in_process and not isinstance(error, ElasticError):
                # The recipe's own exception stays uncaught, for the post-mortem of `python -m pdb`.
                sys.excepthook = lambda _, uncaught, __: print(user_traceback(uncaught), file=sys.stderr)
            raise
    except ElasticError as error:
        print(error_text(redact(str(error))), file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print(f"interrupted{resumes}", file=sys.stderr)
        return _INTERRUPTED
    return 0


if __name__ == "__main__":
    sys.exit(main())
