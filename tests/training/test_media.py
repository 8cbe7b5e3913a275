import io

import numpy as np
import pytest
import torch
from PIL import Image

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training import media
from elastic_fsdp.training.media import Media
from elastic_fsdp.training.reports import LoggedText, Notice

HWC = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
CHW = torch.tensor(HWC).permute(2, 0, 1)


def logged(image):
    sent = []
    Media(sent.append).image(1, "x", image)
    pixels = np.asarray(Image.open(io.BytesIO(sent[-1].png)))
    assert (sent[-1].height, sent[-1].width) == pixels.shape[:2]
    return pixels, [each.text for each in sent if isinstance(each, Notice)]


def test_every_form_of_an_image_gives_the_same_pixels():
    tensors = [CHW, CHW[None], CHW / 255, (CHW / 255).half(), (CHW.double() / 255).requires_grad_(), torch.tensor(HWC)]
    cases = [(form, HWC) for form in (*tensors, HWC, HWC[None], HWC / 255, CHW.numpy(), Image.fromarray(HWC), [CHW])]
    cases += [(form, HWC[..., 0]) for form in (CHW[0], CHW[:1], HWC[..., :1], Image.fromarray(HWC[..., 0]))]
    cases += [(CHW[:, :3, :4], HWC[:3, :4]), (HWC[:4, :3], HWC[:4, :3]), (HWC[:, :3, 0], HWC[:, :3, 0])]
    cases += [(form, (HWC[..., 0] > 99) * 255) for form in (CHW[0] > 99, (CHW[0] > 99).bfloat16())]
    cases += [(torch.cat([CHW, CHW[:1]]), np.dstack([HWC, HWC[..., 0]])), (HWC[::-1], HWC[::-1])]
    for number, (form, expected) in enumerate(cases):
        pixels, notices = logged(form)
        assert np.array_equal(pixels, expected) and not notices, number


def test_a_batch_becomes_a_grid():
    for batch in (torch.stack([CHW, CHW // 2, CHW // 3]), [HWC, CHW // 2, Image.fromarray(HWC // 3)]):
        expected = np.vstack([np.hstack([HWC, HWC // 2]), np.hstack([HWC // 3, 0 * HWC])])
        assert np.array_equal(logged(batch)[0], expected)


def test_floats_out_of_range_are_clipped_with_a_notice():
    pixels, [notice] = logged(torch.tensor([[-1, 0.2, 7, torch.inf, torch.nan]]))
    assert pixels.tolist() == [[0, 51, 255, 255, 0]] and "outside [0, 1]" in notice


@pytest.mark.parametrize(
    ("method", "name", "value", "message"),
    [
        ("text", ["a"], "b", "takes a name first"),
        ("text", "a\nb", "b", "printable"),
        ("image", "a" * 201, CHW, "1 to 200"),
        ("text", "a", [b"bytes"], "a list of strings"),
        ("text", "a", ["x"] * 1025, "1,025 samples"),
        ("text", "a", ["é" * 2**18] * 3, "1.5 MiB, and takes 1.0 MiB"),
        ("image", "a", "cat.png", "not a str"),
        ("image", "a", [], "0 samples"),
        ("image", "a", torch.zeros(8, 28, 28), r"shape \(8, 28, 28\)"),
        ("image", "a", torch.zeros(3, 0, 5), "shape"),
        ("image", "a", CHW.long(), "int64"),
        ("image", "a", Image.new("F", (2, 2)), "mode F"),
        ("image", "a", torch.zeros(1).expand(9, 3, 1024, 1024), "9,437,184 pixels"),
    ],
    ids=range(13),
)
def test_what_cannot_be_logged_is_refused(method, name, value, message):
    with pytest.raises(RecipeError, match=message):
        getattr(Media(pytest.fail), method)(1, name, value)


def test_each_step_has_its_own_limit(monkeypatch):
    monkeypatch.setattr(media, "MAX_STEP_BYTES", 10)
    log = Media([].append)
    for step, text, calls in ((1, "12345", 2), (2, "", media.MAX_STEP_CALLS)):
        for _ in range(calls):
            log.text(step, "a", text)
        with pytest.raises(RecipeError, match="what one step may log"):
            log.text(step, "a", text)


@pytest.mark.parametrize("new_run", [True, False])
def test_what_is_logged_before_the_restore_counts_only_in_a_new_run(new_run):
    sent = []
    log = Media(sent.append)
    log.text(None, "a", "half \ud800")
    assert not sent
    log.restored(new_run=new_run)
    assert sent == [LoggedText(0, "a", ["half ?"])] * new_run
