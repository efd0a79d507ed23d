"""Loading a user's attack, and comparing it with the attack that produced the stored rows."""

import inspect
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from analysis.storage.manifest import AttackCodeRecord
from attacks import ATTACKS, Attack
from attacks.algorithms.custom import create_function_attack
from attacks.algorithms.row_seeding import RowSeededAttack
from attacks.core.errors import InputError
from attacks.core.state import RowState
from attacks.models.oracle import Oracle
from attacks.runtime.solver import ProgressCallback
from clusters.connection.session import PACKAGE_NAMES
from sweep.identity import compute_digest
from sweep.user_code.code_digest.object_graph import ObjectGraph
from sweep.user_code.code_digest.record import (
    create_code_record,
    describe_code_change,
    describe_unverifiable_code,
    migrate_generated_methods,
)
from sweep.user_code.importer import import_user_object, wrap_user_errors
from sweep.user_code.serialization import copy_object
from sweep.validation import create_unknown_name_error

# Code that references one of these may use a generator that leaves the global random state unchanged.
_GENERATOR_FUNCTION_NAMES = {"default_rng", "RandomState", "SeedSequence", "Random", "manual_seed", "fork_rng"}
_REVISION_HEX_DIGIT_COUNT = 12


class UserAttack(RowSeededAttack):
    """The base class of every loaded user attack. It also seeds the generators that the user's code holds or creates.

    Attributes:
        code_record: The manifest's record of the code, or None if the user set `revision`.
        reachable_generators: The random number generators that the code can reach.
        creates_generators: Whether the code may create a generator when it runs.
    """

    code_record: ClassVar[AttackCodeRecord | None]
    reachable_generators: ClassVar[list[Any]]
    creates_generators: ClassVar[bool]

    def uses_private_generator(self) -> bool:
        return self.creates_generators or bool(self.reachable_generators)

    def seed_generators(self, seed: int, device: torch.device) -> None:
        super().seed_generators(seed, device)
        for generator in self.reachable_generators:
            generator_seed = random.getrandbits(32)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(generator_seed).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(generator_seed)
            else:
                generator.seed(generator_seed)

    def run_rows(
        self, rows: RowState[Any], oracle: Oracle, batch_size: int, progress: ProgressCallback | None
    ) -> RowState[Any]:
        with _use_seeded_numpy_entropy():
            return super().run_rows(rows, oracle, batch_size, progress)


@contextmanager
def _use_seeded_numpy_entropy() -> Iterator[None]:
    """Make an unseeded `np.random.default_rng()` take its entropy from `random`, which is seeded per row."""
    # NumPy has no public way to replace its entropy source.
    module: Any = np.random.bit_generator
    original_function = module.randbits
    module.randbits = random.getrandbits
    try:
        yield
    finally:
        module.randbits = original_function


def load_attack(reference: Any, base_directory: Path) -> type[Attack]:
    """Load a user's attack function or `Attack` subclass.

    Args:
        reference: The function or class, or its location as `file.py:name` or `module:name`.
        base_directory: The directory against which the location is resolved.

    Returns:
        An attack class. Unless the user set a `revision` attribute, its revision is a digest of all the user code
        that it can reach.

    Raises:
        InputError: `reference` cannot be imported, or is not an attack.
    """
    if not (callable(reference) or ":" in str(reference)):
        raise create_unknown_name_error("attack", reference, [*ATTACKS, "or your own, as file.py:name"])
    with nullcontext(reference) if callable(reference) else import_user_object(reference, base_directory) as definition:
        is_class = isinstance(definition, type) and issubclass(definition, Attack)
        if not (inspect.isfunction(definition) or (is_class and not inspect.isabstract(definition))):
            raise InputError(f"{reference} must be a function or a concrete subclass of attacks.Attack")
        if definition in ATTACKS.values():
            return ATTACKS[definition.name]
        source_checksum = _compute_source_checksum(definition)
    name = f"{definition.__module__}:{definition.__name__}"
    package_name = definition.__module__.partition(".")[0]
    # The copy fixes the code and the global values for this sweep, and separates them from the caller's.
    definition = copy_object(definition)
    graph = ObjectGraph(base_directory, user_package=None if package_name in PACKAGE_NAMES else package_name)
    entries = graph.collect_entries((definition, getattr(definition, "revision", None)))
    code = create_code_record(entries, graph.library_names)

    if explicit_revision := vars(definition).get("revision"):
        with wrap_user_errors(f"the `revision` attribute of {name} must be an integer"):
            revision = int(explicit_revision)
        code_record = None
    else:
        revision = int(compute_digest(code.digest, code.attributes_digest)[:_REVISION_HEX_DIGIT_COUNT], 16)
        code_record = AttackCodeRecord(code=code, source_checksum=source_checksum)
    namespace = {
        "name": name,
        "revision": revision,
        "code_record": code_record,
        "reachable_generators": graph.generators,
        "creates_generators": bool(graph.referenced_names & _GENERATOR_FUNCTION_NAMES),
    }
    base_class = definition if is_class else create_function_attack(definition, name)
    if not is_class and hasattr(definition, "model_access"):
        namespace["model_access"] = _validate_model_access(definition.model_access, base_class)
    return type(definition.__name__, (UserAttack, base_class), namespace)


def _validate_model_access(model_access: Any, attack_class: type[Attack]) -> Any:
    # A minimum-norm attack derives its margin tolerance from the gradient at the clean image.
    if model_access == "gradients" or (model_access == "scores" and attack_class.has_fixed_budget):
        return model_access
    raise InputError(
        f"the `model_access` attribute of {attack_class.name} must be 'gradients', or 'scores' for a function with"
        f" an `epsilon`, got {model_access!r}"
    )


def _compute_source_checksum(definition: Any) -> int | None:
    """Return the checksum that format 1 used as the revision, or None if the source text is unavailable."""
    try:
        return zlib.crc32(inspect.getsource(definition).encode())
    except (OSError, TypeError):
        return None


def get_attack_code_record(attack_class: type[Attack]) -> AttackCodeRecord | None:
    """Return the manifest's record of `attack_class`, or None if it is built in or has an explicit revision."""
    return attack_class.code_record if issubclass(attack_class, UserAttack) else None


def compare_with_stored_attack(
    attack_class: type[Attack], stored_revision: int, stored_record: AttackCodeRecord | None
) -> tuple[str | None, str | None]:
    """Determine whether `attack_class` is the attack that produced the stored rows.

    Args:
        attack_class: A built-in attack, or the result of `load_attack`.
        stored_revision: The revision of the stored rows.
        stored_record: The manifest's record of the code, if it has one.

    Returns:
        A description of the change, or None; and, if there is no known change, of what could not be verified, or None.
    """
    if attack_class.revision == stored_revision:
        return None, None
    record = get_attack_code_record(attack_class)
    if record is None or record.code is None:
        return f"its revision is {attack_class.revision}, and was {stored_revision}", None
    stored_record = stored_record or AttackCodeRecord(code=None, source_checksum=stored_revision)
    has_same_source = stored_record.source_checksum == record.source_checksum
    stored_code = stored_record.code
    if stored_code and has_same_source:
        stored_code = migrate_generated_methods(stored_code, record.code)
    if stored_code and (change := describe_code_change(stored_code, record.code)):
        return f"{change}, so it is a new revision", None
    reason = describe_unverifiable_code(stored_code, record.code)
    if reason is None:
        return None, None
    if not has_same_source:
        label = next(iter(record.code.definition_digests), attack_class.name)
        return f"its source text differs ({label}), so it is a new revision", None
    return None, f"{reason}. Its own source text matches; its helper functions and constants could not be checked"
