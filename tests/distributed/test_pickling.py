import pickle

import cloudpickle
import pytest
import ray.cloudpickle
import torch

from elastic_fsdp.distributed.pickling import pickle_code


@pytest.mark.parametrize("pickler", [cloudpickle.Pickler, ray.cloudpickle.Pickler], ids=["cloudpickle", "ray"])
def test_a_function_may_name_torchs_modules_of_settings_and_keeps_its_file(pickler):
    def modules():
        return torch.backends.cudnn, torch.backends.mkldnn, torch._dynamo.config, torch.ops

    expected = modules()
    sent = pickle.loads(pickle_code(modules, pickler))
    assert sent is not modules
    assert all(found is module for found, module in zip(sent(), expected, strict=True))
    assert sent.__code__.co_filename == __file__
