"""Time and memory of a transfer curve from 1 and 10 million synthetic verdicts: 10 kappas on 4 victims."""

import json
import subprocess
import sys
import tempfile

import numpy as np
import pyarrow as pa

from analysis.storage.manifest import Manifest
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import DISTANCE_COLUMNS, MANIFEST_FILE_NAME, TABLE_SCHEMAS
from sweep.storage.parts import write_part

# About the number of examples in a Parquet file of a real sweep.
ROWS_PER_FILE = 50_000
CELL_COUNT = 10
VICTIM_COUNT = 4
KAPPAS = 5.0 * np.arange(CELL_COUNT)
TIMING_SCRIPT = """
import sys, time
start_time = time.perf_counter()
import analysis
import_end_time = time.perf_counter()
(curve,) = analysis.curves(analysis.load(sys.argv[1]).rates())
peak_kilobytes = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"{curve.rows.counted.sum():,} verdicts: import {import_end_time - start_time:.2f} s,"
      f" curve {time.perf_counter() - import_end_time:.2f} s, peak {peak_kilobytes / 1e6:.2f} GB")
"""


def create_table(table_name, columns):
    """Return `ROWS_PER_FILE` rows with the table's schema. Scalars are broadcast, and omitted columns are null."""
    schema = TABLE_SCHEMAS[table_name]
    arrays = {name: pa.nulls(ROWS_PER_FILE) for name in schema.names}
    arrays |= {name: np.broadcast_to(values, ROWS_PER_FILE) for name, values in columns.items()}
    return pa.table(arrays).cast(schema)


def create_examples(example_ids, image_indices, cell_indices, generator):
    settings = np.array([json.dumps({"kappa": kappa}) for kappa in KAPPAS.tolist()])
    columns = {
        "example_id": example_ids,
        "cell_id": cell_indices.astype(str),
        "index": image_indices,
        "kappa": KAPPAS[cell_indices],
        "settings": settings[cell_indices],
        "attack": "minnorm",
        "source": "0",
        "goal": "random",
        "seed": 0,
        "label": 0,
        "target": 1,
        "status": "success",
        "gradient_vanished": False,
    }
    columns |= {name: generator.random(ROWS_PER_FILE, np.float32) for name in (*DISTANCE_COLUMNS, "margin")}
    columns["clean_margin"] = -generator.random(ROWS_PER_FILE, np.float32)
    return create_table("examples", columns)


def create_verdicts(example_ids, cell_indices, victim_index, generator):
    is_transferred = generator.random(ROWS_PER_FILE) < cell_indices / CELL_COUNT
    columns = {
        "example_id": example_ids,
        "victim": str(victim_index),
        "white_box": victim_index == 0,
        "counted": True,
        "fooled": is_transferred,
        "hit_target": is_transferred,
        "error": False,
        "clean_prediction": 0,
    }
    return create_table("verdicts", columns)


def write_synthetic_results(output_directory, example_count):
    generator = np.random.default_rng(0)
    output_directory.write_file(MANIFEST_FILE_NAME, Manifest().to_json())
    for start in range(0, example_count, ROWS_PER_FILE):
        image_indices, cell_indices = np.divmod(np.arange(start, start + ROWS_PER_FILE), CELL_COUNT)
        example_ids = np.frombuffer(generator.bytes(12 * ROWS_PER_FILE).hex().encode(), "S24")
        examples = create_examples(example_ids, image_indices, cell_indices, generator)
        write_part(output_directory, f"examples/part-{start}.parquet", examples)
        verdicts = [create_verdicts(example_ids, cell_indices, index, generator) for index in range(VICTIM_COUNT)]
        write_part(output_directory, f"verdicts/part-{start}.parquet", pa.concat_tables(verdicts))


def main():
    for example_count in (250_000, 2_500_000):
        with tempfile.TemporaryDirectory() as directory:
            write_synthetic_results(OutputDirectory(directory), example_count)
            subprocess.run([sys.executable, "-c", TIMING_SCRIPT, directory], check=True)


if __name__ == "__main__":
    main()
