"""Control what Tune copies and pickles."""

import pickle
from typing import Any, Self

import cloudpickle


class SerializedPayload:
    """Transfers a value through Tune, which would otherwise copy it, format it and retain it with the trial."""

    def __init__(self, value: Any) -> None:
        self.content = cloudpickle.dumps(value)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def pop_value(self) -> Any:
        """Return the deserialized value, and release the serialized bytes."""
        content = self.content
        self.release_content()
        return pickle.loads(content)

    def release_content(self) -> None:
        """Release the serialized bytes, although Tune still references this object."""
        self.content = b""


class DriverOnlyMixin:
    """Pickles as an empty object.

    Tune pickles its searcher, scheduler and callbacks for `Tuner.restore`, which is never called. They reference
    objects of the driver that cannot be pickled.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {}
