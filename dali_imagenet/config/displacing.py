"""Settings that, once given, take back what a lower layer said of others."""

_SIZES = ("val_size", "val_crop_size", "start_crop_size")

_DISPLACES = {
    "crop_size": _SIZES,
    "val_crop_size": ("val_size",),
    "crop_area": ("crop_padding",),
    "lr_step_size": ("lr_milestones",),
    "merge": ("threshold",),
    "threshold": ("merge",),
    "compressor": ("density", "density_warmup"),
    "static_loss_scale": ("dynamic_loss_scale",),
    "pretrained": ("weights",),
    "weights": ("pretrained",),
}
_GO_WITH_THE_OTHERS = (("merge", "overlapped"), ("compressor", "topk"))


def displaced_by(name: str, value: object) -> tuple[str, ...]:
    is_idle = value is None or value is False or (name, value) in _GO_WITH_THE_OTHERS
    return () if is_idle else _DISPLACES.get(name, ())
