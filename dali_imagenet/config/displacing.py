"""Settings that, once given, take back what a lower layer said of others."""

_SIZES = ("val_size", "val_crop_size", "start_crop_size")

DISPLACES = {
    "crop_size": _SIZES,
    "val_crop_size": ("val_size",),
    "crop_area": ("crop_padding",),
    "lr_step_size": ("lr_milestones",),
    "static_loss_scale": ("dynamic_loss_scale",),
    "pretrained": ("weights",),
    "weights": ("pretrained",),
}
