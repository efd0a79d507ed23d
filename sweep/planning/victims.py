"""Decide which victims score the examples of which sources."""

from sweep.config.settings import SweepConfig
from sweep.planning.model_registry import ModelRegistry
from sweep.storage.stored_index import SourcesByVictim, StoredRowIndex


def assign_sources(config: SweepConfig, model_registry: ModelRegistry, stored_index: StoredRowIndex) -> SourcesByVictim:
    """Return the sources whose examples each victim of `model_registry` scores.

    Args:
        config: Names the victims that score all examples.
        model_registry: Provides the victims and the sources.
        stored_index: Its sources are included, even if they are no longer in the config.
    """
    source_names = stored_index.source_names | {source.name for source in model_registry.sources}
    sources = [group for name, group in sorted(model_registry.groups.items()) if name in source_names]
    return {
        victim.name: None
        if victim.name in config.shared_victim_names
        else [source.name for source in sources if victim.digest in (source.digest, *source.model_digests)]
        for victim in model_registry.victims
    }
