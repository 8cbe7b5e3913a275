"""The seals and fingerprints by which a change to a frozen weight is noticed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp.training.frozen import fingerprint, seals
from elastic_fsdp.training.frozen.fingerprint import MODULUS, fingerprints
from elastic_fsdp.training.frozen.seals import Seals
from tests.support.checkpoints import noise

DTYPES = st.sampled_from([torch.bool, torch.float8_e5m2, torch.bfloat16, torch.float32, torch.int64, torch.complex128])


def of_whole(tensor):
    return fingerprints([(tensor, (0,) * tensor.ndim)])[0]


@given(st.lists(st.integers(2, 6), min_size=1, max_size=3), DTYPES, st.data())
def test_the_fingerprints_of_any_shards_add_up_to_that_of_the_whole(shape, dtype, data):
    whole = noise(shape, dtype)
    dim = data.draw(st.integers(0, len(shape) - 1))
    cut = data.draw(st.integers(1, shape[dim] - 1))
    first, second = whole.split([cut, shape[dim] - cut], dim)
    offsets = tuple(cut * (each == dim) for each in range(len(shape)))
    expected = of_whole(whole)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fingerprint._WORDS_AT_ONCE, "cpu", data.draw(st.integers(1, 50)))
        assert sum(fingerprints([(first, (0,) * len(shape)), (second, offsets)])) % MODULUS == expected


def test_a_fingerprint_tells_each_bit_and_the_order():
    whole = noise((3, 3))
    variants = [whole, whole.T, whole.flip(0), whole.flip(1), -whole]
    for byte in range(whole.nbytes):
        for bit in range(8):
            variants.append(whole.clone())
            variants[-1].view(-1).view(torch.uint8)[byte] ^= 1 << bit
    assert len(set(map(of_whole, variants))) == len(variants)
    assert of_whole(torch.tensor(1.0)) != of_whole(torch.tensor(2.0))


def sealed(weight):
    watch, weights = Seals(), {"w": weight}
    assert watch.changed(weights) == {"w"}
    watch.fingerprints(weights)
    watch.seal(weights)
    return watch, weights


WRITES = {
    "in place": lambda weight: weight[7, 7].add_(1),
    "data": lambda weight: weight.data[7, 7].add_(1),
    "foreach": lambda weight: torch._foreach_add_([weight.data[7, 7]], 1),
    "out": lambda weight: torch.ones(1, out=weight.data[7, 7:8]),
    "numpy": lambda weight: weight.data.numpy().__setitem__((7, 7), 1),
    "other memory": lambda weight: setattr(weight, "data", weight.index_put((torch.tensor(7),) * 2, torch.tensor(1.0))),
    "other dtype": lambda weight: setattr(weight, "data", weight.view(torch.int32)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_one_element_is_seen_once(write):
    weight = torch.zeros(300, 300)
    watch, weights = sealed(weight)
    WRITES[write](weight)
    assert watch.changed(weights) == {"w"}
    watch.seal(weights)
    assert watch.changed(weights) == set()


def test_through_an_old_address_a_write_to_all_is_seen_and_one_to_an_element_when_distrusted():
    weight = torch.rand(300, 300)
    array = weight.numpy()
    watch, weights = sealed(weight)
    array[7, 7] = 2
    assert watch.changed(weights, distrust={"w"}) == {"w"}
    array *= 0.999
    assert watch.changed(weights) == {"w"}


def test_weights_that_are_only_used_are_not_read_and_a_write_of_the_same_values_is_no_change(monkeypatch):
    """It fails if torch's private mark for copy-on-write goes, or no longer outlasts reading."""
    weight, read = torch.rand(300, 300), []
    watch, weights = sealed(weight)
    address = weight.untyped_storage().data_ptr()
    watch.changed(weights)
    watch.seal(weights)
    monkeypatch.setattr(seals, "fingerprints", lambda shards: fingerprints(read.append(s) or s for s in shards))
    torch.empty_like(weight).copy_(weight @ weight)
    assert (watch.changed(weights), len(read)) == (set(), 0)
    weight.mul_(1)
    assert (watch.changed(weights), len(read)) == (set(), 1)
    assert weight.data_ptr() == address
