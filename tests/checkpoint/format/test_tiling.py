import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp.checkpoint.format import boxes

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@given(shapes, st.integers(1, 30), st.data())
def test_boxes_tile_a_tensor_only_if_they_cover_each_element_once(shape, max_span, data):
    strides = boxes.contiguous_strides(shape)
    whole = ((0,) * len(shape), shape)
    parts = tuple(boxes.split(shape, strides, max_span))
    assert boxes.tile(parts, whole) and all(boxes.span(sizes, strides) <= max_span for _, sizes in parts)

    # One part gives way to none, one or two others, which often leaves the volume as it was.
    changed = parts[1:] + data.draw(st.lists(st.sampled_from(parts), max_size=2).map(tuple))
    covered = np.zeros(shape)
    for part in changed:
        covered[boxes.slices(*part)] += 1
    assert boxes.tile(changed, whole) == (covered == 1).all()
