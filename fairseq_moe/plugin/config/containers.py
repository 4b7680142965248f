"""Model settings come as a Namespace, a DictConfig or a dict, flat or in groups."""

from argparse import Namespace
from typing import Any

from omegaconf import OmegaConf, open_dict

from fairseq_moe.flags.declared import GROUPS, Flags, flattened


def flat_flags(settings: Any) -> Flags:
    """A copy."""
    if isinstance(settings, Namespace):
        return dict(vars(settings))
    resolve = OmegaConf.is_config(settings)
    flags: Any = OmegaConf.to_container(settings, resolve=True) if resolve else dict(settings)
    return flattened(flags)


def store(settings: Any, flags: Flags) -> None:
    """Make `flags` those of a Namespace or a DictConfig."""
    if isinstance(settings, Namespace):
        vars(settings).update(flags)
        return
    with open_dict(settings):
        for group in GROUPS:
            settings.pop(group, None)
        for key, value in flags.items():
            settings[key] = value
