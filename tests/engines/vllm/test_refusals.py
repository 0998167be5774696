import pytest

from tests.engines.vllm.engines import Refused
from tests.engines.vllm.models import save_model

NESTED = {"kv_connector": "KvRelayConnector", "kv_role": "kv_both"}


@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        ({"max_sise": "1GiB"}, {}, "unknown key 'max_sise'"),
        ({"role": "both"}, {"kv_role": "kv_producer"}, "role 'both' does more than kv_role 'kv_producer' allows"),
        ({}, {"load_format": "dummy"}, "load format 'dummy' is not supported"),
    ],
)
def test_bad_settings(model, folder, start_vllm, options, settings, words):
    with pytest.raises(Refused, match=words):
        start_vllm(model("llama"), folder | options, **settings).wait_ready()


def test_recurrent_state(folder, start_vllm, tmp_path):
    layers = {"conv_bias": False, "conv_dim": 128, "block_dim": 128, "block_ff_dim": 96}
    with pytest.raises(Refused, match="layers whose cache is a MambaSpec"):
        start_vllm(save_model(tmp_path / "model", "lfm2", **layers), folder).wait_ready()


def test_inside_another_connector(model, folder, start_vllm):
    options = {"connectors": [NESTED | {"kv_connector_extra_config": folder}]}
    outer = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": options}
    with pytest.raises(Refused, match="does not work inside a MultiConnector"):
        start_vllm(model("llama"), kv_transfer_config=outer).wait_ready()
