import pytest

from elastic_fsdp.data.token_files import find


@pytest.fixture(params=["index read whole", "index read in ranges"])
def either_way(request, monkeypatch):
    if "ranges" in request.param:
        monkeypatch.setattr(find, "_keeps_indexes", lambda files: False)
