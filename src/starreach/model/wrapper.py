"""A model that only changes how another is fed."""

from collections.abc import Collection, Mapping
from copy import copy

from starreach.base.arrays import Array
from starreach.model.base import Model


class Wrapper(Model):
    """It takes the further inputs that `model` takes, and its outputs mean the same."""

    model: Model

    @property
    def picks_class(self) -> bool:
        return self.model.picks_class

    @property
    def sample_inputs(self) -> tuple[str, ...]:
        return self.model.sample_inputs

    def for_data(self, names: Collection[str] | None) -> Model:
        return self._around(self.model.for_data(names))

    def given(self, arrays: Mapping[str, Array] | None) -> Model:
        return self._around(self.model.given(arrays))

    def _around(self, model: Model) -> Model:
        if model is self.model:
            return self
        other = copy(self)
        other.model = model
        return other
