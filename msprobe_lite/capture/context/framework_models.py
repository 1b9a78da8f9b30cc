"""Names the modules of Megatron's and DeepSpeed's models as their checkpoints do, however the model is split.

It imports neither framework, and recognises their classes by name.
"""

from collections.abc import Iterator

from torch import Tensor, nn

# By package. Each keeps the model in `module`.
_WRAPPERS = frozenset(
    {
        ("megatron", "_BaseDataParallel"),
        ("megatron", "DistributedDataParallel"),
        ("megatron", "Float16Module"),
        ("deepspeed", "DeepSpeedEngine"),
    }
)
_MEGATRON_MODULE = ("megatron", "MegatronModule")


def without_wrappers(model: nn.Module) -> nn.Module:
    """Return the model inside the wrappers of a framework."""
    while _WRAPPERS & class_names(type(model)) and (inner := model._modules.get("module")) is not None:
        model = inner
    return model


def is_chunk(model: nn.Module) -> bool:
    """Return whether this is one of several parts of a model that an interleaved pipeline runs in one process."""
    config = vars(without_wrappers(model)).get("config") if _MEGATRON_MODULE in class_names(type(model)) else None
    return (getattr(config, "virtual_pipeline_model_parallel_size", None) or 1) > 1


def named_modules(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Work like `root.named_modules`, but give wrappers the path of their model, and layers their global numbers."""
    model = without_wrappers(root)
    while root is not model:
        yield prefix, root
        root = root.get_submodule("module")
    if _MEGATRON_MODULE not in class_names(type(model)):
        yield from model.named_modules(prefix=prefix)
        return
    paths = {"": prefix}
    for local_path, module in model.named_modules():
        parent, _, name = local_path.rpartition(".")
        if local_path:
            number = _layer_index(module) if name.isdecimal() and parent.endswith("layers") else None
            paths[local_path] = f"{paths[parent]}.{name if number is None else number}".removeprefix(".")
        yield paths[local_path], module


def layer_paths(chunk: nn.Module) -> set[str]:
    """Return the paths of a chunk's layers. No two chunks of one model share any."""
    layers = (path for path, module in named_modules(chunk) if _layer_index(module) is not None)
    return {path for path in layers if path.rpartition(".")[2].isdecimal()}


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Return a parameter's gradient. Megatron keeps it in another attribute, with None or a placeholder in `grad`."""
    attributes = vars(parameter)
    gradient: Tensor | None = attributes.get("main_grad", attributes.get("decoupled_grad"))
    return parameter.grad if gradient is None else gradient


def is_placeholder(value: object) -> bool:
    """Return whether this is an output whose data Megatron has replaced with one uninitialised element.

    It still multiplies such a loss by the loss scale, for the sake of the autograd graph.
    """
    if type(value) is not Tensor or not value.requires_grad or value.shape != (1,) or value._is_view():
        return False
    metadata = getattr(value.grad_fn, "_input_metadata", None)
    return bool(metadata) and tuple(metadata[value.output_nr].shape) != (1,)  # type: ignore[index]


def class_names(of: type) -> frozenset[tuple[str, str]]:
    """Return the top-level package and the name of a class and of each of its bases."""
    return frozenset((str(base.__module__).partition(".")[0], base.__name__) for base in of.__mro__)


def _layer_index(module: nn.Module) -> int | None:
    number = vars(module).get("layer_number")  # it counts from 1, over all stages
    return number - 1 if type(number) is int else None
