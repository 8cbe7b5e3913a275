"""Names of parameters without their wrappers."""

from torch import nn

from elastic_fsdp.distributed.fqn import cleaner, unwrapped


def test_stored_names_keep_the_wrappers_that_only_foreign_checkpoints_lose():
    name = "_forward_module._orig_mod.module.my_orig_mod.weight"
    assert cleaner(nn.Identity())(name) == "_forward_module.module.my_orig_mod.weight"
    assert unwrapped(name) == "module.my_orig_mod.weight"
