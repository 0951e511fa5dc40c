"""What all portable layers share: a backend, and parameters by name."""

from typing import Any, ClassVar, Generic

from bnncore.backend import get_backend
from bnncore.backend.pickles import stored
from bnncore.typing import A, Device, DType


def zero_of(backend: str, dtype: DType, device: Device) -> Any:
    """A zero of the named backend, with that dtype and device, to make other arrays like it."""
    ops = get_backend(backend)
    return ops.from_host(
        0.0, ops.default_float() if dtype is None else dtype, ops.find_device(device)
    )


@stored
class Layer(Generic[A]):
    """An object that holds parameters. A subclass names the `backend` whose arrays it makes."""

    backend: ClassVar[str] = "numpy"
    parameter_names: ClassVar[tuple[str, ...]] = ()

    def parameters(self) -> dict[str, A]:
        """Collect the parameters. To change one, assign to the attribute of that name.

        Returns
        -------
        The arrays, by the names of their attributes.
        """
        values = {name: getattr(self, name) for name in self.parameter_names}
        return {name: value for name, value in values.items() if value is not None}
