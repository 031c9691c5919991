"""What a training loader does beyond its random crop."""

from dataclasses import dataclass

from dali_imagenet.utils.errors import UserError

POLICIES = ("none", "randaugment", "trivialaugment")


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Each field is the flag of that name."""

    crop_padding: int | None = None
    flip: bool = True
    auto_augment: str = "none"
    randaugment_magnitude: float = 9.0
    randaugment_ops: int = 2
    random_erase: float = 0.0
    repeats: int = 1

    def __post_init__(self) -> None:
        allowed = {
            "crop_padding": (self.crop_padding or 0) >= 0,
            "auto_augment": self.auto_augment in POLICIES,
            "randaugment_magnitude": 0 <= self.randaugment_magnitude <= 10,
            "randaugment_ops": self.randaugment_ops >= 1,
            "random_erase": 0 <= self.random_erase <= 1,
            "repeats": self.repeats >= 1,
        }
        for name, is_allowed in allowed.items():
            if not is_allowed:
                raise UserError(
                    f"{name} cannot be {getattr(self, name)!r}. See `dali-imagenet train --help`."
                )

    @property
    def changes_pixels(self) -> bool:
        return bool(self.crop_padding or self.auto_augment != "none" or self.random_erase)
