"""Files of weights, as people have them."""

import open_clip
import pytest
import torch
from helpers import write

from clipstudy import (
    outside,
)
from clipstudy.cli import UserError


@pytest.fixture(scope="module")
def state():
    return open_clip.create_model("RN-tiny").state_dict()


def test_openais_own_sizes_are_passed_over_and_other_stray_keys_are_not(state, tmp_path):
    sizes = dict.fromkeys(("input_resolution", "context_length", "vocab_size"), torch.tensor(1))
    torch.save(state | sizes, tmp_path / "openai.pt")
    loaded = outside.load_outside("RN-tiny", str(tmp_path / "openai.pt")).state_dict()
    assert all(torch.equal(loaded[name], value) for name, value in state.items())

    torch.save(state | {"stray": torch.tensor(1)}, tmp_path / "stray.pt")
    with pytest.raises(UserError, match="stray"):
        outside.load_outside("RN-tiny", str(tmp_path / "stray.pt"))


def test_what_is_not_open_clips_weights_is_named(tmp_path):
    write(tmp_path / "pointer.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    torch.save({"vision_model.post_layernorm.bias": torch.zeros(1)}, tmp_path / "pytorch_model.bin")
    causes = {
        "pointer.safetensors": "Git LFS pointer",
        "pytorch_model.bin": "format of transformers",
        ".": "local-dir:",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            outside.load_outside("RN-tiny", str(tmp_path / name))
    with pytest.raises(UserError, match="format of transformers"):
        outside.model_config(f"local-dir:{tmp_path}")
