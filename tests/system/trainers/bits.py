import torch


def bits(tensors, dtype=None):
    """What to compare a module or a dict of tensors by, after a cast of its floats."""
    tensors = tensors.state_dict() if isinstance(tensors, torch.nn.Module) else tensors
    cast = {
        name: each.to(dtype) if dtype and each.is_floating_point() else each
        for name, each in tensors.items()
    }
    return {name: (each.dtype, each.shape, _bytes(each)) for name, each in cast.items()}


def _bytes(tensor):
    return tensor.cpu().clone().flatten().view(torch.uint8).numpy().tobytes()
