"""Creating the stored record of a code digest, and comparing two records."""

import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from analysis.storage.manifest import CodeRecord
from sweep.identity import compute_digest
from sweep.user_code.code_digest.object_graph import DECLARED_DEFAULTS_LABEL_SUFFIX, DigestEntry
from sweep.user_code.code_digest.public_interface import GENERATED_METHOD_PREFIX

_MAX_LISTED_LABEL_COUNT = 4
_DEFINITION_DIGEST_LENGTH = 8


def create_code_record(entries: Sequence[DigestEntry], library_names: Collection[str]) -> CodeRecord:
    """Return the record of the `entries` and `library_names` of an `ObjectGraph`."""
    digests_by_label = defaultdict(list)
    for entry in entries:
        if entry.label:
            digests_by_label[entry.label].append(entry.digest)
    library_versions = {}
    for name in sorted(library_names):
        version = getattr(sys.modules.get(name), "__version__", None)
        if isinstance(version, str):
            # The local suffix of a version, such as +cu130, only identifies the build.
            library_versions[name] = version.partition("+")[0]
    return CodeRecord(
        digest=compute_digest([entry.digest for entry in entries if entry.label]),
        attributes_digest=compute_digest([entry.digest for entry in entries if not entry.label]),
        definition_digests={
            label: compute_digest(digests)[:_DEFINITION_DIGEST_LENGTH] for label, digests in digests_by_label.items()
        },
        python_version=f"{sys.version_info.major}.{sys.version_info.minor}",
        library_versions=library_versions,
    )


def describe_code_change(stored: CodeRecord, current: CodeRecord) -> str | None:
    """Return a description of what is known to differ between two records, or None."""
    if stored.python_version != current.python_version:
        return None
    if stored.digest != current.digest:
        return f"its code differs ({_format_changed_labels(stored.definition_digests, current.definition_digests)})"
    if stored.attributes_digest != current.attributes_digest and not _find_updated_libraries(stored, current):
        return "its layers or their arguments differ"
    return None


def describe_unverifiable_code(stored: CodeRecord | None, current: CodeRecord) -> str | None:
    """Return why `describe_code_change` could miss a change, or None. `stored` is None for format 1."""
    if stored is None:
        return "format 1 has no code digest"
    if stored.python_version != current.python_version and current.definition_digests:
        return f"its code digest is from Python {stored.python_version}"
    updated_libraries = _find_updated_libraries(stored, current)
    if stored.attributes_digest != current.attributes_digest and updated_libraries:
        return f"its layers come from another version of {', '.join(updated_libraries)}"
    return None


def migrate_generated_methods(stored: CodeRecord, current: CodeRecord) -> CodeRecord:
    """Make a record that hashed the generated methods of an `Attack` subclass comparable with `current`.

    Earlier releases hashed those methods, and this one hashes the declared default values instead.

    Returns:
        `stored` with the code digest of `current` if there is no other difference, and otherwise `stored`.
    """
    stored_digests = stored.definition_digests
    current_digests = current.definition_digests
    removed_labels = stored_digests.keys() - current_digests.keys()
    added_labels = current_digests.keys() - stored_digests.keys()
    common_labels = stored_digests.keys() & current_digests.keys()
    if (
        added_labels
        and all(label.endswith(DECLARED_DEFAULTS_LABEL_SUFFIX) for label in added_labels)
        and all(GENERATED_METHOD_PREFIX in label for label in removed_labels)
        and all(stored_digests[label] == current_digests[label] for label in common_labels)
    ):
        return replace(stored, digest=current.digest, definition_digests=current_digests)
    return stored


def _format_changed_labels(stored_digests: dict[str, str], current_digests: dict[str, str]) -> str:
    edited_labels = [label for label, digest in current_digests.items() if stored_digests.get(label, digest) != digest]
    added_labels = sorted(current_digests.keys() - stored_digests.keys())
    removed_labels = sorted(stored_digests.keys() - current_digests.keys())
    labels = edited_labels + added_labels + removed_labels
    text = "; ".join(labels[:_MAX_LISTED_LABEL_COUNT]) or "order of definitions"
    if len(labels) > _MAX_LISTED_LABEL_COUNT:
        text += f" and {len(labels) - _MAX_LISTED_LABEL_COUNT} more"
    return text


def _find_updated_libraries(stored: CodeRecord, current: CodeRecord) -> list[str]:
    return [
        name
        for name, version in current.library_versions.items()
        if stored.library_versions.get(name, version) != version
    ]
