"""Loss scaling for graphs in mixed precision, so that small gradients survive float16."""

import math
from collections.abc import Mapping

from plait._autocast import autocast, custom_bwd, custom_fwd

__all__ = ["GradScaler", "StaticGradScaler", "autocast", "custom_bwd", "custom_fwd"]


class StaticGradScaler:
    """Multiplies the loss by a fixed factor, and divides the gradients by it."""

    def __init__(self, scale_factor: float) -> None:
        if not 0 < scale_factor < math.inf:
            raise ValueError(f"StaticGradScaler: scale_factor must be positive: {scale_factor}")
        self._scale = float(scale_factor)

    def get_scale(self) -> float:
        """The factor of the next step."""
        return self._scale


class GradScaler:
    """Skips a step that overflows and lowers the scale; raises it after many good steps."""

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        if not (0 < init_scale < math.inf and growth_factor >= 1 and growth_interval >= 1):
            raise ValueError(
                "GradScaler: init_scale must be positive, and growth_factor and growth_interval at "
                f"least 1, but they are {init_scale}, {growth_factor} and {growth_interval}"
            )
        if not math.isclose(backoff_factor, 1 / growth_factor):
            raise ValueError(
                f"GradScaler: backoff_factor must be 1 / growth_factor, {1 / growth_factor}, but "
                f"it is {backoff_factor}"
            )
        self._scale = float(init_scale)
        self._growth_factor, self._growth_interval = growth_factor, growth_interval
        self._good_steps = 0

    def get_scale(self) -> float:
        """The factor of the next step."""
        return self._scale

    def state_dict(self) -> dict[str, float]:
        """The scale, and the count of good steps since it changed."""
        return {"scale": self._scale, "good_steps": self._good_steps}

    def load_state_dict(self, state_dict: Mapping[str, float]) -> None:
        """Carries on from a `state_dict`."""
        self._scale, self._good_steps = float(state_dict["scale"]), int(state_dict["good_steps"])

    def _update(self, overflowed: bool) -> None:
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed:
            self._scale /= self._growth_factor
        elif self._good_steps >= self._growth_interval:
            self._scale *= self._growth_factor
            self._good_steps = 0
