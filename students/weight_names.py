"""The names under which `model.safetensors` and checkpoints store a student's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

_STORED_NAMES = {
    ".head.feature_mean": ".head.centre",
    ".head.feature_std": ".head.spread",
    ".head.hubness_correction.": ".head.leveller.",
}
"""From a part of a parameter's name in Python to its spelling in the stored formats."""


def _rename_keys(state_dict: dict[str, Any], replacements: Mapping[str, str]) -> None:
    for key in list(state_dict):
        for old, new in replacements.items():
            if old in key:
                state_dict[key.replace(old, new)] = state_dict.pop(key)


@contextmanager
def use_stored_weight_names(module: nn.Module) -> Iterator[None]:
    """Make `module.state_dict` return the stored names, and `module.load_state_dict` accept them."""
    python_names = {stored: name for name, stored in _STORED_NAMES.items()}
    with (
        module.register_state_dict_post_hook(lambda _, state_dict, *__: _rename_keys(state_dict, _STORED_NAMES)),
        module.register_load_state_dict_pre_hook(lambda _, state_dict, *__: _rename_keys(state_dict, python_names)),
    ):
        yield
