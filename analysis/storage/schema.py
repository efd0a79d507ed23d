"""The results format: four Parquet tables and a manifest. docs/results.md defines the columns."""

import pyarrow as pa
import pyarrow.compute as pc

FORMAT_VERSION = 4
MANIFEST_FILE_NAME = "manifest.json"
VERIFIED_PARTS_FILE_NAME = "verified-parts.json"

# The common attack settings have their own columns. The `settings` column holds all settings as JSON.
SETTING_COLUMNS = {
    "norm": pa.string(),
    "kappa": pa.float64(),
    "beta": pa.float64(),
    "epsilon": pa.float64(),
    "search_steps": pa.int64(),
    "initial_c": pa.float64(),
    "steps": pa.int64(),
}
# The setting that adds a fraction of the clean margin to `kappa`. It has no column.
CLEAN_MARGIN_FRACTION_SETTING = "clean_share"
# The columns that are constant within a cell.
CELL_COLUMNS = {
    "cell_id": pa.string(),
    "attack": pa.string(),
    "revision": pa.int64(),
    "source": pa.string(),
    "members": pa.list_(pa.string()),
    "goal": pa.string(),
    "seed": pa.int64(),
    "levels": pa.int64(),
    **SETTING_COLUMNS,
    "settings": pa.string(),
}
DISTANCE_COLUMNS = ("l0", "l1", "l2", "linf")
# The columns that older files do not have. They are read as null.
ADDED_COLUMNS = ("stage", "precision", "image_omitted")
PIXEL_TABLE_NAMES = ("images", "inputs")
# A row of `inputs` whose image is not stored has only its digest.
HAS_PIXELS = pc.field("dtype").is_valid()
# The attack produced an image, which `store_images` excluded.
IS_IMAGE_OMITTED = pc.field("image_omitted").is_valid() & pc.field("image_omitted")

_PIXEL_COLUMNS = {"shape": pa.list_(pa.int32()), "dtype": pa.string(), "pixels": pa.large_binary()}

TABLE_SCHEMAS = {
    "examples": pa.schema(
        {
            "example_id": pa.string(),
            **CELL_COLUMNS,
            "index": pa.int64(),
            "label": pa.int64(),
            "target": pa.int64(),
            "status": pa.string(),
            "clean_margin": pa.float64(),
            "margin": pa.float64(),
            "c": pa.float64(),
            "gradient_vanished": pa.bool_(),
            **dict.fromkeys(DISTANCE_COLUMNS, pa.float64()),
            "forward_passes": pa.int64(),
            "backward_passes": pa.int64(),
            "stage": pa.string(),
            "precision": pa.string(),
            "image_omitted": pa.bool_(),
        }
    ),
    "verdicts": pa.schema(
        {
            "example_id": pa.string(),
            "victim": pa.string(),
            "white_box": pa.bool_(),
            "counted": pa.bool_(),
            "clean_prediction": pa.int64(),
            "prediction": pa.int64(),
            "margin": pa.float64(),
            "fooled": pa.bool_(),
            "hit_target": pa.bool_(),
            "error": pa.bool_(),
        }
    ),
    "images": pa.schema({"example_id": pa.string(), **_PIXEL_COLUMNS}),
    "inputs": pa.schema({"index": pa.int64(), "label": pa.int64(), "digest": pa.string(), **_PIXEL_COLUMNS}),
}
