"""Turns the train command's arguments into a recipe and its settings.

`command` reads the arguments, `options` makes a flag of each setting and each parameter of the recipe,
`recipe_import` loads --recipe, `training_function` sees whether that takes a job, and `settings_file` reads --config.
"""

from elastic_fsdp.flags.command import parse, parse_command

__all__ = ["parse", "parse_command"]
