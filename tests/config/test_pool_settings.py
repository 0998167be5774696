import pytest

from kvrelay.config.load import load_pool_settings
from kvrelay.errors import ConfigError
from kvrelay.pool.config import FolderStoreConfig, MooncakeStoreConfig


def test_the_pool_chooses_the_store_whose_settings_stand_beside_it():
    folder = load_pool_settings({"pool": "dir:///a/pool", "max_size": "1KiB"})
    assert folder == FolderStoreConfig(path="/a/pool", max_size=1024)
    mooncake = load_pool_settings({"pool": "127.0.0.1:50051", "role": "consumer"})
    assert mooncake == MooncakeStoreConfig(pool="127.0.0.1:50051", role="consumer")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, "must name a pool"),
        ({"pool": 5}, "must name a pool"),
        ({"pool": "s3://bucket"}, "is not dir://FOLDER"),
        ({"pool": "dir:///a", "segment_size": "1GiB"}, "unknown key 'segment_size'; this pool takes .*max_size"),
        ({"pool": "dir:///a", "load_timeout_ms": 0}, "load_timeout_ms"),
    ],
)
def test_bad_settings_are_named(options, error):
    with pytest.raises(ConfigError, match=error):
        load_pool_settings(options)
