"""What `from_pretrained` makes of a version's tensors: which it renames, fuses or passes over."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from pulsenet._checkpoint.absences import Architecture, is_core
from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.roles import CONFIG, is_main_shard
from pulsenet._format.safetensors import Tensor
from pulsenet._torch import settings
from pulsenet._torch.conversions import Cut, Saved, saved_form
from pulsenet._torch.fit import Fit, Offered, match
from pulsenet._torch.names import DTYPE_NAMES, Tensors, ties_of
from pulsenet._torch.precision import declared_fp32

_Key = tuple[str, str | None]  # A tensor in memory, and the pattern of the converter that makes it.

_fits: WeakKeyDictionary[Any, tuple[object, Fit]] = WeakKeyDictionary()


def fit(model: Any, tensors: Tensors, folder: Folder) -> Fit:
    """Fit a version to a transformers model. A run's versions nearly all fit in one way."""
    kinds = [(name, each.shape, each.dtype) for name, each in tensors.items()]
    grounds = folder.manifest.layout, folder.text(CONFIG), kinds
    if model not in _fits or _fits[model][0] != grounds:
        found = _fit(model, tensors, folder)
        # A tensor that does not fit is the plainer cause.
        match(found, ties_of(tensors)).check_ties(folder.manifest, found.offered.files)
        settings.check_config(model, folder)
        _fits[model] = grounds, found
    return replace(_fits[model][1], finish=partial(settings.follow_stops, model, folder))


def _fit(model: Any, tensors: Tensors, folder: Folder) -> Fit:
    offered = Offered.by(folder.manifest, is_main_shard)
    transforms = [*(getattr(model, "_weight_conversions", None) or ())]
    known = {_identity(each) for each in transforms}
    transforms += [t for t in get_model_conversion_mapping(model) if _identity(t) not in known]
    transforms = copy.deepcopy(transforms)  # They note their use, which decides how a model saves.
    shapes = {name: each.shape for name, each in offered.tensors.items()}
    given = _by_key(shapes, transforms, model, tensors)

    # The model takes the form that the version has, whichever it was loaded from.
    patterns = {pattern for _, pattern in given}
    used = [t for t in _converters(transforms) if patterns.intersection(t.source_patterns)]
    view = copy.copy(model)
    view._weight_conversions = used
    wanted = dict(saved_form(view if used else None, tensors))
    shapes = {name: each.shape for name, each in wanted.items()}
    found, spare = dict[str, Tensor](), set(offered.tensors)
    for key, names in _by_key(shapes, used, model, tensors).items():
        if len(names) == len(givers := given.get(key, [])):
            found |= {name: offered.tensors[g] for name, g in zip(names, givers, strict=True)}
            spare -= {*givers}

    twin = _twin(model, tensors, folder) if spare or wanted.keys() - found.keys() else None
    for tied, source in (getattr(twin, "all_tied_weights_keys", None) or {}).items():
        if tied in wanted and source in found:
            found.setdefault(tied, found[source])
    for name in wanted.keys() - found.keys():
        if _is_left_alone(name, model, twin):
            del wanted[name]
    architecture = Architecture.read(folder.text)
    for name in spare:
        is_ignored = twin or architecture.is_optional(name) or _matches(name, model, "unexpected")
        if ".lora_" in name or not is_ignored:
            found[f"{name} "] = offered.tensors[name]  # Under a name that nothing wants.
    return Fit(offered._replace(tensors=found), wanted, view, _may_narrow(model, wanted))


def _by_key(
    shapes: dict[str, tuple[int, ...]], transforms: list[Any], model: Any, tensors: Tensors
) -> dict[_Key, list[str]]:
    """The saved names that go into each tensor, in the order in which the loader stacks them."""
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters, keys = _converters(transforms), defaultdict(list)
    for name in sorted(shapes, key=dot_natural_key):
        key = rename_source_key(name, renamings, converters, model.base_model_prefix, tensors)
        is_as_in_memory = name in tensors and tensors[name].shape == shapes[name]
        if key[0] not in tensors or (is_as_in_memory and key[0] != name):
            key = rename_source_key(name, [], [], model.base_model_prefix, tensors)
        keys[key].append(name)
    return keys


def _converters(transforms: Iterable[Any]) -> list[Any]:
    return [each for each in transforms if isinstance(each, WeightConverter)]


def _identity(transform: Any) -> str:
    return f"{transform.source_patterns} {transform.target_patterns} {transform.scope_prefix}"


def _twin(model: Any, tensors: Tensors, folder: Folder) -> Any:
    """The empty model that the version's config builds, if that has just this model's tensors."""
    # A class of the user's own may need more than a config, and then tells nothing.
    with suppress(Exception), torch.random.fork_rng([]), torch.device("meta"):
        config = type(model.config).from_pretrained(folder.path, local_files_only=True)
        twin = type(model)._from_config(config)
        shapes = {name: each.shape for name, each in twin.state_dict().items()}
        if folder.text(CONFIG) and shapes == {name: t.shape for name, t in tensors.items()}:
            return twin
    return None


def _is_left_alone(name: str, model: Any, twin: Any) -> bool:
    """Whether the version need not have a tensor, such as the head of another task."""
    if _matches(name, model, "missing") or name in (model._keys_to_ignore_on_save or ()):
        return True
    tasks = getattr(twin and twin.config, "architectures", None) or [type(model).__name__]
    return type(model).__name__ not in tasks and not is_core(name)


def _matches(name: str, model: Any, kind: str) -> bool:
    patterns = getattr(model, f"_keys_to_ignore_on_load_{kind}", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def _may_narrow(model: Any, wanted: dict[str, Saved]) -> set[str]:
    """The tensors that the loader would round to their dtype here. It keeps some in FP32."""
    sources = {
        name: origin.source if isinstance(origin, Cut) else origin.sources[0]
        for name, (_, _, origin) in wanted.items()
    }
    kept = {
        (source, dtype)
        for dtype in {each.dtype for each in wanted.values()}
        for source in declared_fp32(model, DTYPE_NAMES[dtype], [*sources.values()])
    }
    return {name for name, each in wanted.items() if (sources[name], each.dtype) not in kept}
