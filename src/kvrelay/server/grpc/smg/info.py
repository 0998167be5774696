"""What the information calls tell a gateway."""

import hashlib
import io
import zipfile
from pathlib import Path

from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from smg_grpc_proto.generated.common_pb2 import GetTokenizerChunk

from kvrelay import __version__
from kvrelay.config.settings import Settings
from kvrelay.core.messages import Ready
from kvrelay.frontend.text.tokenizer import VOCABULARY_FILES, has_tokenizer
from kvrelay.system.files import read_mapping
from kvrelay.system.sizes import MIB

_COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


def model_info(name: str, folder: Path, settings: Settings, info: Ready) -> pb.GetModelInfoResponse:
    config = read_mapping(folder / "config.json")
    config = config.get("text_config") or config
    longest_prompt = info.max_seq_len - 1
    if not settings.enable_chunked_prefill:
        longest_prompt = min(longest_prompt, settings.max_num_tokens)
    return pb.GetModelInfoResponse(
        model_id=name,
        max_input_len=longest_prompt,
        max_seq_len=info.max_seq_len,
        max_batch_size=settings.max_batch_size,
        vocab_size=info.vocab_size,
        hidden_size=config.get("hidden_size"),
        num_layers=config.get("num_hidden_layers"),
        num_heads=config.get("num_attention_heads"),
        supported_features=["guided_decoding"] * has_tokenizer(folder) + ["lora"] * bool(info.adapters),
    )


def server_info(settings: Settings) -> pb.GetServerInfoResponse:
    return pb.GetServerInfoResponse(
        version=__version__,
        backend="pytorch",
        tensor_parallel_size=settings.tensor_parallel_size,
        pipeline_parallel_size=1,
        context_parallel_size=1,
        world_size=settings.tensor_parallel_size,
    )


def tokenizer_chunks(folder: Path) -> list[GetTokenizerChunk]:
    """A zip of the tokenizer's files, and of no others in the folder."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in (*VOCABULARY_FILES, *_COMPANIONS):
            if (folder / name).is_file():
                # A bare ZipInfo has a fixed date, so that equal tokenizers have equal fingerprints.
                archive.writestr(zipfile.ZipInfo(name), (folder / name).read_bytes(), zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    chunks = [GetTokenizerChunk(data=data[start : start + MIB]) for start in range(0, len(data), MIB)]
    chunks[-1].sha256 = hashlib.sha256(data).hexdigest()
    return chunks
